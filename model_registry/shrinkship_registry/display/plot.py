"""The trade-off plot: a family's metric against download or latency, as SVG to put in an HTML page.

It needs no script and no style sheet. Text and rules take the page's colour, so it suits light and dark pages.
"""

import math
import textwrap
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Literal, NamedTuple

import jinja2
from markupsafe import Markup

from shrinkship_registry.display import figures
from shrinkship_registry.records import FamilyRecord, Score

COLOURS = ("#2563eb", "#c2570c", "#0b8468", "#9340d5", "#d12a6a", "#0b7fa3", "#8a6d00")
TEACHER_COLOUR = "#697386"
WIDTH, HEIGHT = 440, 300
LEFT, RIGHT, TOP, BOTTOM = 44, 372, 26, 256
# The levels' labels are in a fixed-width font, so that their width is known here. A longer one takes several lines.
LINE_HEIGHT, LINE_LETTERS, LETTER_WIDTH, LABEL_GAP = 13, 20, 6.7, 10
MAX_TICKS = 5

_TEMPLATE = jinja2.Template(files(__package__).joinpath("plot.svg.jinja").read_text("utf-8"), autoescape=True)


class Mark(NamedTuple):
    """One model. `symbol` and `colour` are for a legend to repeat."""

    name: str
    symbol: str
    colour: str
    score: Score
    download_bytes: int | None
    p50_ms: float | None


class Axis(NamedTuple):
    ticks: Sequence[float]
    place: Callable[[float], float]


def marks(record: FamilyRecord) -> list[Mark]:
    """One for each variant, in the record's order, and then the teacher's."""
    found = [
        Mark(each.signed.name, str(index + 1), COLOURS[index % len(COLOURS)], figures.score_of(each),
             each.download_bytes, each.signed.p50_ms)
        for index, each in enumerate(record.variants)
    ]  # fmt: skip
    if record.teacher:
        stage = record.teacher.stage
        found.append(Mark("teacher", "T", TEACHER_COLOUR, stage.score, stage.download_bytes, stage.p50_ms))
    return found


def trade_off(record: FamilyRecord, against: Literal["download_bytes", "p50_ms"]) -> Markup:
    """A model with no figure on that axis, such as a teacher too large to time, is drawn as a level line."""
    title, text = ("download", figures.size) if against == "download_bytes" else ("p50 latency", figures.milliseconds)
    models = [(mark, getattr(mark, against)) for mark in marks(record)]
    points = [(mark, cost) for mark, cost in models if cost and cost > 0]
    levels = [*record.floors.items(), *((m.name, m.score.value) for m, cost in models if (m, cost) not in points)]
    scores = [*record.floors.values(), *(end for m, _ in models for end in (m.score.low, m.score.high))]
    y = linear_axis(scores, BOTTOM, TOP)
    labelled = _labelled(levels, y)
    lines = [line for _, _, label in labelled for line in label]
    right = min([RIGHT, *(math.floor(WIDTH - LABEL_GAP - LETTER_WIDTH * len(words)) for words, _ in lines)])
    height = max([HEIGHT, *(at + LINE_HEIGHT for _, at in lines)])
    svg = _TEMPLATE.render(
        {"width": WIDTH, "height": height, "left": LEFT, "right": right, "top": TOP, "bottom": BOTTOM},
        label_x=right + LABEL_GAP,
        x=log_axis([cost for _, cost in points], LEFT, right),
        y=y,
        points=points,
        levels=labelled,
        metric=record.metric,
        title=title,
        text=text,
        figures=figures,
    )
    return Markup(svg)


def linear_axis(values: Sequence[float], start: float, end: float) -> Axis:
    """An axis that holds `values`, from the place `start` to the place `end`. One that begins at 0 stays there."""
    low, high = min(values, default=0), max(values, default=1)
    margin = 0.08 * max(high - low, 0.01 * abs(high), 1e-6)
    low, high = low and low - margin, high + margin
    step = next(each for each in _round_numbers((high - low) / 100, high - low) if (high - low) / each <= MAX_TICKS + 1)
    ticks = [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return Axis(ticks, lambda value: round(start + (end - start) * (value - low) / (high - low), 1))


def log_axis(values: Sequence[float], start: float, end: float) -> Axis:
    low, high = min(values, default=1), max(values, default=1)
    margin = max(1.7, (high / low) ** 0.08)
    low, high = low / margin, high * margin
    ticks = _round_numbers(low, high)
    if len(ticks) > MAX_TICKS:
        ticks = _round_numbers(low, high, (1, 3))
    if len(ticks) > MAX_TICKS:
        ticks = _round_numbers(low, high, (1,))
    ticks = ticks[:: math.ceil(len(ticks) / MAX_TICKS)]
    return Axis(ticks, lambda value: round(start + (end - start) * math.log(value / low, high / low), 1))


def _round_numbers(low: float, high: float, digits: Sequence[int] = (1, 2, 5)) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    return [value for power in powers for digit in digits if low <= (value := digit * 10.0**power) <= high]


def _labelled(levels: Sequence[tuple[str, float]], y: Axis) -> list[tuple[str, float, list[tuple[str, float]]]]:
    """Each level with the lines of its label and their heights, clear of the label above."""
    placed, least = [], -math.inf
    for name, value in sorted(levels, key=lambda each: -each[1]):
        lines, top = textwrap.wrap(name, LINE_LETTERS), max(y.place(value), least)
        placed.append((name, value, [(line, top + index * LINE_HEIGHT) for index, line in enumerate(lines)]))
        least = top + len(lines) * LINE_HEIGHT
    return placed
