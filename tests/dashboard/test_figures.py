"""Pages whose figures could mislead: filters, withheld reports, comparisons, downloads and each tier's variant."""

import csv
from collections import Counter
from contextlib import closing
from datetime import timedelta

import numpy as np
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from shrinkship.family import Family
from shrinkship_registry.field import sums
from shrinkship_registry.field.cells import Tally
from shrinkship_registry.records import Score
from shrinkship_registry.registry import Registry
from shrinkship_registry.tiers import Tier
from tests.families import Spec, make_family
from tests.field import add_trials, cell, timings, totals_of
from tests.servers import phone


def day(ago):
    return str(sums.today() - timedelta(ago))


def summed(times):
    return sum(map(totals_of, times.tolist()), Counter())


@pytest.fixture(scope="module")
def registry(server):
    with closing(Registry.open(server.location)) as registry:
        yield registry


@pytest.fixture(scope="module")
def fill(server, registry, tmp_path_factory):
    """Publishes a model's releases, and adds the sums of its cells."""
    families = [make_family(tmp_path_factory.mktemp("family"), version) for version in (1, 2, 3)]

    def fill(model, releases, cells):
        for family in families[:releases]:
            server.publish(model, family)
        sums.add_tallies(registry, [Tally(where._replace(model=model), totals) for where, totals in cells])
        sums.close_days(registry, sums.today())

    return fill


@pytest.fixture(scope="module")
def twenty():
    return summed(timings(np.random.default_rng(0), 20, 10))


@pytest.fixture(scope="module")
def _steady(fill, twenty):
    """Each of two releases has 20 usage reports and 20 trials a day, for 12 days."""
    kinds = {"usage": twenty, "trial": Counter({"reports": 20, "verdict:passed": 20})}
    cells = [cell(kind=kind, release=n, days_ago=ago) for kind in kinds for n in (1, 2) for ago in range(1, 13)]
    fill("steady", 2, [(each, kinds[each.kind]) for each in cells])


def saved(page, link):
    with page.expect_download() as download:
        page.get_by_role("link", name=link, exact=True).click()
    return list(csv.DictReader(download.value.path().read_text().splitlines()))


@pytest.mark.usefixtures("_steady")
@pytest.mark.parametrize(
    ("path", "table", "column"),
    [("latency", "Percentiles", "reports"), ("fleet", "Trials", "trials"), ("compare", "Changes", "base_reports")],
)
def test_typed_dates_replace_a_period_that_was_clicked(visit, path, table, column):
    page, a_day = visit(f"models/steady/{path}"), 40 if path == "latency" else 20
    first_row = page.get_by_role("region", name=table).locator("tbody tr").first
    page.get_by_role("link", name="7 days").click()
    expect(page.get_by_label("From")).to_have_value(day(7))
    with page.expect_navigation():
        page.get_by_role("button", name="Apply").click()
    expect(first_row).to_contain_text(str(7 * a_day))
    page.get_by_role("link", name="7 days").click()
    page.wait_for_url("**days=7*")
    page.get_by_label("From").fill(day(11))
    page.get_by_label("To", exact=True).fill(day(2))
    page.get_by_role("button", name="Apply").click()
    expect(first_row).to_contain_text(str(10 * a_day))
    page.goto(f"{page.url}&days=7")  # as a link from 0.1.0 may be
    expect(first_row).to_contain_text(str(10 * a_day))
    assert saved(page, f"CSV of {table}")[0][column] == str(10 * a_day)
    expect(page.get_by_role("main")).not_to_contain_text("ithheld")


@pytest.mark.usefixtures("_steady")
@pytest.mark.parametrize("path", ["latency?", "fleet?", "compare?base=1&candidate=2&"])
def test_a_refused_filter_keeps_the_form(visit, path):
    page = visit(f"models/steady/{path}tier=entry&since={day(2)}&until={day(5)}&utm_source=mail")
    expect(page.get_by_role("alert")).to_contain_text("its first day is after its last")
    expect(page.get_by_label("From")).to_have_value(day(2))
    page.get_by_label("From").fill(day(9))
    page.get_by_role("button", name="Apply").click()
    expect(page.locator(".stats")).to_be_visible()
    expect(page.locator("[name=tier]")).to_have_value("entry")
    for wrong in ("days=0", "chip=a%20b", "since=soon", "by=device"):
        assert page.goto(f"models/steady/{path}{wrong}").status == 400
        expect(page.get_by_role("alert")).to_contain_text(f"The field {wrong.split('=')[0]} takes")
        expect(page.get_by_role("button", name="Apply")).to_be_visible()


@pytest.mark.usefixtures("_steady")
def test_releases_that_cannot_be_a_pair_keep_the_form(visit):
    page = visit()
    for candidate, cause in ((1, "two different releases"), (9, "has no release 9")):
        page.goto(f"models/steady/compare?base=1&candidate={candidate}")
        expect(page.get_by_role("alert")).to_contain_text(cause)
        expect(page.locator("[name=candidate]")).to_have_value(str(candidate))


def test_withheld_crashes_and_devices_are_admitted_and_not_given_away(visit, fill, twenty):
    passed, crashed = (Counter({"reports": n, f"verdict:{v}": n}) for n, v in ((120, "passed"), (17, "crashed")))
    few = summed(timings(np.random.default_rng(0), 2, 10))
    cells = []
    for ago in (1, 2):
        cells += [(cell(kind="trial", days_ago=ago), passed), (cell(days_ago=ago), twenty)]
        cells += [(cell(kind="trial", days_ago=ago, tier="secret"), crashed), (cell(days_ago=ago, release=2), few)]
    fill("crashing", 2, cells)
    page = visit("models/crashing/fleet")
    expect(page.get_by_role("note")).to_contain_text("trials and of usage reports are withheld")
    expect(page.locator(".stats")).to_contain_text("0 of these crashed. Small groups are withheld")
    shares = page.get_by_role("region", name="Adoption").locator("tbody td")
    expect(shares).to_have_text(["100%of those shown", "100%of those shown", "40"])
    assert "secret" not in page.content()
    assert [(row["trials"], row["withheld"]) for row in saved(page, "CSV of Trials")] == [("240", "True")]
    for path in ("latency", "fleet?release=2", "compare"):
        page.goto(f"models/crashing/{path}")
        expect(page.get_by_role("note")).to_contain_text("usage reports are withheld")


def test_a_model_whose_every_report_is_withheld_says_so(visit, fill):
    fill("small", 1, [(cell(kind="trial"), Counter({"reports": 3, "verdict:crashed": 3}))])
    expect(visit("models/small/fleet").get_by_role("note")).to_contain_text("may lack crashes")


def test_fetching_more_than_full_downloads_shows_as_a_negative_saving(visit, fill):
    fetched = Counter(reports=20, downloads=20, full_bytes=100_000, downloaded_bytes=125_000)
    fill("tiny", 1, [(cell(kind="trial"), fetched)])
    page = visit("models/tiny/fleet")
    expect(page.locator(".stats")).to_contain_text("125 kB")
    expect(page.locator(".stats")).to_contain_text("-25%25 kB more than")
    assert [(row["saved_bytes"], row["saved"]) for row in saved(page, "CSV of Patches")] == [("-25000", "-0.25")]
    page.get_by_role("link", name="Latency").click()
    expect(page.get_by_role("heading", name="No latency figures yet")).to_be_visible()


def test_a_chip_whose_tail_alone_got_slower_is_first_among_63(visit, fill):
    times = timings(np.random.default_rng(0), 80, 10)
    stalling = times * 0.97
    stalling[:, :2] *= 5
    base, candidate = summed(times), summed(times * 1.02)
    cells = [(cell(chip=f"chip{n}"), base) for n in range(63)]
    cells += [(cell(chip=f"chip{n}", release=2), candidate if n != 40 else summed(stalling)) for n in range(63)]
    fill("stalling", 2, cells)
    rows = visit("models/stalling/compare?by=chip").get_by_role("region", name="Changes").locator("tbody tr")
    expect(rows.first).to_contain_text("chip40")
    expect(rows.first).to_contain_text("May be slower")
    expect(rows).to_have_count(50)


def test_compare_opens_on_releases_with_latency_and_says_what_it_cannot_compare(visit, fill, registry, twenty):
    rng = np.random.default_rng(0)
    cells = [(cell(release=n), twenty) for n in (1, 2)] + [(cell(release=2, tier="new"), twenty)]
    cells += [
        (cell(release=n, tier="rare", chip=f"{chip}{n}"), summed(timings(rng, 15, 10 * n)))
        for n in (1, 2)
        for chip in "ab"
    ]
    add_trials(registry, 20, cell(model="uneven", release=3))
    fill("uneven", 3, cells)
    page = visit("models/uneven/compare?base=2&candidate=3")
    expect(page.get_by_role("main")).to_contain_text("Release 3 has no latency figures")
    page.get_by_role("link", name="clear them").click()
    expect(page.locator(".stats")).to_contain_text("Release 2 against 1")
    rare = page.get_by_role("row", name="rare").last
    expect(rare).to_contain_text("Cannot compareOnly rare chips")
    expect(rare).not_to_contain_text("%")
    expect(page.get_by_text("for both releases: new.")).to_contain_text("Cannot compare")
    page.goto("models/uneven/compare?tier=rare")
    expect(page.locator(".stats")).to_contain_text("Cannot compare")


def test_the_csv_by_day_holds_500_chips_for_42_days(visit, fill):
    totals = summed(np.full((20, 16), 10))
    fill("large", 1, [(cell(chip=f"chip{n}", days_ago=ago), totals) for n in range(500) for ago in range(1, 43)])
    page = visit("models/large/latency?by=chip")
    rows = saved(page, "by day")
    assert len({(row["chip"], row["day"]) for row in rows}) == len(rows) == 21_000
    # With this attribute, a browser would drop a refusal and not show it.
    expect(page.locator("a[download]")).to_have_count(0)


def test_the_release_page_names_the_variant_that_each_tier_is_offered(visit, server, tmp_path):
    specs = (Spec("small", 32, 0.91, 9_000_000), Spec("medium", 64, 0.94), Spec("large", 128, 0.96, 5_000_000))
    tiers = (
        Tier("entry", min_metric=0.9, max_memory_mb=2),
        Tier("flagship", min_ram_mb=6000, min_metric=0.9, prefer="best"),
    )
    family = make_family(tmp_path, 1, specs, tiers)
    variants = tuple(replace(each, test=Score(each.signed.metric - 0.005, 0.8, 1)) for each in family.record.variants)
    server.ship("chosen", Family(replace(family.record, variants=variants), family.paths))
    page = visit("models/chosen/releases/1")
    entry, flagship = page.get_by_role("region", name="Tiers").locator("tbody tr").all()
    expect(entry.locator("td")).to_contain_text(["medium", "0.9000", "0.9400", "0.0300", "0.9350"])
    expect(flagship.get_by_role("link")).to_have_text("large")
    assert [server.offer("chosen", phone(ram_mb=ram)).stable.choices[0].variant for ram in (2048, 8192)] == [
        "medium",
        "large",
    ]
    server.client.edit_tier("chosen", "flagship", max_memory_mb=4)
    server.client.deny("chosen", "medium", chip="mt6765")
    page.reload()
    expect(flagship.get_by_role("link")).to_have_text("medium")
    expect(entry).to_contain_text("nothing on chip mt6765")
