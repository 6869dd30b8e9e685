"""Logging in, roles, the forms' tokens and the headers."""

import pytest
import urllib3
from playwright.sync_api import expect

from tests.families import make_family
from tests.servers import serving


@pytest.fixture(scope="module")
def model(server, tmp_path_factory):
    server.ship("gate", make_family(tmp_path_factory.mktemp("gate")))
    return "gate"


def form_token(page):
    return page.locator("[name=csrf_token]").first.input_value()


def test_a_link_leads_through_the_login_to_its_page(visit, server, model):
    page = visit(f"audit?model={model}&actor=admin", token=None)
    page.get_by_label("Token").fill(server.token)
    page.get_by_role("button", name="Log in").click()
    expect(page.get_by_role("button", name="Log out")).to_be_visible()
    assert page.url == f"{server.url}/dashboard/audit?model={model}&actor=admin"


def test_a_wrong_token_is_refused_and_a_pasted_one_may_have_spaces(visit, server):
    page = visit(f"{server.url}/", token=None)
    for wrong in ("shrinkship_wrong", "é é"):
        page.get_by_label("Token").fill(wrong)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("The token is")
        assert wrong not in page.content()
    page.get_by_label("Token").fill(f" {server.token} ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("Models")


def test_the_login_leads_to_no_other_site(visit, server):
    page = visit()
    for target in ("//elsewhere.invalid", "https://elsewhere.invalid/dashboard/", "/\\a.invalid", "/dashboard/..//a"):
        answer = page.request.get("login", params={"next": target}, max_redirects=0)
        assert answer.headers["location"] == "/dashboard/"


def test_the_cookie_is_hidden_from_scripts_and_secure_behind_tls(visit, server):
    [cookie] = visit().context.cookies()
    assert [cookie[name] for name in ("httpOnly", "sameSite", "path", "secure")] == [True, "Lax", "/dashboard", False]
    proxied = urllib3.request("GET", f"{server.url}/dashboard/login", headers={"X-Forwarded-Proto": "https"})
    assert "; Secure" in proxied.headers["Set-Cookie"]


def test_logging_out_ends_the_login_even_for_a_copy_of_the_cookie(visit):
    page = visit()
    cookies = page.context.cookies()
    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    page.context.add_cookies(cookies)
    page.goto("audit")
    expect(page.get_by_label("Token")).to_be_visible()


def test_revoking_a_token_ends_its_logins(visit, server):
    page = visit(token=server.client.create_token("leaver", "operator"))
    server.client.revoke_token("leaver")
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_form_without_this_browsers_token_changes_nothing(visit, server, model):
    page, other = visit(), visit()
    path, form = f"models/{model}/changes/set-guard?on=false", {"revision": "1", "reason": "test"}
    for extra in ({}, {"csrf_token": "made-up"}, {"csrf_token": form_token(other)}):
        assert page.request.post(path, form=form | extra).status == 400
        assert page.request.post("logout", form=form | extra).status == 400
    assert visit(token=None).request.post("login", form={"token": server.token}).status == 400
    assert server.client.rollouts(model)[0].revision == 1
    assert page.request.post(path, form=form | {"csrf_token": form_token(page)}).ok
    assert server.client.rollouts(model)[0].revision == 2


@pytest.mark.parametrize("role", ["analyst", "publisher"])
def test_only_operators_see_controls_and_may_post(visit, server, model, role):
    page = visit(token=server.client.create_token(f"an-{role}", role))
    for path in ("", "/rules", "/releases/1"):
        assert page.goto(f"models/{model}{path}").ok
        expect(page.locator("a[href*='/changes/']")).to_have_count(0)
    before = server.client.rollouts(model)
    form = {"csrf_token": form_token(page), "revision": before[0].revision, "reason": "test", "confirmed": "true"}
    answer = page.request.post(f"models/{model}/changes/withdraw?release=1", form=form)
    assert (answer.status, "needs the role operator" in answer.text()) == (403, True)
    assert server.client.rollouts(model) == before


def test_exports_need_a_login_and_the_cookie_opens_no_api(visit, server, model):
    assert visit(token=None).request.get(f"models/{model}/latency.csv", max_redirects=0).status == 303
    [cookie] = visit().context.cookies()
    headers = {"Cookie": f"{cookie['name']}={cookie['value']}"}
    assert urllib3.request("GET", f"{server.url}/v1/admin/me", headers=headers).status == 401
    offer = urllib3.request("GET", server.offer_url(model), headers=headers)
    assert "Set-Cookie" not in offer.headers
    assert "Cookie" not in offer.headers.get("Vary", "")


def test_the_policy_stops_a_script_that_got_into_a_page(visit):
    page = visit()
    with page.expect_console_message():
        page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert page.evaluate("window.ran") is None
    assert visit.faults
    visit.faults.clear()


def test_bad_addresses_and_oversized_forms_get_a_page_that_names_the_cause(visit, model):
    page = visit()
    for path, status, cause in [
        ("nowhere", 404, "no such page"),
        ("models/missing", 404, "no model 'missing'"),
        (f"models/{model}/releases/9", 404, "no release 9"),
        (f"models/{model}/releases/{10**30}", 400, "is not valid"),
        (f"models/{model}/latency?since=soon", 400, "since"),
        (f"models/{model}/latency?since=2026-02-01&until=2026-01-01", 400, "is after"),
        (f"models/{model}/secrets.csv", 404, "no such view"),
        (f"models/{model}/changes/explode", 404, "no such control"),
        (f"models/{model}/changes/pause?teir=entry", 400, "teir"),
        (f"models/{model}/explain?speed=99", 400, "speed"),
        ("audit?actor=%00", 400, "actor"),
    ]:
        answer = page.goto(path)
        assert (answer.status, answer.headers["cache-control"]) == (status, "no-store"), path
        expect(page.get_by_role("alert")).to_contain_text(cause)
    assert page.request.post("logout", form={"csrf_token": form_token(page), "more": "x" * 70_000}).status == 413


def test_a_new_server_says_what_to_do_next(visit, tmp_path):
    with serving(tmp_path) as new:
        page = visit(token=new.token, url=new.url)
        expect(page.get_by_role("main")).to_contain_text("shrinkship demo")
        new.publish("first", make_family(tmp_path / "family"))
        for path in ("", "/rules", "/explain", "/latency", "/fleet", "/compare"):
            page.goto(f"models/first{path}")
            expect(page.locator(".empty").get_by_role("link", name="Roll out a release")).to_be_visible()


def test_a_refused_form_keeps_what_was_typed_and_says_what_the_field_takes(visit, model):
    page = visit(f"models/{model}/explain")
    page.get_by_label("Chip").fill("sm8550")
    page.get_by_label("Speed class").fill("99")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("speed takes a whole number from 0 up to 31")
    expect(page.get_by_label("Chip")).to_have_value("sm8550")
    expect(page.locator("[aria-invalid]")).to_have_value("99")
    for path, label, typed in [
        (f"models/{model}/explain?os=34", "OS", "34"),
        ("audit?actor=night+shift", "Actor", "night shift"),
        (f"models/{model}/changes/rollout?release=1&percent=101&review=1", "Share", "101"),
    ]:
        assert page.goto(path).status == 400
        expect(page.get_by_label(label)).to_have_value(typed)
        expect(page.get_by_role("alert")).not_to_contain_text("Expected")


def test_spaces_around_a_value_and_fields_that_a_link_picked_up_do_no_harm(visit, model):
    page = visit("audit?actor=admin+")
    expect(page.locator(".log li").first).to_contain_text("admin")
    pages = ["", "/rules", "/explain", "/releases", "/releases/1", "/latency", "/fleet", "/compare", "/latency.csv"]
    for path in ["./", "audit", *(f"models/{model}{each}" for each in [*pages, "/changes/rollback"])]:
        assert page.request.get(f"{path}?utm_source=chat&fbclid=1").status == 200, path


def test_a_login_that_ends_during_a_rollback_says_so_and_leads_back_to_it(visit, server, model):
    page, before = visit(f"models/{model}/changes/rollback?release=1"), server.client.rollouts(model)
    page.get_by_label("I confirm").check()
    page.get_by_label("Reason").fill("Wrong & slow")
    page.request.post("logout", form={"csrf_token": form_token(page)})
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("nothing was changed")
    page.get_by_label("Token").fill(server.token)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Reason")).to_have_value("Wrong & slow")
    expect(page.get_by_role("status")).to_contain_text("nothing was changed")
    assert server.client.rollouts(model) == before


def test_a_download_after_a_logout_saves_nothing(visit, server, model):
    page = visit(f"models/{model}/latency?days=7")
    page.context.clear_cookies()
    link = f"<a href='/dashboard/models/{model}/latency.csv'>CSV</a>"
    page.get_by_role("main").evaluate(
        "(main, html) => main.innerHTML = html", link.replace(">", " download>", 1) + link
    )
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").first.click()
    assert download.value.failure()
    page.get_by_role("link", name="CSV").last.click()
    expect(page.get_by_role("status")).to_contain_text("nothing was downloaded")
    page.get_by_label("Token").fill(server.token)
    page.keyboard.press("Enter")
    expect(page).to_have_url(f"{server.url}/dashboard/models/{model}/latency?days=7")
