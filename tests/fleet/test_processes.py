"""Gateway processes on a real Redis, judged by what callers and the replica see."""

import asyncio
import signal
import time
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

import pytest

from tests.support.fleets import bearer, fleet, sharing
from tests.support.gateways import gateway_process, until
from tests.support.redis import RedisServer
from tests.support.replica import DONE, MockReplica, chat, token

KNEE = 3
LEASE_TTL_S = 2


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


async def brief_stream(received):
    response = await received.stream()
    for _ in range(4):
        await response.write(token())
        await asyncio.sleep(0.01)
    await response.write(token("", "stop") + DONE)
    return response


@asynccontextmanager
async def streaming_load(gateways, users_each=2):
    """Yield the answers by gateway so far. Every one must be whole. The list may be changed."""
    answered, stopping = Counter(), asyncio.Event()

    async def user(place):
        while not stopping.is_set():
            gateway = gateways[place]
            response = await gateway.ask(chat(stream=True))
            assert response.status == 200, response.content_bytes
            assert response.content_bytes.endswith(DONE)
            answered[gateway] += 1

    async with asyncio.TaskGroup() as users:
        for number in range(users_each * len(gateways)):
            users.create_task(user(number % len(gateways)))
        yield answered
        stopping.set()


async def each_serves_more(gateways, answered):
    before = answered.copy()
    await until(lambda: all(answered[each] >= before[each] + 3 for each in gateways))


async def all_degrade(gateways):
    for gateway in gateways:
        await until(lambda gateway=gateway: gateway.metric("kneegate_redis_degraded"))


async def one_gateway_can_fill_the_knee(gateway, replica):
    together = asyncio.Barrier(KNEE)

    async def answer(received):
        await together.wait()
        return await brief_stream(received)

    replica.answer = answer
    answers = await asyncio.gather(*(gateway.ask(chat(stream=True)) for _ in range(KNEE)))
    assert {each.status for each in answers} == {200}


async def test_three_gateways_are_one_until_one_is_killed(server, tmp_path):
    principals = tmp_path / "principals.toml"
    principals.write_text(
        '[principals.free]\nkeys = ["free"]\n'
        '[principals.ten]\nkeys = ["ten"]\nrequests_per_minute = 10\n'
    )
    settings = {"knee": KNEE, "lease_ttl": LEASE_TTL_S, "principals_file": principals}
    async with MockReplica() as replica, fleet(replica, redis_url=server.url, **settings) as three:

        def ask(number, key="free", gateway=None):
            asking = (gateway or three[number % 3]).ask(chat(f"{number}"), headers=bearer(key))
            return asyncio.create_task(asking)

        statuses = [
            each.status for each in await asyncio.gather(*(ask(n, "ten") for n in range(40)))
        ]
        assert Counter(statuses) == {200: 10, 429: 30}

        # Most go to one gateway, so that taking turns by gateway would be far out of order.
        replica.received.clear()
        replica.go.clear()
        calls = []

        async def all_arrived():
            depths = [await each.metric("kneegate_queue_depth") for each in three]
            return replica.open + sum(depths) == len(calls)

        for number in range(24):
            calls.append(ask(number, gateway=three[0] if number < 12 else None))
            await asyncio.gather(asyncio.sleep(0.02), until(all_arrived))
        assert replica.open == KNEE
        replica.go.set()
        assert {each.status for each in await asyncio.gather(*calls)} == {200}
        order = [int(each.json["messages"][0]["content"]) for each in replica.received]
        assert max(abs(place - number) for place, number in enumerate(order)) <= 4, order

        replica.go.clear()
        doomed = [ask(0) for _ in range(KNEE)]
        await until(lambda: replica.open == KNEE)
        doomed.append(ask(0))  # It dies with the head of the queue too.
        await until(lambda: three[0].metric("kneegate_queue_depth"))
        three[0].process.kill()
        killed_at = time.monotonic()
        await asyncio.gather(*doomed, return_exceptions=True)
        await until(lambda: replica.open == 0)
        calls = [ask(1), ask(2), ask(1)]
        await until(lambda: replica.open == KNEE)
        assert time.monotonic() - killed_at < LEASE_TTL_S + 1
        replica.go.set()
        await asyncio.gather(*calls)
        assert replica.peak == KNEE
        assert all(server.client.ttl(key) > 0 for key in server.client.scan_iter())


async def test_callers_notice_neither_a_frozen_redis_nor_a_killed_one(server):
    settings = {"knee": KNEE, "lease_ttl": LEASE_TTL_S, "redis_url": server.url}
    async with MockReplica(brief_stream) as replica, fleet(replica, **settings) as three:
        async with streaming_load(three) as answered:
            await each_serves_more(three, answered)
            server.client.script_flush()
            for fail, mend in (server.freeze, server.thaw), (server.kill, server.start):
                await each_serves_more(three, answered)
                fail()
                await all_degrade(three)
                await each_serves_more(three, answered)
                mend()
                await sharing(three)
            await each_serves_more(three, answered)
        await one_gateway_can_fill_the_knee(three[0], replica)
        assert replica.peak == KNEE
        for gateway in three:
            assert gateway.stderr.read_text().count("out of reach") == 2


async def test_callers_do_not_notice_a_failover_by_sentinel():
    with ExitStack() as servers:
        password = "requirepass s3cret", "masterauth s3cret", "repl-diskless-sync-delay 0"
        primary = servers.enter_context(RedisServer(*password))
        standby = servers.enter_context(
            RedisServer(*password, f"replicaof 127.0.0.1 {primary.port}")
        )
        standby.client.connection_pool.connection_kwargs["password"] = "s3cret"
        await until(lambda: standby.client.info()["master_link_status"] == "up")
        sentinel = servers.enter_context(
            RedisServer(
                f"sentinel monitor main 127.0.0.1 {primary.port} 1",
                "sentinel auth-pass main s3cret",
                "sentinel down-after-milliseconds main 1000",
                sentinel=True,
            )
        )
        url = f"redis+sentinel://:s3cret@127.0.0.1:{sentinel.port}/main"
        settings = {"knee": KNEE, "lease_ttl": LEASE_TTL_S, "log_level": "debug"}
        async with (
            MockReplica(brief_stream) as replica,
            fleet(replica, redis_url=url, **settings) as three,
        ):
            async with streaming_load(three) as answered:
                await each_serves_more(three, answered)
                primary.kill()
                await all_degrade(three)
                await sharing(three)
                await each_serves_more(three, answered)
            await one_gateway_can_fill_the_knee(three[0], replica)
            assert replica.peak == KNEE
            assert standby.client.info()["role"] == "master"
            assert not any("s3cret" in gateway.stderr.read_text() for gateway in three)


async def test_a_rolling_restart_cuts_no_stream_and_passes_no_limit(server):
    settings = {"knee": KNEE, "redis_url": server.url, "drain_delay": 0.1}
    async with (
        MockReplica(brief_stream) as replica,
        fleet(replica, **settings) as three,
        AsyncExitStack() as successors,
        streaming_load(three) as answered,
    ):
        for place, old in enumerate(list(three)):
            new = await successors.enter_async_context(gateway_process(replica, **settings))
            await each_serves_more(three, answered)
            old.process.send_signal(signal.SIGTERM)
            three[place] = new  # As a load balancer would, once it is not ready.
            assert await old.process.wait() == 0
        await sharing(three)
        await each_serves_more(three, answered)
    assert replica.peak == KNEE
