"""Second-order rounding of the checkpoints that were not trained for a grid, the teacher among them."""

import functools

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.precision import Quantization
from shrinkship.compression.search import schedule
from shrinkship.compression.search.checkpoints import Checkpoints
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.search.forecast import Goal
from shrinkship.compression.search.next_file import bits_to_try, fewest_bits
from shrinkship.compression.techniques.quantization import SecondOrder, grid_for, natural_precision, quantized


class FloatRounding:
    """Finds a checkpoint's fewest bits. It keeps one checkpoint's curvature, which is larger than its weights."""

    def __init__(self, context: SearchContext, checkpoints: Checkpoints) -> None:
        self._context, self._checkpoints = context, checkpoints
        self._measured: dict[int, SecondOrder] = {}
        self._metrics: dict[int, dict[float, float]] = {}
        self._best: dict[tuple[int, Quantization, float], Network] = {}  # the last one, so that it is not rounded again

    def fewest_bits(self, index: int, goal: Goal) -> float:
        """The coarsest grid on which the checkpoint meets the goal. It errs high if the time is up."""
        context, network, tried = self._context, self._checkpoints.network(index), self._metrics.setdefault(index, {})
        quantization, timings = Quantization(natural_precision(network)), context.timings(network)
        while (bits := bits_to_try(tried, goal)) and schedule.has_time_to_round(context.budget.review(), timings):
            rounded = self.network(index, quantization, bits)
            tried[bits] = context.metric(rounded, f"{network.parameters:,} weights of about {bits:g} bits: ")
            if bits == fewest_bits(tried, goal):
                self._best = {(index, quantization, bits): rounded}
            del rounded  # or it would stay in memory while the next one is made
        return fewest_bits(tried, goal)

    def network(self, index: int, quantization: Quantization, bits: float) -> Network:
        if found := self._best.get((index, quantization, bits)):
            return found
        context = self._context
        if bits == 8:
            return quantized(
                self._checkpoints.network(index), quantization, grid_for(quantization, 8), context.sample()
            )
        if index not in self._measured:
            self._measured.clear()
            left, timings = context.budget.review(), context.timings(self._checkpoints.network(index))
            seconds = schedule.calibration_seconds(context.budget.total, left / len(context.targets), timings)
            self._measured[index] = SecondOrder(
                self._checkpoints.network(index),
                quantization.precision,
                context.sample(),
                functools.partial(context.curvatures, seconds=seconds),
            )
        return self._measured[index].quantized(quantization, bits)
