"""Headless Chromium that talks to nothing but the page under test."""

from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

from tests.support.programs import program

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@asynccontextmanager
async def browser_page(**options):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"), args=_QUIET)
        try:
            yield await browser.new_page(**options)
        finally:
            await browser.close()
