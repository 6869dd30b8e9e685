import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.chromium import FLAGS, find_chromium
from tests.servers import serving

expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(scope="module")  # Playwright holds the thread's event loop for as long as it runs
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(playwright), args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser, server):
    """Opens a path in a new browser profile. The test fails if a page breaks its policy or asks another origin."""
    contexts, faults = [], []

    def visit(path="", token=server.token, url=server.url, **options):
        contexts.append(browser.new_context(base_url=f"{url}/dashboard/", **options))
        page = contexts[-1].new_page()
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(f"{url}/") or faults.append(sent.url))
        page.on("response", lambda got: got.status >= 500 and faults.append(f"{got.status} from {got.url}"))
        page.goto(path or "./")
        if token:
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Log in").click()
            expect(page.get_by_role("button", name="Log out")).to_be_visible()
        return page

    visit.faults = faults
    yield visit
    for context in contexts:
        context.close()
    assert faults == []
