import asyncio
from dataclasses import replace

from playwright.async_api import expect

from policies.principal import Principal
from tests.support.admin import L4, admin_bench
from tests.support.browser import browser_page

MARKUP = "<img src=x onerror=alert(1)>"


async def test_the_page_follows_the_gateway_and_shows_names_as_text():
    expect.set_options(timeout=30_000)
    async with browser_page() as page:
        errors, fetched = [], set()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: fetched.add(request.url))
        finding = page.locator("#finding")

        async with admin_bench(profile=replace(L4, model=MARKUP), knee=1) as bench:
            url = bench.admin.endpoint.url
            await page.goto(url)
            await expect(finding).to_contain_text("Nothing limits the fleet")

            running = await bench.admit(Principal(MARKUP))
            waiting = asyncio.create_task(bench.admit(Principal("search")))
            await expect(finding).to_contain_text("at their knee: add a replica")
            await expect(page.locator("#replicas")).to_contain_text("1 · knee 1")
            await expect(page.locator("#replicas")).to_contain_text("· pool 24,")
            await expect(page.locator("#queues")).to_contain_text(f"{MARKUP}1 of 1,000")
            await expect(page.locator("#principals")).to_contain_text(MARKUP)
            assert await page.locator("img").count() == 0
            text = await page.inner_text("body")
            assert not any(word in text for word in ("NaN", "undefined", "null"))
            assert not errors and all(each.startswith(url) for each in fetched)

            await page.set_viewport_size({"width": 375, "height": 700})
            assert await page.evaluate("document.documentElement.scrollWidth") <= 375
            bench.finish(running)
            await waiting

        await expect(finding).to_contain_text("The gateway does not answer")
