"""An operator's day, checked against what the server then offers."""

from contextlib import closing

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from shrinkship.client import Client
from shrinkship_bridge.protocol.runtimes import ABIS, RUNTIMES
from shrinkship_registry.admin.rollouts import Denial, RollOut
from shrinkship_registry.registry import Registry
from shrinkship_registry.rollouts import stop_candidate
from shrinkship_registry.tiers import Tier
from tests.families import CONTRACT, make_family
from tests.ops.states import crash_trials, skip_release_numbers, take_off_offer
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


@pytest.fixture(scope="module")
def colleague(server):
    return Client(server.url, server.client.create_token("colleague", "operator"))


def summaries(server, model):
    return [tier.summary for tier in server.client.rollouts(model)[0].tiers]


def stop(server, model, withdraw=False):
    with closing(Registry.open(server.location)) as registry:
        stop_candidate(registry, server.client.rollouts(model)[0], "entry", "release 2 is slower", withdraw=withdraw)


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
    stop(server, model)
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


def test_roll_back_all_takes_each_tiers_own_candidate_and_leaves_other_tiers(visit, server, model, tmp_path):
    server.client.edit_tier(model, "mid", add=True, min_ram_mb=3000)
    server.client.complete(model, tier="flagship")
    server.client.rollout(model, server.publish(model, make_family(tmp_path, 3)), tier="mid", percent=5, force=True)
    page = visit(f"models/{model}")
    expect(page.get_by_role("region", name="Tier mid")).to_contain_text("kept by the devices that have it: release 2")
    expect(page.get_by_role("link", name="Complete all")).to_have_count(0)
    follow(page, "Roll back all")
    approve(page, confirm=True)
    assert summaries(server, model) == ["stable 1, withdrawn 2", "stable 1, withdrawn 2 3", "stable 2"]


def test_rolling_the_stable_release_out_withdraws_the_candidate(visit, server, model):
    page = visit(f"models/{model}/changes/rollout")
    review(page, release="1", percent="100")
    approve(page, confirm=True)
    assert summaries(server, model) == ["stable 1, withdrawn 2"] * 2


@pytest.mark.parametrize("path", ["rollback?candidates=true&", "complete?", "deny?variant=small&chip=a&review=1&"])
def test_a_second_click_or_back_says_that_the_change_is_saved(visit, server, families, path):
    model = f"twice-{path[:4]}"
    server.ship(model, families[0])
    server.client.rollout(model, server.publish(model, families[1]), percent=10)
    page = visit(f"models/{model}/changes/{path}revision=2")
    form = page.locator("main form").evaluate("form => Object.fromEntries(new FormData(form))")
    first_click = page.request.post(page.url, form=form | {"reason": "test", "confirmed": "true"})
    assert "Done." in first_click.text()
    assert approve(page, confirm=path.startswith("rollback")) == 200
    expect(page.get_by_role("status")).to_contain_text("Done.")
    page.go_back()
    expect(page.get_by_role("status")).to_contain_text("You made this change")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert server.client.rollouts(model)[0].revision == 3


def test_only_the_guard_is_named_for_what_the_guard_reverted(visit, server, model):
    stop(server, model)
    server.client.rollback(model, tier="entry")
    page = visit(f"models/{model}")
    tier = page.get_by_role("region", name="Tier entry")
    expect(tier).to_contain_text("Rolled back after the guard found")
    expect(tier.locator("header .pill")).to_have_text("Stable")
    server.client.rollout(model, 2, tier="entry", percent=5, force=True)
    stop(server, model, withdraw=True)
    page.reload()
    expect(tier.locator("header .pill")).to_have_text("Reverted by the guard")


def test_a_change_that_may_do_harm_warns_and_needs_a_confirmation(visit, server, model):
    server.client.set_guard(model, False)
    crash_trials(server, model, 2, "entry")
    server.client.deny(model, "large", chip="a1")
    page = visit(f"models/{model}")
    for path, warning in [
        ("complete?tier=entry", "The guard calls release 2 worse in entry"),
        ("deny?variant=small&chip=a1&review=1", "New devices with chip a1 will get no model"),
        ("edit-tier?name=entry&min_ram_mb=3000&review=1", "New devices with 512 to 2048 MB of RAM will get no model"),
    ]:
        page.goto(f"models/{model}/changes/{path}")
        expect(page.get_by_role("main")).to_contain_text(warning)
        page.locator("main form").evaluate("form => form.noValidate = true")
        assert approve(page) == 400
    assert approve(page, confirm=True) == 200


def test_a_share_raised_since_the_page_loaded_is_not_lowered_unseen(visit, server, model, colleague):
    page = visit(f"models/{model}")
    colleague.raise_rollout(model, 50)
    follow(page, "Roll out a release")
    review(page, percent="20")
    expect(page.get_by_role("alert")).to_contain_text("By colleague at")
    expect(page.get_by_role("alert")).to_contain_text("candidate 2 at 50%")
    review(page)
    expect(page.get_by_role("main")).to_contain_text("lowers the share of release 2 in entry from 50% to 20%")
    approve(page)
    assert entry(server, model).percent == 20


def test_after_a_conflict_a_control_goes_on_with_its_reason(visit, server, model, colleague):
    page = visit(f"models/{model}")
    follow(page, "Complete in entry")
    colleague.raise_rollout(model, 50)
    assert approve(page, "Looks good") == 409
    follow(page, "Review it again")
    expect(page.get_by_label("Reason")).to_have_value("Looks good")
    approve(page)
    assert entry(server, model).stable == 2


def test_an_edit_that_met_a_conflict_keeps_the_other_persons_edit(visit, server, model, colleague):
    colleague.edit_tier(model, "entry", max_memory_mb=64)
    page = visit(f"models/{model}/rules")
    follow(page, "Edit entry")
    colleague.edit_tier(model, "entry", max_p95_ms=40)
    review(page, max_download_mb="5", max_memory_mb="")
    expect(page.get_by_role("alert")).to_contain_text("max_p95_ms 40")
    review(page)
    follow(page, "Back")
    review(page)
    approve(page)
    rule = entry(server, model).rule
    assert (rule.max_p95_ms, rule.max_download_mb, rule.max_memory_mb) == (40, 5, None)


def test_a_new_contract_starts_in_one_of_its_own_tiers(visit, server, model, tmp_path):
    tiers = (Tier("low", min_metric=0.9), Tier("high", min_ram_mb=4000, min_metric=0.9))
    contract = replace(CONTRACT, outcomes=())
    server.publish(model, make_family(tmp_path, 3, tiers=tiers, contract=contract), new_contract=True)
    page = visit(f"models/{model}")
    follow(page, "Roll out a release")
    review(page, release="3", tier="high", percent="5")
    approve(page)
    offers = [server.offer(model, phone(ram_mb=ram_mb), contract) for ram_mb in (2048, 4096)]
    assert [(each.tier, each.cohorts) for each in offers] == [("low", 0), ("high", 5000)]


def test_a_release_that_a_restore_lost_is_withdrawn_by_its_number(visit, server, model):
    page = visit(f"models/{model}")
    follow(page, "Withdraw a release")
    with skip_release_numbers(server, up_to=100):
        review(page, release="101")
        expect(page.get_by_role("alert")).to_contain_text("has no release 101")
        review(page, release="7")
        expect(page.get_by_role("main")).to_contain_text("which a restore skipped")
        approve(page, confirm=True)
    assert server.offer(model).withdrawn == (7,)


def test_after_a_restore_the_pages_say_so_and_rolling_out_warns_of_lost_withdrawals(visit, server, model):
    take_off_offer(server, model)
    page = visit()
    expect(page.get_by_role("main")).to_contain_text("Off offer since a restore")
    page.goto(f"models/{model}")
    expect(page.get_by_role("region", name="Tier entry")).to_contain_text("Release 1 off offer since a restore")
    follow(page, "Roll out a release")
    review(page, release="1", percent="100")
    expect(page.get_by_role("main")).to_contain_text("Devices will forget every withdrawal")
    approve(page, confirm=True)
    assert summaries(server, model) == ["stable 1"] * 2
    assert server.client.preview(model, RollOut(2, percent=10)).warnings == ()


def test_explain_says_what_it_assumed_and_what_the_device_falls_back_on(visit, server, model):
    for variant in ("small", "large"):
        server.client.deny(model, variant, os="android-13", release=2)
    page = visit(f"models/{model}/explain?os=13&ram_mb=3500")
    expect(page.get_by_role("heading", name="Release 2")).to_contain_text("so it gets small of release 1")
    expect(page.get_by_role("main")).to_contain_text("3500 MB of RAM counts as 4096 MB")
    server.client.withdraw(model, 1)
    page.goto(f"models/{model}/explain")
    expect(page.get_by_role("main")).to_contain_text("90% of such devices get nothing")
    expect(page.locator("select[name=runtime] option")).to_have_text(["All", *RUNTIMES])
    expect(page.locator("select[name=abi] option")).to_have_text(list(ABIS))


def test_rules_and_explain_show_every_column_on_a_narrow_screen(visit, server, model):
    server.client.deny(model, "small", chip="a-chip-with-a-very-long-name-of-40-signs", os="android-13")
    page = visit(f"models/{model}", viewport={"width": 360, "height": 700})
    for path in ("rules", "explain"):
        page.goto(f"models/{model}/{path}")
        edges = page.locator("td, td a").evaluate_all("all => all.map(each => each.getBoundingClientRect().right)")
        assert 0 < max(edges) <= 360
