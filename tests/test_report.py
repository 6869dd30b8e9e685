import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from shrinkship.family import Family
from shrinkship_registry.display import figures, plot
from shrinkship_registry.records import Score, Stage
from shrinkship_registry.tiers import Tier
from tests.families import Spec, make_family

MARKUP = '</title></svg><script>alert("é")</script><img src=x>{{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, record, path):
        super().__init__()
        self.tags, self.links, self.parts = set(), [], []
        Family(record, {}).report(path)
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(" ".join(self.parts).split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("href", "src")]

    def handle_data(self, data):
        self.parts.append(data)


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    record = make_family(tmp_path_factory.mktemp("family")).record
    stage = Stage(
        "teacher", "fp32", Score(0.97, 0.96, 0.98), 250_000, 9_000_000, 1_000_000, 962_000, 4_000_000, 0.8, 1, 1
    )
    return replace(record, teacher=replace(record.teacher, stage=stage))


def with_first(record, signed=None, **changes):
    first, *rest = record.variants
    return replace(record, variants=(replace(first, signed=replace(first.signed, **signed or {}), **changes), *rest))


def places(record, against):
    """The height of each level, and the centre of each mark, by name."""
    svg = ElementTree.fromstring(plot.trade_off(record, against))
    groups = {
        kind: {g.findtext("title").split(":")[0]: g for g in svg.findall(f"g[@class='{kind}']")}
        for kind in ("level", "mark")
    }
    return (
        {name: float(g.find("path").get("d").split()[1].split("H")[0]) for name, g in groups["level"].items()},
        {name: [float(g.find("circle").get(key)) for key in ("cx", "cy")] for name, g in groups["mark"].items()},
    )


def test_each_stage_stands_under_the_teachers_figures(record, tmp_path):
    text = Page(with_first(record, download_bytes=9620), tmp_path / "new" / "report.html").text
    teacher = "teacher fp32 0.9700 0.9600 to 0.9800 1 MB 962 kB 4 MB 0.8 ms 1 ms 250 k 9 M 100%"
    assert f"{teacher} export random weights 0.9100 0.9000 to 0.9200 - - -" in text
    assert text.count(teacher) == 2
    assert "entry Floor 0.9000 Download 9.62 kB 100\N{MULTIPLICATION SIGN} smaller" in text
    assert "not certified" in text
    assert "Match thresholds" not in text


@pytest.mark.parametrize(
    ("rule", "named", "also"),
    [
        ({}, "small", ""),
        ({"prefer": "best"}, "large", ""),
        ({"max_memory_mb": 2}, "medium", ""),
        ({"prefer": "best", "max_download_mb": 0.02}, "medium", ""),
        ({"prefer": "best", "max_p95_ms": 10}, "medium", "At speed class 13 to 31: large"),
        ({"min_metric": 0.95, "max_macs": 5000}, "small", "It is under this tier's floor, and meets that of entry."),
        ({"max_memory_mb": 0.5}, None, "No variant is offered. small needs 9 MB of memory"),
    ],
)
def test_a_tier_names_the_variant_that_selection_puts_first(tmp_path, rule, named, also):
    specs = (Spec("small", 32, 0.91, 9_000_000), Spec("medium", 64, 0.94), Spec("large", 128, 0.96, p95_ms=30))
    tiers = (Tier("entry", min_metric=0.9), Tier("top", min_ram_mb=6000, **{"min_metric": 0.9} | rule))
    family = make_family(tmp_path, 1, specs, tiers)
    card = Page(family.record, tmp_path / "report.html").text.split("top Floor")[1].split("Trade-off")[0]
    assert re.findall(r"\d (small|medium|large)\b", card) == ([named] if named else [])
    assert also in card
    rows = (re.split(r"\s\s+", line.strip()) for line in family.summary().splitlines()[2:])
    assert [name for name, offered_to, *_ in rows if "top" in offered_to] == ([named] if named else [])


def test_a_tier_names_what_devices_without_its_variants_runtime_get(record, tmp_path):
    text = Page(with_first(record, {"runtime": "executorch"}), tmp_path / "report.html").text
    assert "1 small With only onnxruntime: large In a 32-bit app: large" in text
    assert record.teacher.weights.sha256 in text


@pytest.mark.parametrize("length", [12, 20, 64])
def test_a_tiers_whole_name_is_inside_the_plot(record, length):
    floors = {f"{n}-entry-level".ljust(length, "W")[:length]: 0.9 for n in range(8)}
    svg = ElementTree.fromstring(plot.trade_off(replace(record, floors=floors), "download_bytes"))
    assert {"".join(text.itertext()) for text in svg.findall("g[@class='level']/text")} == set(floors)
    width, height = map(float, svg.get("viewBox").split()[2:])
    for line in svg.iter("tspan"):
        assert float(line.get("x")) + plot.LETTER_WIDTH * len(line.text) <= width
        assert float(line.get("y")) < height


def test_a_certified_update_of_a_face_model_shows_all_three(record, tmp_path):
    signed = {"threshold": 0.4321, "space": "new", "cross_thresholds": {"old": 0.3987}}
    record = with_first(record, signed, test=Score(0.905, 0.89, 0.915), patch_bytes=1234)
    text = Page(replace(record, notes=("Dropped a candidate",)), tmp_path / "report.html").text
    for expected in ("0.9050 0.8900 to 0.9150", "1.23 kB", "small 0.4321 new old 0.3987", "Dropped a candidate"):
        assert expected in text
    assert "not certified" not in text
    assert "Its score on test was not recorded" in text
    record = replace(record, teacher=replace(record.teacher, test=Score(0.965, 0.95, 0.98)))
    assert "On test it scores 0.9650 (0.9500 to 0.9800)" in Page(record, tmp_path / "report.html").text


def test_names_stay_text_and_nothing_is_fetched(record, tmp_path):
    stages = (Stage(MARKUP, MARKUP, Score(0.91, 0.9, 0.92)),)
    record = with_first(record, {"runtime": MARKUP, "threshold": 0.5, "space": MARKUP}, stages=stages)
    record = replace(record, metric=MARKUP, notes=(MARKUP,), teacher=replace(record.teacher, architecture=MARKUP))
    page = Page(record, tmp_path / "report.html")
    assert f"Notes from the search {MARKUP}" in page.text
    assert not page.tags & {"script", "img", "link"}
    assert {link[0] for link in page.links} == {"#"}


def test_files_made_elsewhere_have_no_teacher_and_no_stages(record, tmp_path):
    text = Page(replace(with_first(record, stages=()), teacher=None), tmp_path / "report.html").text
    assert "2 variants for 2 tiers." in text
    assert "teacher" not in text


def test_marks_lie_where_their_figures_put_them(record):
    floors, marks = places(record, "download_bytes")
    assert marks["small"][0] < marks["large"][0] < marks["teacher"][0]
    assert floors["entry"] > marks["small"][1] > floors["flagship"] > marks["large"][1] > marks["teacher"][1]
    _, marks = places(record, "p50_ms")
    assert marks["small"][0] == marks["large"][0] < marks["teacher"][0]


def test_a_teacher_that_was_not_timed_is_a_level_line(record):
    record = replace(record, teacher=replace(record.teacher, stage=replace(record.teacher.stage, p50_ms=None)))
    levels, marks = places(record, "p50_ms")
    assert (set(levels), set(marks)) == ({"teacher", "entry", "flagship"}, {"small", "large"})


@given(value=st.floats(-1e9, 1e9), cost=st.integers(1, 2**53), alone=st.booleans())
def test_any_figures_stay_inside_the_plot(record, value, cost, alone):
    record = with_first(record, {"metric": value}, download_bytes=cost, stages=())
    if alone:
        record = replace(record, variants=record.variants[:1], teacher=None, floors={"entry": value})
    _, marks = places(record, "download_bytes")
    assert "small" in marks
    # An axis that begins at zero has no margin under it.
    assert all(plot.LEFT < x < plot.RIGHT and plot.TOP < y <= plot.BOTTOM for x, y in marks.values())


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 B"), (999, "999 B"), (999_600, "1 MB"), (25_940_000, "25.9 MB"), (-2500, "-2.5 kB")]
)
def test_sizes_round_into_the_right_unit(count, text):
    assert figures.size(count) == text


def test_a_saved_family_is_reported_without_any_extra(tmp_path):
    make_family(tmp_path / "files").save(tmp_path / "v1")
    code = (
        "import sys, shrinkship as ss; family = ss.Family.load('v1'); family.report('r.html'); family.summary();"
        "assert not {'torch', 'flask', 'sqlalchemy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert "flagship" in (tmp_path / "r.html").read_text("utf-8")
