import shutil

import pytest
from support import require_programs
from support.fixtures import server, turn_gate  # noqa: F401


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    require_programs("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, server):  # noqa: F811
    """An authenticated page. Teardown fails on script errors, CSP violations and cross-origin requests."""
    errors = []

    def record_console_error(message):
        if message.type == "error" and "Failed to load" not in message.text:
            errors.append(message)

    def record_cross_origin_request(request):
        if not request.url.startswith(server.url + "/"):
            errors.append(request)

    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", record_console_error)
        page.on("request", record_cross_origin_request)
        page.goto(server.link)
        page.locator(".welcome").wait_for()
        yield page
    assert not errors
