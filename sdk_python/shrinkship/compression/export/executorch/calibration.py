"""The int8 range of each activation. Where a few outliers would use up the codes, they are clipped."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

BINS = 512
MAX_CLIPPED_ERROR = 0.7  # clip only if the squared error falls below this share of the unclipped error


def calibrate(prepared: nn.Module, observers: Sequence[Any], rows: Sequence[Tensor]) -> list[tuple[float, float]]:
    """The range for each min-max observer. One pass finds its extremes, and a second a histogram between them."""

    def run() -> None:
        for chunk in zip(*(each.split(32) for each in rows), strict=True):
            prepared(*chunk)

    def count(observer: Any, _: object, values: Tensor) -> None:
        counts[observer] += values.float().histc(BINS, float(observer.min_val), float(observer.max_val))

    run()
    counts = {observer: torch.zeros(BINS) for observer in observers}
    hooks = [observer.register_forward_hook(count) for observer in observers]
    run()
    for hook in hooks:
        hook.remove()
    return [best_range(counts[each], float(each.min_val), float(each.max_val)) for each in observers]


def best_range(counts: Tensor, low: float, high: float) -> tuple[float, float]:
    """The range with the least error from rounding and clipping together."""
    # Always zero, as an RNN's initial state is. The smallest scale would overflow the next layer's int32 bias.
    if low == high == 0:
        return 0, 1
    values = torch.linspace(low, high, 2 * BINS + 1)[1::2]
    shares = 0.85 ** torch.arange(16.0)[:, None]
    clipped = (values - values.clamp(min(low, 0) * shares, max(high, 0) * shares)).square()
    rounded = (shares * (max(high, 0) - min(low, 0)) / 255).square() / 12
    errors = ((clipped + rounded) * counts * (values.abs() > (high - low) / BINS)).sum(1)  # zeros stay exact
    share = float(shares[errors.argmin()]) if errors.min() < MAX_CLIPPED_ERROR * errors[0] else 1
    return low * share, high * share
