"""Second-order rounding of the checkpoints that were not trained for a grid, the teacher among them."""

import functools

from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.precision import Quantization
from shrinkship.compression.search import schedule
from shrinkship.compression.search.checkpoints import Checkpoints
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.search.next_file import first_passing
from shrinkship.compression.techniques.quantization import SecondOrder, grid_for, natural_precision, quantized

BITS = (*(round(1.2 * 1.05**step, 2) for step in range(27)), 4.7, 5.3, 6, 8)  # five tries of a bisection


class FloatRounding:
    """Finds a checkpoint's fewest bits. It keeps one checkpoint's curvature, which is larger than its weights."""

    def __init__(self, context: SearchContext, checkpoints: Checkpoints) -> None:
        self._context, self._checkpoints = context, checkpoints
        self._measured: dict[int, SecondOrder] = {}
        self._metrics: dict[tuple[int, float], float] = {}
        self._last_passing: dict[tuple[int, Quantization, float], Network] = {}

    def fewest_bits(self, index: int, least: float) -> float | None:
        """The coarsest grid on which the checkpoint's metric is `least` or more, if any. It errs high if time is up."""
        if self._checkpoints.all[index].progress.metric < least:
            return None
        return first_passing(
            BITS, functools.partial(self._passes, index, least), functools.partial(self._may_try, index)
        )

    def network(self, index: int, quantization: Quantization, bits: float) -> Network:
        if found := self._last_passing.get((index, quantization, bits)):
            return found
        context = self._context
        if bits == 8:
            return quantized(
                self._checkpoints.network(index), quantization, grid_for(quantization, 8), context.sample()
            )
        if index not in self._measured:
            self._measured.clear()
            seconds = schedule.ROUNDING_CALIBRATION_SHARE * context.budget.total
            self._measured[index] = SecondOrder(
                self._checkpoints.network(index),
                quantization.precision,
                context.sample(),
                functools.partial(context.curvatures, seconds=seconds),
            )
        return self._measured[index].quantized(quantization, bits)

    def _passes(self, index: int, least: float, bits: float) -> bool:
        if (index, bits) not in self._metrics:
            quantization = Quantization(natural_precision(self._checkpoints.network(index)))
            network = self.network(index, quantization, bits)
            label = f"{network.parameters:,} weights of about {bits:g} bits: "
            self._metrics[index, bits] = self._context.metric(network, label)
            if self._metrics[index, bits] >= least:
                self._last_passing = {(index, quantization, bits): network}
        return self._metrics[index, bits] >= least

    def _may_try(self, index: int) -> bool:
        timings = self._context.timings(self._checkpoints.network(index))
        return schedule.has_time_to_round(self._context.budget.review(), timings)
