"""The tutorial's commands in its order, on free ports and with a shorter, faster load."""

import os
import re
import signal
from contextlib import asynccontextmanager

from tests.ops.test_documented_commands import shell
from tests.support.docs import block

DOCUMENTED_URLS = ("http://127.0.0.1:8100", "http://127.0.0.1:8080")


async def test_each_step_does_what_the_tutorial_says(tmp_path):
    urls = {}

    def step(containing):
        script = block("tutorial.md", containing).replace("--duration 90s", "--duration 1s")
        for documented, real in urls.items():
            script = script.replace(documented, real)
        return script

    async def run(containing):
        process = await shell(step(containing), tmp_path)
        output = (await process.communicate())[0].decode()
        assert process.returncode == 0, output
        return output

    @asynccontextmanager
    async def serving(script, url, announcement):
        process = await shell(script, tmp_path, KNEEGATE_LISTEN="0", KNEEGATE_ADMIN_LISTEN="0")
        try:
            while not (found := re.search(announcement, line := await process.stdout.readline())):
                assert line
            urls[url] = found[1].decode()
            yield
        finally:
            os.killpg(process.pid, signal.SIGTERM)
            await process.communicate()

    replica, gateway = DOCUMENTED_URLS
    sim = step("kneegate sim").replace(":8100", ":0 --speed 100")
    async with serving(sim, replica, rb"REPLICAS=(\S+)"):
        await run("kneegate schedule")
        assert "on target" in await run("--out runs/direct")
        async with serving(step("kneegate check"), gateway, rb"Serving on (\S+),"):
            assert "x-kneegate-replica" in await run("completions -H 'Content-Type")
            await run("--out runs/gateway")
        assert "report.html" in await run("kneegate report")
        assert "Replicas needed" in await run("kneegate plan")

        (tmp_path / "principals.toml").write_text(step("[principals.alice]"))
        serve = f"export KNEEGATE_REPLICAS={urls[replica]}\n{step('--principals-file')}"
        async with serving(serve, gateway, rb"Serving on (\S+),"):
            statuses = [re.search(r"HTTP/1.1 (\d+)", await run("Bearer"))[1] for _ in range(3)]
        assert statuses == ["200", "200", "429"]
