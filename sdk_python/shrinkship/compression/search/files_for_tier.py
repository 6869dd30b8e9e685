"""From trained students to measured files: the coarsest quantization of the smallest student that a tier accepts."""

import functools
import itertools
import math
from collections.abc import Iterator

from shrinkship.compression.errors import ExportError
from shrinkship.compression.graph.channel_stats import measure_moments, restore_moments
from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.precision import Quantization
from shrinkship.compression.graph.weight_grid import on_grid
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.search.export_and_measure import CandidateFiles
from shrinkship.compression.search.forecast import Goal
from shrinkship.compression.search.next_file import Next, first_passing, what_next
from shrinkship.compression.search.schedule import Timings, has_time_to_score
from shrinkship.compression.search.students import GRID, StudentSearch
from shrinkship.compression.techniques.quantization import by_sensitivity, natural_precision, quantized
from shrinkship.compression.variants.choose import Candidate, TierTarget
from shrinkship_registry.records import Stage

COARSER_BITS = (3, 2.5)  # grids to try for a student, below the one that it was trained for
UNTRAINED_BITS = (3.5, 4, 4.5, 5, 5.5, 6, 8)  # grids to try for the teacher
SENSITIVE_SHARES = (0.1, 0.35)  # of the layers, to leave in float when a file falls short


class TierQuantizer:
    """Makes each tier's candidates from the search's checkpoints, or failing that from the teacher, at index 0."""

    def __init__(self, context: SearchContext, files: CandidateFiles, search: StudentSearch, timings: Timings) -> None:
        self._context, self._files, self._search, self._timings = context, files, search, timings
        self._simulated_metric = functools.cache(self._simulate)
        self._float_stage = functools.cache(self._measure_float)
        self._tried: dict[object, Candidate | None] = {}

    def make_candidates(self, target: TierTarget, runtime: str) -> None:
        """Make candidates until one is accepted, or it is plain that none will be."""
        goal, too_large = self._context.goal(target.floor), math.inf
        for index, bits in self._checkpoints_to_try(goal):
            if self._search.checkpoints[index].progress.cost > too_large:
                continue
            for quantization, own_bits in self._quantizations(index, bits):
                candidate = self._candidate(index, quantization, own_bits, runtime)
                if candidate and target.meets_floor(candidate) and target.only_too_slow(candidate):
                    # A float file is sometimes faster than an int8 one.
                    self._candidate(index, Quantization("fp32"), 8, runtime)
                served = any(target.accepts(c) and c.measured.signed.runtime == runtime for c in self._files.candidates)
                late = self._context.budget.left < 0
                step = what_next(target, goal, candidate, served=served, trained=bool(index), out_of_time=late)
                if step is Next.STOP:
                    return
                if step is Next.A_CHEAPER_STUDENT:
                    too_large = self._search.checkpoints[index].progress.cost
                if step is not Next.HIGHER_PRECISION:
                    break

    def _checkpoints_to_try(self, goal: Goal) -> Iterator[tuple[int, float]]:
        """Each index and its bits: students at the aim, then at the floor, cheapest first, then the teacher."""
        checkpoints = self._search.checkpoints
        near = [i for i in range(1, len(checkpoints)) if checkpoints[i].progress.metric >= goal.floor - goal.noise / 2]
        near.sort(key=lambda index: (checkpoints[index].progress.cost, -checkpoints[index].progress.metric))
        for indices, least in ((near, goal.aim), (near, goal.floor), ([0], goal.aim), ([0], goal.floor - goal.noise)):
            for index in indices:
                if bits := self._fewest_bits(index, least):
                    yield index, bits
        yield 0, 8  # the last resort, which also shows how near the teacher itself comes

    def _fewest_bits(self, index: int, least: float) -> float | None:
        """The coarsest grid on which the checkpoint's metric is `least` or more, if any.

        Each try scores all of `val`, so a student's tries start from its known metric on `GRID`.
        """
        if not index:
            return first_passing(
                UNTRAINED_BITS, lambda bits: self._simulated_metric(0, bits) >= least, self._has_time_to_score
            )
        if self._search.checkpoints[index].progress.metric < least:  # too low on `GRID`, but perhaps not at 8 bits
            return 8 if self._simulated_metric(index, 8) >= least else None
        return min(
            [GRID.bits, *itertools.takewhile(lambda bits: self._simulated_metric(index, bits) >= least, COARSER_BITS)]
        )

    def _has_time_to_score(self) -> bool:
        return has_time_to_score(self._context.budget.left, self._timings)

    def _quantizations(self, index: int, bits: float) -> Iterator[tuple[Quantization, float]]:
        """From the most compact to the most faithful."""
        network = self._search.network(index)
        precision = natural_precision(network)
        yield Quantization(precision), bits
        # A trained student is at its best on its own grid. The teacher gets better with every bit.
        finer = max(bits, GRID.bits) if index else min(bits + 1, 8)
        yield Quantization(precision, layers_only=precision == "int8"), finer
        sensitive = by_sensitivity(network, self._context.sample(16))
        for share in SENSITIVE_SHARES:
            yield (
                Quantization(precision, frozenset(sensitive[: int(share * len(sensitive)) + 1]), precision == "int8"),
                8,
            )
        yield Quantization("fp32"), 8

    def _network(self, index: int, bits: float) -> Network:
        """The checkpoint in floats. For any grid but `GRID`, its channel statistics are matched to training's."""
        network = self._search.network(index)
        if index and bits != GRID.bits:
            rows = self._context.sample(256)
            restore_moments(network, rows, measure_moments(on_grid(network, GRID), rows))
        return network

    def _simulate(self, index: int, bits: float) -> float:
        network = self._network(index, bits)
        quantization = Quantization(natural_precision(network))
        return self._context.metric(quantized(network, quantization, bits, self._context.sample(), trained=index > 0))

    def _candidate(self, index: int, quantization: Quantization, bits: float, runtime: str) -> Candidate | None:
        """Each file is written once, however many tiers ask for it."""
        if (key := (index, quantization, bits, runtime)) not in self._tried:
            network = quantized(
                self._network(index, bits), quantization, bits, self._context.sample(), trained=index > 0
            )
            grid = f", about {bits:g} bits a weight to download" if bits < 8 else ""
            self._tried[key] = self._files.add_candidate(
                network, runtime, self._float_stage(index, runtime), "quantize", f"{quantization}{grid}"
            )
        return self._tried[key]

    def _measure_float(self, index: int, runtime: str) -> tuple[Stage, ...]:
        """A student's stage before quantization, untimed if its float file fails. The teacher's is recorded apart."""
        if not index:
            return ()
        network = self._network(index, 8)
        name, detail = "distil and prune", "; ".join(self._search.checkpoints[index].history)
        score = self._context.score(network)
        try:
            return (self._files.export_and_measure(name, detail, network, runtime, score)[0],)
        except ExportError:
            return (Stage(name, detail, score, network.parameters, self._context.macs(network)),)
