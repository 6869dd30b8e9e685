"""Two releases' latency on the same mix of devices. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shrinkship_registry.admin.analytics import Change, Dimension
from shrinkship_registry.field.cells import OTHER
from shrinkship_registry.field.intervals import ALPHA, Curves, ratio_of
from shrinkship_registry.field.packed_cells import Sums, add_up
from shrinkship_registry.wilson import Floats

PERCENTS = (50, 95)


class Comparison(NamedTuple):
    """One row for each key of `groups`, which holds the two releases' sums together."""

    groups: Sums
    base: Curves
    candidate: Curves
    base_reports: Floats
    candidate_reports: Floats
    matched: Floats

    def changes(self) -> list[Change]:
        """Each row's verdict, with a Bonferroni correction: at most one comparison in 20 has any row wrongly called."""
        alpha = ALPHA / (len(self.matched) * len(PERCENTS))
        ratios = [ratio_of(self.candidate.percentile(p, alpha), self.base.percentile(p, alpha)) for p in PERCENTS]
        slower = np.any([ratio.low > 1 for ratio in ratios], axis=0) & (self.matched > 0)
        faster = np.any([ratio.high < 1 for ratio in ratios], axis=0) & (self.matched > 0)
        return ["slower" if up else "faster" if down else "unclear" for up, down in zip(slower, faster, strict=True)]


def match(cells: Sums, base: int, candidate: int, by: Sequence[Dimension]) -> Comparison | None:
    """Weigh each tier and chip alike in both releases. `cells` is by release, variant, tier and chip.

    None if no row has reports from both.
    """
    within: list[Dimension] = list(dict.fromkeys((*by, "tier", "chip")))
    # The same devices report day after day, so more days do not make a cohort any larger.
    devices = np.bincount(cells.groups([*within, "release"])[1], cells["reports"] / cells["days"]).astype(np.float64)
    cells = add_up([cells.pack()], [*within, "release"])
    strata, stratum = cells.groups(within)
    keys, group = cells.groups(by)
    releases, reports = np.array(cells.labels("release")), cells["reports"]
    sides = [releases == base, releases == candidate]
    in_base, in_candidate = (np.bincount(stratum, devices * side, len(strata))[stratum] for side in sides)
    weight = in_base * in_candidate / (in_base + in_candidate)
    # "other" holds different chips for each release, so it serves only a row that has nothing better.
    named = (np.array(cells.labels("chip")) != OTHER) & (weight > 0)
    weight *= named | (np.bincount(group, named) == 0)[group]
    shown = np.flatnonzero(np.bincount(group, weight))
    if not len(shown):
        return None
    curves = Curves.of(cells)
    base_curves, candidate_curves = (_mix(curves, group, weight * side, devices, shown) for side in sides)
    base_reports, candidate_reports, matched, simulated = (
        np.bincount(group, each).astype(np.float64)[shown]
        for each in (reports * sides[0], reports * sides[1], reports * sides[1] * named, cells["simulated"])
    )
    groups = Sums(by, [keys[row] for row in shown], ["simulated"], simulated.astype(np.int64)[:, None])
    return Comparison(
        groups, base_curves, candidate_curves, base_reports, candidate_reports, matched / candidate_reports
    )


def _mix(cells: Curves, group: NDArray[np.intp], weight: Floats, devices: Floats, shown: NDArray[np.intp]) -> Curves:
    def added(columns: Floats, weights: Floats) -> Floats:
        return np.array([np.bincount(group, column * weights)[shown] for column in columns.T], np.float64).T

    share = weight / np.maximum(np.bincount(group, weight), 1e-300)[group]
    error = share**2 / (devices - 1)
    units = 1 / np.bincount(group, error)[shown]
    return Curves(cells.first, added(cells.below, share), added(cells.spread, error) * units[:, None], units)
