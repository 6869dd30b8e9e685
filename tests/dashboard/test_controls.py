"""An operator's day, checked against what the server then offers."""

import pytest
from playwright.sync_api import expect

from shrinkship_registry.admin.rollouts import Denial
from shrinkship_registry.registry import Registry
from shrinkship_registry.rollouts import stop_candidate
from tests.families import make_family
from tests.servers import phone

HOSTILE = "<script>alert(1)</script>\"'><img src=x onerror=alert(1)> {{ 7*7 }} &amp;"


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return [make_family(tmp_path_factory.mktemp("family"), version) for version in (1, 2)]


@pytest.fixture
def model(server, families, request):
    """Release 1 is stable, and release 2 is a candidate at 10%."""
    name = request.node.name[5:45]
    server.ship(name, families[0])
    server.client.rollout(name, server.publish(name, families[1]), percent=10)
    return name


def entry(server, model):
    return server.client.rollouts(model)[0].tiers[0]


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def review(page, **fields):
    for name, value in fields.items():
        field = page.locator(f"[name={name}]")
        field.select_option(value) if field.evaluate("each => each.tagName") == "SELECT" else field.fill(value)
    page.get_by_role("button", name="Review").click()


def approve(page, reason="test", confirm=False):
    if confirm:
        page.get_by_label("I confirm").check()
    page.get_by_label("Reason").fill(reason)
    with page.expect_navigation() as navigation:
        page.keyboard.press("Enter")
    return navigation.value.status


def test_a_rollout_goes_from_the_smallest_share_to_complete(visit, server, families):
    server.ship("staged", families[0])
    server.publish("staged", families[1])
    page = visit("models/staged", token=server.client.create_token("on-call", "operator"))
    follow(page, "Roll out a release")
    review(page, tier="entry", percent="0.001")
    expect(page.get_by_role("main")).to_contain_text("candidate 2 at 0.001%")
    assert entry(server, "staged").candidate is None
    approve(page, "First canaries")
    assert server.offer("staged").cohorts == 1
    follow(page, "Raise in entry")
    review(page, percent="25")
    approve(page)
    follow(page, "Pause in entry")
    approve(page)
    expect(page.get_by_role("region", name="Tier entry")).to_contain_text("Paused")
    assert (entry(server, "staged").paused, entry(server, "staged").percent) == (True, 25)
    for control in ("Resume in entry", "Complete in entry"):
        follow(page, control)
        approve(page)
    expect(page.get_by_role("status")).to_contain_text("stable 2")
    assert [tier.stable for tier in server.client.rollouts("staged")[0].tiers] == [2, 1]
    log = server.client.audit("staged", actor="on-call")[::-1]
    assert [each.action for each in log] == ["rollout", "raise", "pause", "resume", "complete"]
    assert log[0].reason == "First canaries"


def test_a_rollback_needs_a_reason_and_a_confirmation(visit, server, model):
    page = visit(f"models/{model}")
    follow(page, "Roll back all")
    page.locator("main form").evaluate("form => form.noValidate = true")
    assert approve(page) == 400
    expect(page.get_by_role("alert")).to_contain_text("confirm")
    assert approve(page, "  ", confirm=True) == 400
    assert entry(server, model).candidate == 2
    approve(page, confirm=True)
    assert [tier.withdrawn for tier in server.client.rollouts(model)[0].tiers] == [(2,), (2,)]


def test_rolling_an_older_release_out_over_a_newer_one_needs_a_confirmation(visit, server, model):
    server.client.complete(model)
    page = visit(f"models/{model}/changes/rollout")
    review(page, release="1", percent="100")
    page.locator("main form").evaluate("form => form.noValidate = true")
    assert approve(page) == 400
    assert entry(server, model).stable == 2
    approve(page, confirm=True)
    assert entry(server, model).withdrawn == (2,)


def test_withdrawing_the_only_stable_release_warns_first(visit, server, model):
    page = visit(f"models/{model}/releases/1")
    follow(page, "Withdraw")
    expect(page.get_by_role("main")).to_contain_text("Tier entry will have no stable release")
    approve(page, confirm=True)
    assert server.offer(model).withdrawn == (1,)


def test_a_page_or_a_review_that_is_out_of_date_changes_nothing(visit, server, model):
    page = visit(f"models/{model}")
    server.client.raise_rollout(model, 20)
    follow(page, "Complete in entry")
    expect(page.get_by_role("alert")).to_contain_text("Someone else has just changed")
    page.goto(f"models/{model}/changes/complete?tier=entry")
    server.client.raise_rollout(model, 30)
    assert approve(page) == 409
    expect(page.get_by_label("Reason")).to_have_count(0)
    assert (entry(server, model).stable, entry(server, model).percent) == (1, 30)


def test_overruling_the_guard_needs_a_confirmation(visit, server, model):
    registry = Registry.open(server.location)
    stop_candidate(registry, server.client.rollouts(model)[0], "entry", "release 2 is slower", withdraw=False)
    registry.close()
    page = visit(f"models/{model}")
    expect(page.get_by_role("region", name="Tier entry")).to_contain_text("release 2 is slower")
    follow(page, "Overrule the guard in entry")
    approve(page, confirm=True)
    assert not entry(server, model).paused


def test_a_tier_edit_shows_who_moves_and_keeps_the_other_fields(visit, server, model):
    server.client.edit_tier(model, "flagship", max_p95_ms=40, max_macs=1e12, max_memory_mb=64, fallback=False)
    page = visit(f"models/{model}/rules")
    follow(page, "Edit flagship")
    expect(page.get_by_label("Least RAM")).to_have_value("6000")
    review(page, min_ram_mb="4000", max_memory_mb="")
    expect(page.get_by_role("row", name="4096 MB")).to_contain_text("flagship: large of release 1")
    assert server.offer(model).tier == "entry"
    approve(page)
    rule = server.client.rollouts(model)[0].tiers[1].rule
    assert (rule.max_p95_ms, rule.max_macs, rule.max_memory_mb, rule.fallback) == (40, 1e12, None, False)
    assert server.offer(model).tier == "flagship"


def test_tiers_are_added_removed_and_reset(visit, server, model):
    server.client.complete(model)
    page = visit(f"models/{model}/rules")
    follow(page, "Add a tier")
    review(page, name="mid")
    expect(page.get_by_role("alert")).to_contain_text("match the same devices")
    review(page, min_ram_mb="4000")
    approve(page)
    for control in ("Remove flagship", "Guard off in entry"):
        follow(page, control)
        approve(page)
    assert [(tier.rule.name, tier.guarded) for tier in server.client.rollouts(model)[0].tiers] == [
        ("entry", False),
        ("mid", True),
    ]
    follow(page, "Reset tiers")
    approve(page)
    assert [tier.rule.name for tier in server.client.rollouts(model)[0].tiers] == ["entry", "flagship"]


def test_a_denial_changes_the_explanation_until_it_is_lifted(visit, server, model):
    page = visit(f"models/{model}/rules")
    follow(page, "Deny a variant")
    review(page, variant="small", chip=" SM8550 ")
    approve(page)
    assert server.client.rollouts(model)[0].denials == (Denial("small", phone().chip),)
    follow(page, "Explain")
    expect(page.get_by_role("heading", name="Release 1")).to_contain_text("gets small")
    page.get_by_label("Chip").fill("sm8550")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Release 1")).to_contain_text("gets large")
    follow(page, "Rules")
    page.get_by_role("link", name="Lift").click()
    approve(page)
    assert server.client.rollouts(model)[0].denials == ()


def test_the_keyboard_alone_pauses_a_rollout(visit, server, model):
    page = visit(f"models/{model}")

    def tab_to(target):
        for _ in range(25):
            page.keyboard.press("Tab")
            if target.evaluate("each => each === document.activeElement"):
                return expect(target).to_have_css("outline-style", "solid")
        pytest.fail(f"Tab does not reach {target}")

    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to the content")).to_be_focused()
    page.keyboard.press("Enter")
    tab_to(page.get_by_role("link", name="Pause in entry"))
    with page.expect_navigation():
        page.keyboard.press("Enter")
    tab_to(page.get_by_label("Reason"))
    page.keyboard.type("No mouse\n")
    expect(page.get_by_role("status")).to_contain_text("paused")
    assert entry(server, model).paused


def test_a_hostile_reason_or_field_stays_text(visit, model):
    page = visit(f"models/{model}/changes/pause")
    approve(page, HOSTILE)
    for path in (f"models/{model}", "./", "audit"):
        page.goto(path)
        expect(page.locator("q").first).to_have_text(HOSTILE)
    page.goto(f"models/{model}/changes/deny")
    review(page, os=HOSTILE)
    expect(page.get_by_role("alert")).to_contain_text("<script>")
    expect(page.get_by_label("OS version")).to_have_value(HOSTILE)
    expect(page.locator("script, main img")).to_have_count(0)
