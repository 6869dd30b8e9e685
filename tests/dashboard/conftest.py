import re
from collections import defaultdict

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


@pytest.fixture(scope="module")
def idle_pages(browser):
    """By their settings. A new browser profile starts a process, which costs more than most tests do."""
    return defaultdict(list)


@pytest.fixture
def visit(browser, idle_pages, server):
    """Opens a path with a login of its own. The test fails if a page breaks its policy or asks another origin."""
    used, faults = [], []

    def visit(path="", token=server.token, url=server.url, **options):
        idle = idle_pages[repr((url, options))]
        page = idle.pop() if idle else browser.new_page(base_url=f"{url}/dashboard/", **options)
        listeners = {
            "console": lambda said: "Content Security Policy" in said.text and faults.append(said.text),
            "request": lambda sent: sent.url.startswith(f"{url}/") or faults.append(sent.url),
            "response": lambda got: got.status >= 500 and faults.append(f"{got.status} from {got.url}"),
        }
        for event, listener in listeners.items():
            page.on(event, listener)
        used.append((page, listeners, idle))
        if token:
            form_token = re.search('name="csrf_token" value="(.*?)"', page.request.get("login").text())[1]
            assert (
                page.request.post("login", form={"token": token, "csrf_token": form_token}, max_redirects=0).status
                == 303
            )
        page.goto(path or "./")
        return page

    visit.faults = faults
    yield visit
    for page, listeners, idle in used:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
        page.context.clear_cookies()
        idle.append(page)
    assert faults == []
