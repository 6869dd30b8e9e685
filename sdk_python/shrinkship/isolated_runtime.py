"""Runs a model file in a process of its own, as a device would: no torch, clean memory, and a crash kills only it."""

import contextlib
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any

from shrinkship_bridge import runtimes
from shrinkship_bridge.errors import EngineError
from shrinkship_bridge.protocol.profile import Runtime
from shrinkship_bridge.runtimes.inputs import Array
from shrinkship_bridge.runtimes.speed import measure_speed
from shrinkship_bridge.runtimes.trial import run_trial

TRIAL_S = 600  # the time allowed to load a file and time it
# A batch of calls counts as hung after ANSWER_S, plus SLOWDOWN times what the calls take at their p95.
ANSWER_S, SLOWDOWN = 60, 50


@dataclass(frozen=True)
class Timing:
    """What a file's trial measured. `speed` is the speed class of this machine at the time."""

    runtime: Runtime
    peak_memory_bytes: int
    p50_ms: float
    p95_ms: float
    speed: float


class IsolatedModel:
    """A file that is loaded in the other process. `first_outputs` are those that a device's trial would see."""

    def __init__(self, process: subprocess.Popen[bytes], pipe: Connection, log: IO[bytes], *job: Any) -> None:
        self._process, self._pipe, self._log = process, pipe, log
        figures, outputs = self._request(job, TRIAL_S)
        self.timing = Timing(*figures)
        self.first_outputs: list[Array] = outputs

    def run(self, calls: list[list[Array]]) -> list[list[Array]]:
        outputs: list[list[Array]] = self._request(calls, ANSWER_S + SLOWDOWN * len(calls) * self.timing.p95_ms / 1000)
        return outputs

    def _request(self, request: Any, seconds: float) -> Any:
        try:
            self._pipe.send(request)
            if not self._pipe.poll(seconds):
                raise EngineError(f"the runtime hung: it gave no answer in {seconds:.0f} s")
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            code = self._process.wait()
            self._log.seek(0)
            last = " ".join(self._log.read().decode(errors="replace").strip().splitlines()[-3 if code < 0 else -1 :])
            message = textwrap.shorten(last, 600, placeholder=" ...", break_on_hyphens=False)
            raise EngineError(
                f"the runtime died of {signal.Signals(-code).name}: {message}" if code < 0 else message
            ) from None


@contextlib.contextmanager
def load_isolated(runtime: str, path: Path, inputs: list[Array]) -> Iterator[IsolatedModel]:
    """Load the file and time it on `inputs`. Raises EngineError if the runtime refuses it, hangs or dies."""
    ours, theirs = Pipe()
    # Not multiprocessing's own child, which would import the user's script again.
    command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
    with (
        ours,
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, pass_fds=[theirs.fileno()]) as process,
    ):
        theirs.close()
        try:
            yield IsolatedModel(process, ours, log, runtime, path, inputs)
        finally:
            process.kill()


def _serve(pipe: Connection) -> None:
    runtime, path, inputs = pipe.recv()
    trial = run_trial(runtime, path, inputs)
    figures = runtimes.start(runtime), trial.peak_memory_bytes, trial.p50_ms, trial.p95_ms, measure_speed()
    pipe.send((figures, trial.outputs))
    while True:
        pipe.send([trial.engine(call) for call in pipe.recv()])


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    except EngineError as error:
        sys.exit(str(error))
