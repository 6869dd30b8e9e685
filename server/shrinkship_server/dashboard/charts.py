"""Where the marks of a chart go. Places are percentages, so a chart fits any width while its text keeps one size."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, timedelta
from typing import NamedTuple

from shrinkship_registry.display.plot import linear_axis, log_axis

MAX_SERIES = 6  # as many as the style sheet has colours
MAX_DAY_TICKS = 5

Label = tuple[float, str]


class Point(NamedTuple):
    """A figure on one day, with its interval if it has one."""

    day: date
    value: float
    low: float | None = None
    high: float | None = None


class Bar(NamedTuple):
    """The share of samples between two latencies."""

    low_ms: float
    high_ms: float
    share: float


class Series(NamedTuple):
    """`line` and `band` are SVG paths. Each dot has a place and its words."""

    name: str
    line: str
    band: str
    dots: Sequence[tuple[float, float, str]] = ()


class Chart(NamedTuple):
    """`shaded` are the start and width of each stretch of simulated days."""

    series: Sequence[Series]
    x: Sequence[Label]
    y: Sequence[Label]
    shaded: Sequence[tuple[float, float]] = ()


def trend(lines: Mapping[str, Sequence[Point]], text: Callable[[float], str], simulated: Iterable[date]) -> Chart:
    """A day without a figure is a gap, as a line across it would claim one."""
    points = [point for line in lines.values() for point in line]
    first, last = min(point.day for point in points), max(point.day for point in points)
    days = (last - first).days + 1
    y = linear_axis([0, *(point.high or point.value for point in points)], 100, 0)

    def x(day: date) -> float:
        return round(100 * ((day - first).days + 0.5) / days, 2)

    def series(name: str, line: Sequence[Point]) -> Series:
        by_day = {point.day: point for point in line}
        runs = [[by_day[day] for day in run] for run in _runs(by_day)]
        bounds = [[(x(p.day), p.low, p.high) for p in run if p.low is not None and p.high is not None] for run in runs]
        return Series(
            name,
            "".join(_path((x(p.day), y.place(p.value)) for p in run) for run in runs),
            "".join(_band([(at, y.place(low), y.place(high)) for at, low, high in run]) for run in bounds if run),
            [(x(p.day), y.place(p.value), f"{name}, {p.day}: {text(p.value)}") for p in line],
        )

    ticks = (first + timedelta(each) for each in range(0, days, math.ceil(days / MAX_DAY_TICKS)))
    shaded = _runs(day for day in simulated if first <= day <= last)
    return Chart(
        [series(name, line) for name, line in lines.items()],
        [(x(day), f"{day:%b} {day.day}") for day in ticks],
        [(y.place(tick), text(tick)) for tick in y.ticks],
        [(round(x(run[0]) - 50 / days, 2), round(100 * len(run) / days, 2)) for run in shaded],
    )


def distribution(
    groups: Mapping[str, Sequence[Bar]], x_text: Callable[[float], str], y_text: Callable[[float], str]
) -> Chart:
    """Each group's bars, which are in order, as one stepped outline over a log scale."""
    bars = [bar for group in groups.values() for bar in group]
    x = log_axis([end for bar in bars for end in (bar.low_ms, bar.high_ms)], 0, 100)
    y = linear_axis([0, *(bar.share for bar in bars)], 100, 0)

    def outline(group: Sequence[Bar]) -> str:
        path, reached = "", None
        for bar in group:
            if (start := x.place(bar.low_ms)) != reached:
                path += f"V100H{start}" if path else f"M{start} 100"
            path += f"V{y.place(bar.share)}H{(reached := x.place(bar.high_ms))}"
        return path and f"{path}V100"

    return Chart(
        [Series(name, path := outline(group), path) for name, group in groups.items()],
        [(x.place(tick), x_text(tick)) for tick in x.ticks],
        [(y.place(tick), y_text(tick)) for tick in y.ticks],
    )


def _runs(days: Iterable[date]) -> list[list[date]]:
    runs: list[list[date]] = []
    for day in sorted(set(days)):
        if not runs or (day - runs[-1][-1]).days > 1:
            runs.append([])
        runs[-1].append(day)
    return runs


def _path(places: Iterable[tuple[float, float]]) -> str:
    return "M" + "L".join(f"{x} {y}" for x, y in places)


def _band(ranges: Sequence[tuple[float, float, float]]) -> str:
    if len(ranges) == 1:  # a lone day would have no width
        ranges = [(min(max(at + side, 0), 100), low, high) for at, low, high in ranges for side in (-0.5, 0.5)]
    return _path([*((at, low) for at, low, _ in ranges), *((at, high) for at, _, high in reversed(ranges))])
