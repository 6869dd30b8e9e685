"""Anytime-valid tests on rates, by e-values. No I/O.

Each function gives the logarithm of an e-value: a likelihood ratio of higher rates against the tolerated one. If the
true rate is tolerable, the e-value ever reaches `w` with a chance of at most 1/w (Ville's inequality), however often
one looks. The alternatives are fixed, so the result depends on the counts alone, and not on their order.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The alternatives, as log odds ratios over the null rate, with equal weights. Small ones find a slight excess among
# many trials, and large ones a gross excess among few.
_ALTERNATIVES = np.array([0.2, 0.9, 1.4, 1.8])
# Alternatives in which the baseline's rate is below the null. The large ones matter when it has few trials.
_BASELINE_ALTERNATIVES = -np.array([0, 0.05, 0.3, 0.8, 1.5])
_RATES = np.concatenate([[0], 1 / (1 + np.exp(-np.linspace(-8, 8, 321))), [1]])


class Rate(NamedTuple):
    events: float
    trials: float


def above_limit(rate: Rate, limit: float) -> float:
    """The evidence that a rate is over a fixed limit."""
    return float(_log_e_value(rate, np.array([limit]), _ALTERNATIVES)[0])


def above_baseline(rate: Rate, baseline: Rate, times: float = 1, plus: float = 0) -> float:
    """The evidence that a rate is over `times` the baseline's, `plus` a margin.

    The baseline's true rate is unknown, so this is the least joint e-value over a grid of its possible values. A low
    value is contradicted by `rate`, and a high one by `baseline`. Each step of the grid is taken at its less favourable
    end, so the grid costs power and not validity.
    """
    if rate.events / rate.trials <= times * baseline.events / baseline.trials + plus:
        return -math.inf  # the usual case, in which the observed rate is tolerable
    tolerated = np.minimum(_RATES[1:] * times + plus, 1)
    return float(
        np.min(
            _log_e_value(rate, tolerated, _ALTERNATIVES) + _log_e_value(baseline, _RATES[:-1], _BASELINE_ALTERNATIVES)
        )
    )


def _log_e_value(seen: Rate, null: Floats, alternatives: Floats) -> Floats:
    """For each null rate, the log of the likelihood ratio, averaged over alternatives at these log odds ratios."""
    each = alternatives[:, None] * seen.events - seen.trials * np.log1p(np.expm1(alternatives)[:, None] * null)
    most = each.max(axis=0)
    return np.asarray(most + np.log(np.exp(each - most).mean(axis=0)))
