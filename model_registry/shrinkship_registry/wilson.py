"""The Wilson score interval for a proportion. It needs only NumPy, so the compressor uses it too."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def wilson_interval(share: Floats | float, size: Floats | float, z: float) -> tuple[Floats, Floats]:
    """The low and high ends for a `share` of `size` independent draws. `z` is the normal quantile: 1.96 for 95%."""
    weight = z**2 / size
    centre, half_width = share + weight / 2, np.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return np.maximum((centre - half_width) / (1 + weight), 0), np.minimum((centre + half_width) / (1 + weight), 1)
