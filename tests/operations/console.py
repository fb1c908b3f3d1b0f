"""A browser tab on the console, and the fixtures that its tests share."""

import contextlib
import shlex
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from harness import cli
from harness.replica import HTTP, Replica
from harness.tables import fresh
from testbed import browser


class Tab(browser.Tab):
    """A browser tab on one server's console."""

    def go(self, view: str, name: str = "", query: str = "") -> "Tab":
        """Loads the page anew, as a link from elsewhere does."""
        self.page.goto("about:blank")
        self.page.goto(f"{self.origin}/console/#/{view}/{quote(name, safe='')}?{query}")
        expect(self.main).to_have_attribute("aria-busy", "false")
        return self

    def sign_in(self, secret: str) -> None:
        self.page.get_by_label("Token").fill(secret)
        self.page.keyboard.press("Enter")

    def commands(self) -> list[str]:
        """Those that the page tells an operator to type."""
        return self.page.get_by_role("list", name="What to do").locator("code").all_text_contents()

    def type_in(self, server: Replica, words: str, **env: str) -> str:
        """Runs the one command that has `words`, split as a shell would. Returns its output."""
        expect(self.page.get_by_role("list", name="What to do").get_by_text(words)).to_have_count(1)
        (command,) = [command for command in self.commands() if words in command]
        program, *args = shlex.split(command)
        assert program == "lakerun"
        return cli(*args, cwd=server.root, env={"LAKERUN_SERVER": server.url, **env}).stdout

    def needs(self, *titles: str) -> None:
        """Waits until these are the page's problems."""
        expect(self.main.get_by_role("article").get_by_role("heading")).to_have_text(list(titles))


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with browser.chromium(tmp_path_factory.mktemp("chromium")) as running:
        yield running


@pytest.fixture
def visit(chromium):
    """Opens tabs that share nothing. A fault in any of them fails the test."""
    tabs = []
    with contextlib.ExitStack() as contexts:

        def open_tab(origin: str, **options) -> Tab:
            tabs.append(Tab(contexts.enter_context(chromium.new_context(**options)).new_page(), origin))
            return tabs[-1]

        yield open_tab
    assert [fault for tab in tabs for fault in tab.faults] == []


@pytest.fixture(scope="module")
def shared(serve_for_module):
    return serve_for_module(HTTP)


@pytest.fixture
def client(shared):
    return shared.client


@pytest.fixture
def tab(visit, shared):
    return visit(shared.http_url)


@pytest.fixture
def own(serve, tmp_path):
    """Starts a server whose warehouse is empty."""
    return lambda settings=None: serve(HTTP | {"warehouse": tmp_path / fresh()} | (settings or {}))


def short(*run_ids: str) -> list[str]:
    return [run_id[-8:] for run_id in run_ids]
