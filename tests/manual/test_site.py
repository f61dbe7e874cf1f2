"""The built manual, in a browser."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

pytestmark = pytest.mark.docs
FIRST = {
    "non-IID": "guides/non-iid",
    "cross-silo": "guides/deployment",
    "Byzantine": "guides/byzantine",
    "unlearning": "papers/fedfbd",
    "straggler": "guides/time",
    "personalisation": "guides/personalisation",
    "personalization": "guides/personalisation",
    "secure aggregation": "guides/privacy",
    "LoRA": "guides/pretrained",
}


@pytest.fixture
def site():
    handler = partial(SimpleHTTPRequestHandler, directory=Path(__file__).parents[2] / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_fields_words_find_their_pages_first_and_nothing_else_is_contacted(site):
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    found, requests = {}, []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page()
        page.on("request", lambda request: requests.append(request.url))
        for words in FIRST:
            page.goto(f"{site}index.html?q={words}")
            link = page.locator(".md-search-result__link").first.get_attribute("href")
            found[words] = link.removeprefix(site).partition(".html")[0]
    assert found == FIRST
    assert all(url.startswith((site, "data:")) for url in requests)
