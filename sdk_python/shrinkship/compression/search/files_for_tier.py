"""From trained students to measured files: the coarsest quantization of the smallest student that a tier accepts."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from shrinkship.compression.errors import ExportError
from shrinkship.compression.export import check_other_shape, explain_nonzero_errors, write_model
from shrinkship.compression.graph.channel_stats import measure_moments, restore_moments
from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.precision import Quantization
from shrinkship.compression.graph.weight_grid import on_grid
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.search.forecast import Goal
from shrinkship.compression.search.next_file import Next, fewest, what_next
from shrinkship.compression.search.students import GRID, Search
from shrinkship.compression.techniques.quantization import by_sensitivity, natural_precision, quantized
from shrinkship.compression.variants.choose import Candidate, TierTarget
from shrinkship.compression.variants.evaluate import Measured
from shrinkship_bridge.protocol.runtimes import RUNTIMES
from shrinkship_registry.records import Score, Stage

COARSER_BITS = (3, 2.5)
UNTRAINED_BITS = (3.5, 4, 4.5, 5, 5.5, 6, 8)
SENSITIVE_SHARES = (0.1, 0.35)
QUICK_S = 3  # a try that takes less is worth its smaller download, even when the time is up


class Workshop:
    """Writes and measures files, and keeps every one that ran."""

    def __init__(self, job: SearchContext) -> None:
        self.job = job
        self.made: list[Candidate] = []
        self._files = 0

    def stage(
        self, name: str, detail: str, network: Network, runtime: str, known: Score | None = None
    ) -> tuple[Stage, Measured]:
        job, contract = self.job, self.job.evaluator.contract
        self._files += 1
        path: Path = job.folder / f"file-{self._files}{RUNTIMES[runtime].suffix}"
        with explain_nonzero_errors(network):
            written = write_model(network, contract, job.sample(512), path)
            network.ranges = written.ranges
            if any(spec.min_shape for spec in contract.inputs):
                check_other_shape(network, contract, job.sample(8), path)
            measured = job.evaluator.measure(path, known)
        return measured.stage(name, detail, network.parameters, job.macs(network), written.delegated), measured

    def candidate(
        self, network: Network, runtime: str, before: Sequence[Stage], name: str, detail: str
    ) -> Candidate | None:
        """None, with a note, if the file cannot be made or does not run."""
        try:
            stage, measured = self.stage(name, detail, network, runtime)
        except ExportError as error:
            self.job.note(f"Dropped a candidate ({detail}): {error}")
            return None
        self.made.append(Candidate(measured, (*before, stage), network))
        self.job.say(f"{runtime}, {detail}: {self.made[-1]}")
        return self.made[-1]


class TierQuantizer:
    """Serves each tier from what a search has trained, or failing that from the teacher itself."""

    def __init__(self, workshop: Workshop, search: Search, scoring: float, exporting: float) -> None:
        """`scoring` and `exporting` are about how many seconds it takes to score a network, and to make a file."""
        self._scoring, self._exporting = scoring, exporting
        self.workshop, self.job, self.search = workshop, workshop.job, search
        self._simulated = functools.cache(self._simulate)
        self._float_stage = functools.cache(self._measure_float)
        self._tried: dict[object, Candidate | None] = {}

    def serve(self, target: TierTarget, goal: Goal, runtime: str) -> None:
        """Make candidates until one is accepted, or it is plain that none will be."""
        too_large = math.inf
        for index, bits in self._students(goal):
            if self.search.rungs[index].reached.cost > too_large:
                continue
            for how, own_bits in self._quantizations(index, bits):
                made = self._make(index, how, own_bits, runtime)
                if made and target.meets_floor(made) and target.only_too_slow(made):  # int8 is not always the faster
                    self._make(index, Quantization("fp32"), 8, runtime)
                served = any(target.accepts(c) and c.measured.signed.runtime == runtime for c in self.workshop.made)
                late = self.job.seconds_left < 0
                step = what_next(target, goal, made, served=served, trained=bool(index), out_of_time=late)
                if step is Next.STOP:
                    return
                if step is Next.A_CHEAPER_STUDENT:
                    too_large = self.search.rungs[index].reached.cost
                if step is not Next.WIDER_NUMBERS:
                    break

    def _students(self, goal: Goal) -> Iterator[tuple[int, float]]:
        """Rungs and bits, cheapest first, whose weights on their grid are good enough."""
        rungs = self.search.rungs
        near = [i for i in range(1, len(rungs)) if rungs[i].reached.metric >= goal.floor - goal.noise / 2]
        near.sort(key=lambda index: (rungs[index].reached.cost, -rungs[index].reached.metric))
        for indices, least in ((near, goal.aim), (near, goal.floor), ([0], goal.aim), ([0], goal.floor - goal.noise)):
            for index in indices:
                if bits := self._fewest_bits(index, least):
                    yield index, bits
        yield 0, 8  # the last resort, which also shows how near the teacher itself comes

    def _fewest_bits(self, index: int, least: float) -> float | None:
        """Each try scores all of `val`, so they start from what is known."""
        if not index:
            return fewest(UNTRAINED_BITS, lambda bits: self._simulated(0, bits) >= least, self._time_for_a_try)
        if self.search.rungs[index].reached.metric < least:  # plain int8, if training for the grid has not paid
            return 8 if self._simulated(index, 8) >= least else None
        return min([GRID.bits, *itertools.takewhile(lambda bits: self._simulated(index, bits) >= least, COARSER_BITS)])

    def _time_for_a_try(self) -> bool:
        return self._scoring < QUICK_S or self.job.seconds_left > self._scoring + self._exporting

    def _quantizations(self, index: int, bits: float) -> Iterator[tuple[Quantization, float]]:
        """From the most compact to the most faithful."""
        network = self.search.network(index)
        precision = natural_precision(network)
        yield Quantization(precision), bits
        # A trained student is at its best on its own grid. The teacher gets better with every bit.
        finer = max(bits, GRID.bits) if index else min(bits + 1, 8)
        yield Quantization(precision, layers_only=precision == "int8"), finer
        sensitive = by_sensitivity(network, self.job.sample(16))
        for share in SENSITIVE_SHARES:
            yield (
                Quantization(precision, frozenset(sensitive[: int(share * len(sensitive)) + 1]), precision == "int8"),
                8,
            )
        yield Quantization("fp32"), 8

    def _student(self, index: int, bits: float) -> Network:
        """Training left the channels' statistics as they are on `GRID`. Off it, they need matching again."""
        network = self.search.network(index)
        if index and bits != GRID.bits:
            rows = self.job.sample(256)
            restore_moments(network, rows, measure_moments(on_grid(network, GRID), rows))
        return network

    def _simulate(self, index: int, bits: float) -> float:
        network = self._student(index, bits)
        how = Quantization(natural_precision(network))
        return self.job.metric(quantized(network, how, bits, self.job.sample(), trained=index > 0))

    def _make(self, index: int, how: Quantization, bits: float, runtime: str) -> Candidate | None:
        if (key := (index, how, bits, runtime)) not in self._tried:
            network = quantized(self._student(index, bits), how, bits, self.job.sample(), trained=index > 0)
            grid = f", about {bits:g} bits a weight to download" if bits < 8 else ""
            self._tried[key] = self.workshop.candidate(
                network, runtime, self._float_stage(index, runtime), "quantize", f"{how}{grid}"
            )
        return self._tried[key]

    def _measure_float(self, index: int, runtime: str) -> tuple[Stage, ...]:
        if not index:
            return ()
        network, about = self._student(index, 8), ("distil and prune", "; ".join(self.search.rungs[index].history))
        score = self.job.score(network)
        try:
            return (self.workshop.stage(*about, network, runtime, score)[0],)
        except ExportError:
            return (Stage(*about, score, network.parameters, self.job.macs(network)),)
