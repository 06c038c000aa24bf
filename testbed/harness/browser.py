"""Opens local pages in headless Chromium, and records what they do besides drawing."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from playwright.sync_api import Browser, ConsoleMessage, Page, sync_playwright

from harness.components import MissingComponentError
from harness.waiting import PATIENCE


@contextmanager
def chromium() -> Iterator[Browser]:
    """The system's browser. Until the block ends, this thread cannot run an asyncio loop."""
    found = (shutil.which(name) for name in ("chromium", "google-chrome", "chromium-browser"))
    program = next(filter(None, found), None)
    if program is None:
        raise MissingComponentError("Chromium is not installed: run `apt-get install chromium`")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        try:
            yield browser
        finally:
            browser.close()


@dataclass
class Tab:
    page: Page
    # Exceptions and the console's complaints, which include what the page's policy blocked.
    errors: list[str] = field(default_factory=list)
    # Every address that it asked for, apart from its own.
    requests: list[str] = field(default_factory=list)

    def table(self, selector: str) -> list[dict[str, str]]:
        """The rows of the table in this element, by the titles of their columns."""
        read = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
        titles, *rows = self.page.locator(f"{selector} tr").evaluate_all(read)
        return [dict(zip(titles, row, strict=True)) for row in rows]


@contextmanager
def open_tab(
    browser: Browser, file: Path, width: int = 1280, scheme: Literal["light", "dark"] = "light"
) -> Iterator[Tab]:
    """The file, loaded with the network cut off."""
    address = file.resolve().as_uri()
    with browser.new_context(
        viewport={"width": width, "height": 900}, color_scheme=scheme, offline=True
    ) as context:
        context.set_default_timeout(1000 * PATIENCE)
        tab = Tab(context.new_page())

        def log(message: ConsoleMessage) -> None:
            if message.type in ("error", "warning"):
                tab.errors.append(message.text)

        tab.page.on("console", log)
        tab.page.on("pageerror", lambda error: tab.errors.append(error.stack or error.message))
        context.on("request", lambda request: tab.requests.append(request.url))
        tab.page.goto(address)
        tab.requests.remove(address)
        yield tab
