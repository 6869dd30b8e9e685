"""What the bridge costs an app: start-up, the price of each call, and memory over a million calls.

    python -m benchmarks.bridge [--starts 3]

The models are tiny, which leaves the bridge's own cost nowhere to hide. The two sides of a comparison take turns.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import psutil

from shrinkship import keys
from shrinkship.client.bundle import write_bundle
from shrinkship_bridge import Bridge
from shrinkship_bridge.protocol import signatures
from shrinkship_bridge.protocol.basics import MB
from shrinkship_bridge.protocol.config import DeviceConfig
from shrinkship_bridge.runtimes.sample import sample_inputs
from tests.bridge.pte import FIXTURES, pte_family

WITH_BRIDGE = """
import numpy as np
from shrinkship_bridge import Bridge
model = Bridge.from_config("device.json", "cache").model("model", bundled="bundle")
[output] = model.run(np.ones((1, 1, 8, 8), "float32"))
"""
WITH_TORCH = f"""
import torch
from executorch.runtime import Runtime
program = Runtime.get().load_program({str(FIXTURES / "int8_old.pte")!r})
[output] = program.load_method("forward").execute([torch.ones(1, 1, 8, 8)])
"""
# The monotonic clock is the whole system's, so the parent can subtract its own reading. The peak is Linux's.
AT_FIRST_RESULT = """
import time
peak_kb = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(time.monotonic(), time.process_time(), peak_kb, float(output[0, 0]))
"""


def installed(folder, kind):
    """An app whose model has passed its trial, as on any launch but the first. Reporting is on."""
    family, key = pte_family(kind), keys.make_key(folder / "signing.pem")
    signed = signatures.sign(family.record.manifest("model", 1, 0), [keys.load_key(key)])
    write_bundle(folder / "bundle", signed, (), lambda file, path: shutil.copy(family.paths[file.sha256], path))
    config = DeviceConfig("http://127.0.0.1", "", (keys.public_pem(key),), {"model": family.record.contract.hash})
    (folder / "device.json").write_bytes(msgspec.json.encode(config))
    return Bridge(config, folder / "cache").model("model", bundled=folder / "bundle")


def start(code, folder):
    began = time.monotonic()
    done = subprocess.run([sys.executable, "-c", code + AT_FIRST_RESULT], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    ended, cpu_s, peak_kb, value = map(float, done.stdout.split()[-4:])
    return ended - began, cpu_s, peak_kb * 1024 / MB, value


def start_up(folder, starts):
    turns = [[start(code, folder) for code in (WITH_BRIDGE, WITH_TORCH)] for _ in range(starts)]
    ours, usual = ([statistics.median(each) for each in zip(*side, strict=True)] for side in zip(*turns, strict=True))
    if ours[3] != usual[3]:
        sys.exit(f"the two sides give different outputs: {ours[3]} and {usual[3]}")
    print(f"| Start to first result, median of {starts} | Bridge | With torch | Ratio |\n|---|---|---|---|")
    for index, name in enumerate(("Wall time, s", "CPU time, s", "Peak memory, MB")):
        print(f"| {name} | {ours[index]:.3g} | {usual[index]:.3g} | {usual[index] / ours[index]:.1f} |")


def microseconds(call, argument, calls=1024):
    """Wall and CPU time for each call. A block is long enough to include the meter's own upkeep."""
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(calls):
        call(argument)
    return (time.perf_counter() - wall) / calls * 1e6, (time.process_time() - cpu) / calls * 1e6


def overhead(kind, model, blocks=30):
    from executorch.runtime import Runtime  # after the bridge's import of it, which keeps torch out

    program = Runtime.get().load_program(FIXTURES / f"{kind}_old.pte")
    method, inputs = program.load_method("forward"), sample_inputs(model.contract, 0)
    turns = [(microseconds(method.execute, inputs), microseconds(model.run, inputs[0])) for _ in range(blocks)]
    for index, clock in enumerate(("wall", "CPU")):
        bare, ours = (statistics.median(each[index] for each in side) for side in zip(*turns, strict=True))
        added = statistics.median(run[index] - execute[index] for execute, run in turns)
        print(f"| {model.contract.inputs[0]}, {clock} | {bare:.1f} | {ours:.1f} | {added:.1f} |")


def a_million_calls(model):
    [tokens], process, resident = sample_inputs(model.contract, 0), psutil.Process(), []
    for _ in range(10):
        microseconds(model.run, tokens, calls=100_000)
        resident.append(process.memory_info().rss / MB)
    print("\nResident MB after each 100,000 calls:", *(f"{each:.2f}" for each in resident))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--starts", type=int, default=3)
    starts = parser.parse_args().starts
    with TemporaryDirectory() as folder:
        cnn, words = (installed(Path(folder, kind), kind) for kind in ("int8", "tied"))
        with cnn, words:
            start_up(Path(folder, "int8"), starts)
            print("\n| Microseconds a call | Bare runtime | `run` | Added |\n|---|---|---|---|")
            overhead("int8", cnn)
            overhead("tied", words)
            a_million_calls(words)


if __name__ == "__main__":
    main()
