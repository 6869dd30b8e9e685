"""From trained students to measured files: the coarsest quantization of the smallest student that a tier accepts."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator

from shrinkship.compression.errors import ExportError
from shrinkship.compression.graph.channel_stats import measure_moments, restore_moments
from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.precision import Quantization
from shrinkship.compression.graph.weight_grid import on_grid
from shrinkship.compression.search.checkpoints import Checkpoints
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.search.cuts import by_likely_size
from shrinkship.compression.search.export_and_measure import CandidateFiles
from shrinkship.compression.search.float_rounding import FloatRounding
from shrinkship.compression.search.forecast import Goal
from shrinkship.compression.search.next_file import MARGIN, Next, what_next
from shrinkship.compression.search.schedule import should_time_floats
from shrinkship.compression.search.students import GRID
from shrinkship.compression.techniques.quantization import by_sensitivity, grid_for, natural_precision, quantized
from shrinkship.compression.variants.choose import Candidate, TierTarget
from shrinkship_registry.records import Stage

COARSER_BITS, FINER_BITS = (3, 2.5), (4.5, 6, 8)  # grids to try for a student, beside the one that it was trained for
SENSITIVE_SHARES = (0.1, 0.35)  # of the layers, to leave in float when a file falls short


class TierQuantizer:
    """Makes each tier's candidates from the search's checkpoints, or failing that from the teacher, at index 0."""

    def __init__(self, context: SearchContext, files: CandidateFiles, checkpoints: Checkpoints) -> None:
        self._context, self._files, self._checkpoints = context, files, checkpoints
        self._floats = FloatRounding(context, checkpoints)
        self._simulated_metric = functools.cache(self._simulate)
        self._float_stage = functools.cache(self._measure_float)
        self._tried: dict[tuple[int, Quantization, float, str], Candidate | None] = {}

    def make_candidates(self, target: TierTarget, runtime: str) -> None:
        """Make candidates until one is accepted, or it is plain that none will be."""
        goal, too_large = self._context.goal(target.floor), math.inf
        for index, find_bits in self._checkpoints_to_try(goal):
            cost, trained = self._checkpoints.all[index].progress.cost, self._checkpoints.trained_for_grid(index)
            if cost > too_large or not (bits := find_bits()):
                continue
            for quantization, own_bits in self._quantizations(index, bits):
                candidate = self._candidate(index, quantization, own_bits, runtime)
                if candidate and target.meets_floor(candidate) and target.only_too_slow(candidate):
                    # A float file is sometimes faster than an int8 one.
                    self._candidate(index, Quantization("fp32"), 8, runtime)
                served = any(target.accepts(c) and c.measured.signed.runtime == runtime for c in self._files.candidates)
                late = self._context.budget.left < 0
                step = what_next(target, goal, candidate, served=served, trained=trained, out_of_time=late)
                if step is Next.STOP:
                    return
                if step is Next.A_CHEAPER_STUDENT:
                    too_large = cost
                if step is not Next.HIGHER_PRECISION:
                    break

    def _checkpoints_to_try(self, goal: Goal) -> Iterator[tuple[int, Callable[[], float | None]]]:
        """Each index, and what finds its bits: trained students at the aim, then at the floor, then float networks."""
        reached = [each.progress for each in self._checkpoints.all]
        near = [at for at, each in enumerate(reached) if each.metric >= goal.floor - goal.noise / 2]
        near = sorted(
            filter(self._checkpoints.trained_for_grid, near), key=lambda i: (reached[i].cost, -reached[i].metric)
        )
        for least, index in itertools.product((goal.aim, goal.floor), near):
            yield index, functools.partial(self._fewest_bits, index, least)
        for index in by_likely_size(self._checkpoints.all, goal):
            if reached[index].metric >= goal.floor:
                yield index, functools.partial(self._floats.fewest_bits, index, goal)
        yield 0, lambda: 8  # the last resort, which also shows how near the teacher itself comes

    def _fewest_bits(self, index: int, least: float) -> float | None:
        """The coarsest grid on which a trained student's metric is `least` or more, if any.

        Each try scores all of `val`, so they start from its known metric on `GRID`.
        """
        if self._checkpoints.all[index].progress.metric < least:  # too low on `GRID`, but perhaps not on a finer one
            return next((bits for bits in FINER_BITS if self._simulated_metric(index, bits) >= least), None)
        return min(
            [GRID.bits, *itertools.takewhile(lambda bits: self._simulated_metric(index, bits) >= least, COARSER_BITS)]
        )

    def _quantizations(self, index: int, bits: float) -> Iterator[tuple[Quantization, float]]:
        """From the most compact to the most faithful."""
        network, trained = self._checkpoints.network(index), self._checkpoints.trained_for_grid(index)
        precision = natural_precision(network)
        yield Quantization(precision), bits
        # A trained student is at its best on its own grid. Any other network gets better with every bit.
        if not trained:
            yield Quantization(precision), min(round(MARGIN * bits, 2), 8)
        finer = max(bits, GRID.bits) if trained else min(bits + 1, 8)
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
        network = self._checkpoints.network(index)
        if self._checkpoints.trained_for_grid(index) and bits != GRID.bits:
            rows = self._context.sample(256)
            restore_moments(network, rows, measure_moments(on_grid(network, GRID), rows))
        return network

    def _quantized(self, index: int, quantization: Quantization, bits: float) -> Network:
        if not self._checkpoints.trained_for_grid(index):
            return self._floats.network(index, quantization, bits)
        grid = grid_for(quantization, bits)
        return quantized(self._network(index, bits), quantization, grid, self._context.sample(), trained=True)

    def _simulate(self, index: int, bits: float) -> float:
        quantization = Quantization(natural_precision(self._checkpoints.network(index)))
        return self._context.metric(self._quantized(index, quantization, bits))

    def _candidate(self, index: int, quantization: Quantization, bits: float, runtime: str) -> Candidate | None:
        """Each file is written once, however many tiers ask for it."""
        if (key := (index, quantization, bits, runtime)) not in self._tried:
            network = self._quantized(index, quantization, bits)
            grid = f", about {bits:g} bits a weight to download" if bits < 8 else ""
            self._tried[key] = self._files.add_candidate(
                network, runtime, self._float_stage(index, runtime), "quantize", f"{quantization}{grid}"
            )
        return self._tried[key]

    def _measure_float(self, index: int, runtime: str) -> tuple[Stage, ...]:
        """A student's stage before quantization, untimed if its float file fails or is slow to write."""
        if not index:  # the teacher's is recorded apart
            return ()
        context, network = self._context, self._network(index, 8)
        name, detail = "distil and prune", "; ".join(self._checkpoints.all[index].history)
        score = context.score(network)
        if should_time_floats(context.budget.total, context.timings(network)):
            with contextlib.suppress(ExportError):
                return (self._files.export_and_measure(name, detail, network, runtime, score)[0],)
        return (Stage(name, detail, score, network.parameters, context.macs(network)),)
