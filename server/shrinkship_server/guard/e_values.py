"""Anytime-valid tests on rates. No I/O.

Each function gives the logarithm of an e-value: the wealth of a gambler who began with 1 and bet on every trial that
the rate is too high. If it is not, the wealth ever reaches `w` with a chance of at most 1/w (Ville's inequality),
however often one looks. Stakes are fixed, so the wealth depends on the counts alone, and not on their order.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# A stake is a logarithm of odds ratio, and the wealth is split evenly between the stakes. Small ones
# find a slight excess among many trials, and large ones a gross excess among few.
_STAKES = np.array([0.2, 0.9, 1.4, 1.8])
# Bets that the baseline's rate is lower than supposed. The large ones matter when the baseline is small.
_BASELINE_STAKES = -np.array([0, 0.05, 0.3, 0.8, 1.5])
_RATES = np.concatenate([[0], 1 / (1 + np.exp(-np.linspace(-8, 8, 321))), [1]])


class Rate(NamedTuple):
    events: float
    trials: float


def above_limit(rate: Rate, limit: float) -> float:
    """The evidence that a rate is over a fixed limit."""
    return float(_wealth(rate, np.array([limit]), _STAKES)[0])


def above_baseline(rate: Rate, baseline: Rate, times: float = 1, plus: float = 0) -> float:
    """The evidence that a rate is over `times` the baseline's, `plus` a margin.

    The baseline's true rate is unknown, so this is the least wealth over all that it may be. A supposed rate that is
    low loses the bet on `rate`, and one that is high loses the bet on `baseline`. Each step of the grid is judged by
    its less favourable end, so the grid costs power and not validity.
    """
    if rate.events / rate.trials <= times * baseline.events / baseline.trials + plus:
        return -math.inf  # the usual case, in which no bet has won
    tolerated = np.minimum(_RATES[1:] * times + plus, 1)
    return float(np.min(_wealth(rate, tolerated, _STAKES) + _wealth(baseline, _RATES[:-1], _BASELINE_STAKES)))


def _wealth(seen: Rate, supposed: Floats, stakes: Floats) -> Floats:
    each = stakes[:, None] * seen.events - seen.trials * np.log1p(np.expm1(stakes)[:, None] * supposed)
    most = each.max(axis=0)
    return np.asarray(most + np.log(np.exp(each - most).mean(axis=0)))
