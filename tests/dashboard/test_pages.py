"""What the pages show of a model with a past."""

import csv

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from shrinkship.family import Family
from shrinkship_registry.display.figures import milliseconds, percent
from shrinkship_registry.tiers import Tier
from shrinkship_server.dashboard.releases import PAGE
from tests.dashboard.history import make_history
from tests.families import CONTRACT, Spec, make_family

MODEL, LONG = "keyboard", "W" * 64
HOSTILE = "</title></svg><script>alert(1)</script><img src=x>"
PAGES = ("", "/latency?by=chip", "/fleet?by=tier", "/compare", "/releases", "/releases/2", "/rules", "/explain")


@pytest.fixture(scope="module", autouse=True)
def _models(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("past")
    make_history(server, folder, MODEL)
    awkward = {"specs": [Spec(LONG, 32, 0.91)], "tiers": [Tier(LONG, min_metric=0.9)]}
    first = make_family(folder / "first", **awkward)
    second = make_family(folder / "second", 2, **awkward, contract=replace(CONTRACT, meaning=HOSTILE))
    [variant], teacher = second.record.variants, replace(second.record.teacher, architecture=HOSTILE)
    variant = replace(variant, stages=(replace(variant.stages[0], name=HOSTILE, detail=HOSTILE),))
    changes = {"metric": HOSTILE, "notes": (HOSTILE,), "teacher": teacher, "variants": (variant,)}
    server.ship(LONG, first)
    server.ship(
        LONG, Family(replace(second.record, parent=first.record.hash, **changes), second.paths), new_contract=True
    )


def test_the_guards_stop_is_shown_and_only_operators_see_the_open_days_counts(visit, server):
    tier = visit(f"models/{MODEL}").get_by_role("region", name="Tier entry")
    expect(tier).to_contain_text("Reverted by the guard")
    expect(tier.get_by_role("row", name="3 90 69 21 0")).to_be_visible()
    page = visit(f"models/{MODEL}", token=server.client.create_token("reader", "analyst"))
    expect(page.get_by_role("region", name="Tier entry")).to_contain_text("It stopped release 3")
    expect(page.get_by_role("table")).to_have_count(0)


def test_filters_stay_in_the_url_and_give_the_apis_figures(visit, server):
    page = visit(f"models/{MODEL}/latency")
    page.locator("[name=tier]").select_option("mid")
    page.locator("[name=by]").select_option("release")
    page.get_by_role("button", name="Apply").click()
    page.get_by_role("link", name="7 days").click()
    page.wait_for_url("**days=7*")
    shared = visit(page.url)
    expect(shared.locator("[name=tier]")).to_have_value("mid")
    expect(shared.get_by_text("Includes simulated days")).to_be_visible()
    expect(shared.get_by_role("main")).to_contain_text("weigh devices equally, not calls")
    wanted = server.client.latency(MODEL, by=["release"], tier="mid", days=7).to_dict("records")
    rows = shared.get_by_role("region", name="Percentiles").locator("tbody tr")
    expect(rows).to_have_count(2)
    for index, row in enumerate(wanted):
        for text in (f"{row['reports']:,}", milliseconds(row["p95_ms"]), milliseconds(row["p95_low_ms"])):
            expect(rows.nth(index)).to_contain_text(text)
    with shared.expect_download() as download:
        shared.get_by_role("link", name="CSV of Percentiles").click()
    saved = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [float(row["p50_ms"]) for row in saved] == [row["p50_ms"] for row in wanted]


def test_a_slower_tier_is_drawn_higher_and_further_right(visit):
    page = visit(f"models/{MODEL}/latency")
    expect(page.locator(".legend").first.locator(".key")).to_have_text(["entry", "flagship", "mid"])
    entry, flagship, mid = (
        each.bounding_box() for each in page.get_by_role("img", name="p50 by day").locator(".line").all()
    )
    assert entry["y"] < mid["y"] < flagship["y"]
    entry, flagship, mid = (
        each.bounding_box() for each in page.get_by_role("img", name="Distribution").locator(".line").all()
    )
    assert entry["x"] > mid["x"] > flagship["x"]


def test_filters_that_match_nothing_say_so(visit):
    page = visit()
    for path in ("latency?until=2001-01-01", "fleet?chip=unseen", "compare?base=1&candidate=3"):
        page.goto(f"models/{MODEL}/{path}")
        expect(page.get_by_role("heading", name="No figures match")).to_be_visible()


def test_the_newest_two_releases_are_compared_and_patch_savings_shown(visit):
    page = visit(f"models/{MODEL}/compare")
    expect(page.locator(".stats")).to_contain_text("Release 2 against 1")
    expect(page.get_by_role("region", name="Changes").get_by_text("Faster")).to_have_count(3)
    page.get_by_role("link", name="Fleet").click()
    expect(page.get_by_role("region", name="Patches").locator("tbody td:last-child")).to_have_text(["90%", "0%"])


def test_fleet_prints_adoption_and_points_to_crashes_that_it_cannot_show_yet(visit, server):
    page = visit(f"models/{MODEL}/fleet")
    shares = [percent(share) for share in server.client.adoption(MODEL, by=[]).share]
    cells = page.get_by_role("region", name="Adoption").locator("tbody td:not(:last-child)")
    expect(cells).to_have_text(["100%", shares[1], "-", shares[0]])
    expect(page.get_by_text("The guard stopped release 3 in entry")).to_be_visible()


def test_every_link_leads_to_a_page_or_a_file(visit):
    page, links = visit(), set()
    for path in PAGES:
        page.goto(f"models/{MODEL}{path}")
        links.update(page.locator("a").evaluate_all("links => links.map(each => each.href.split('#')[0])"))
    assert sum(".csv" in link for link in links) >= 8
    refused = {link for link in links if not page.request.get(link).ok}
    assert all("remove-tier" in link for link in refused), refused  # a tier with a candidate cannot be removed


def test_a_familys_own_words_stay_text_and_its_parent_is_linked(visit):
    page = visit(f"models/{LONG}/releases/2")
    expect(page.get_by_role("img", name=f"{HOSTILE} against download")).to_be_visible()
    expect(page.get_by_role("rowheader", name=HOSTILE).or_(page.get_by_role("cell", name=HOSTILE))).to_be_visible()
    expect(page.locator("script, main img")).to_have_count(0)
    page.get_by_role("link", name="Release 1").click()
    expect(page.get_by_role("link", name="Release 2")).to_be_visible()


def test_the_audit_log_pages_through_every_entry_once(visit, server):
    page, seen = visit(f"audit?model={MODEL}&limit=3"), []
    while True:
        seen += page.locator(".log strong").all_inner_texts()
        if not page.get_by_role("link", name="Older").count():
            break
        with page.expect_navigation():
            page.get_by_role("link", name="Older").click()
    assert [each.lower() for each in seen] == [each.action for each in server.client.audit(MODEL)]


def test_a_long_list_of_releases_comes_a_page_at_a_time(visit, server, tmp_path):
    family = make_family(tmp_path)
    for number in range(PAGE + 2):
        server.publish("often", Family(replace(family.record, notes=(str(number),)), family.paths))
    page = visit("models/often/releases")
    expect(page.locator("tbody tr")).to_have_count(PAGE)
    page.get_by_role("link", name="Older").click()
    expect(page.locator("tbody th a")).to_have_text(["Release 2", "Release 1"])
    expect(page.get_by_role("link", name="Older")).to_have_count(0)


@pytest.mark.parametrize("model", [MODEL, LONG], ids=["usual names", "the longest names"])
def test_no_page_scrolls_sideways_on_a_phone_and_every_field_has_a_label(visit, model):
    page = visit(viewport={"width": 360, "height": 740}, color_scheme="dark")
    forms = ("/changes/rollout", "/changes/deny", "/changes/edit-tier?add=true", "/changes/withdraw?release=2")
    for path in ("./", "audit", *(f"models/{model}{each}" for each in (*PAGES, *forms))):
        assert page.goto(path).ok, path
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        fields = page.locator("select, input:not([type=hidden])")
        assert fields.evaluate_all("fields => fields.every(each => each.labels.length)"), path


def test_a_table_shades_the_edge_that_hides_columns(visit):
    page = visit(f"models/{MODEL}/fleet", viewport={"width": 360, "height": 740}, color_scheme="dark")
    table = page.get_by_role("region", name="Trials")
    table.scroll_into_view_if_needed()
    box = table.bounding_box()
    left, right = (
        {"x": x, "y": box["y"] + box["height"] - 5, "width": 2, "height": 2}
        for x in (box["x"] + 2, box["x"] + box["width"] - 4)
    )
    plain = page.screenshot(clip=left)
    assert page.screenshot(clip=right) != plain
    table.evaluate("each => each.scrollLeft = each.scrollWidth")
    assert page.screenshot(clip=right) == plain != page.screenshot(clip=left)
