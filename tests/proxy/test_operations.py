import asyncio
import json
import signal

import aiohttp
import pytest

from tests.support.gateways import gateway_in_loop, gateway_process, until
from tests.support.replica import DONE, MockReplica, chat

PRINCIPALS = '[principals.search]\nkeys = ["sk-good-secret"]\n'


async def test_sigterm_fails_readiness_and_finishes_streams_and_waiters():
    async with MockReplica() as replica, gateway_process(replica, knee=1) as gateway:
        replica.go.clear()
        calls = [asyncio.create_task(gateway.ask(chat(stream=True))) for _ in range(3)]
        await until(lambda: _waits(gateway, 2))
        gateway.process.terminate()
        await until(lambda: _is_unready(gateway))
        late = await gateway.ask(chat())
        assert (late.status, late.headers["x-kneegate-reason"]) == (503, "draining")
        assert late.headers["connection"] == "close"
        replica.go.set()
        assert all(each.content_bytes.endswith(DONE) for each in await asyncio.gather(*calls))
        assert await gateway.process.wait() == 0
        assert len(gateway.stdout.read_text().splitlines()) == 4
        assert "Traceback" not in gateway.stderr.read_text()


@pytest.mark.parametrize("way", ["grace period ends", "second signal"])
async def test_what_outlasts_the_drain_ends_in_an_error(way):
    grace = "100ms" if way == "grace period ends" else "1h"
    async with (
        MockReplica() as replica,
        gateway_process(replica, knee=1, drain_timeout=grace) as gateway,
    ):
        replica.go.clear()
        stream = await gateway.post(chat(stream=True))
        await stream.content.readuntil(b"\n\n")
        waiter = asyncio.create_task(gateway.ask(chat()))
        await until(lambda: _waits(gateway, 1))
        gateway.process.terminate()
        if way == "second signal":
            await until(lambda: _is_unready(gateway))
            gateway.process.send_signal(signal.SIGINT)
        with pytest.raises(aiohttp.ClientPayloadError):
            await stream.read()
        assert (await waiter).status == 503
        assert await gateway.process.wait() == 0
        assert len(replica.received) == 1
        assert "Traceback" not in gateway.stderr.read_text()


async def test_requests_are_served_while_readiness_already_fails():
    async with MockReplica() as replica, gateway_in_loop(replica, drain_delay="1h") as gateway:
        draining = asyncio.create_task(gateway.parts.drain())
        await until(lambda: _is_unready(gateway))
        assert (await gateway.ask(chat())).status == 200
        draining.cancel()


async def test_each_request_logs_one_line_without_keys_or_prompts(tmp_path):
    (tmp_path / "principals.toml").write_text(PRINCIPALS)
    settings = {"principals_file": tmp_path / "principals.toml", "log_level": "debug"}
    async with (
        MockReplica() as replica,
        gateway_process(replica, upstream_api_key="upstream-secret", **settings) as gateway,
    ):
        headers = {"authorization": "Bearer sk-good-secret", "x-request-id": 'a"b'}
        good = await gateway.ask(chat("prompt-secret", stream=True), headers=headers)
        bad = await gateway.ask(chat(), headers={"authorization": "Bearer sk-bad-secret"})
        reader, writer = await asyncio.open_connection(*gateway.url[7:].split(":"))
        writer.write(b"POST / HTTP/1.1\r\nAuthorization : Bearer sk-garbled-secret\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()
        async with gateway.session.get(gateway.admin_url + "/metrics") as response:
            metrics = await response.text()
        gateway.process.terminate()
        await gateway.process.wait()
        output = gateway.stdout.read_text()
        assert "secret" not in output + gateway.stderr.read_text() + metrics
    assert bad.status == 401 and b"secret" not in bad.content_bytes
    first, second = map(json.loads, output.splitlines())
    expected = {
        "id": good.headers["x-request-id"],
        "caller_id": 'a"b',
        "principal": "search",
        "replica": replica.name,
        "status": 200,
        "outcome": "completed",
        "prompt_tokens": 7,
        "output_tokens": 3,
    }
    assert expected.items() <= first.items()
    assert (second["status"], second["reason"]) == (401, "unknown_key")


async def _is_unready(gateway):
    return not await gateway.is_ready()


async def _waits(gateway, count):
    return await gateway.metric("kneegate_queue_depth") == count
