"""Three gateways for 20 minutes, through hang-ups, replica deaths and Redis restarts.

python -m benchmarks.fleet.soak [--minutes 20] [--rate 20] [--seed 0]
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.commands.running import print_header, print_row
from tests.support.fleets import bearer, fleet, sharing
from tests.support.redis import RedisServer
from tests.support.replica import DONE, MockReplica, chat, token, usage_event

KNEE, MAX_CONCURRENT, REQUESTS_PER_MINUTE = 6, 3, 120
PRINCIPALS = f"""
[principals.free]
keys = ["free"]
[principals.metered]
keys = ["metered"]
tokens_per_day = 1e9
[principals.narrow]
keys = ["narrow"]
max_concurrent = {MAX_CONCURRENT}
max_queued = 12
[principals.rated]
keys = ["rated"]
requests_per_minute = {REQUESTS_PER_MINUTE}
class = "batch"
"""
GAUGES = "replica_in_flight", "replica_kv_forecast_tokens", "queue_depth", "queue_bytes"


class Soak:
    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.seen = {}  # How each request ended for its caller.
        self.faults = Counter()
        self.passed = Counter()
        self.sent_upstream = Counter()
        self.open = defaultdict(set)
        self.peaks = Counter()
        self.rated_debt, self.rated_at, self.rated_peak = 0.0, 0.0, 0.0
        self.samples = []

    async def answer(self, received):
        """Stand in for an engine, and check each limit where it counts."""
        request, body = received.request, received.json
        name, principal = body["messages"][0]["content"].split()
        self.sent_upstream[name] += 1
        limits = {request.host: KNEE}
        if principal == "narrow":
            limits[principal] = MAX_CONCURRENT
        if principal == "rated" and self.sent_upstream[name] == 1:
            refill = (time.monotonic() - self.rated_at) * REQUESTS_PER_MINUTE / 60
            self.rated_debt, self.rated_at = max(0, self.rated_debt - refill) + 1, time.monotonic()
            self.rated_peak = max(self.rated_peak, self.rated_debt)
        for counter, limit in limits.items():
            self.open[counter].add(name)
            # A closed connection and the request that takes its place may be read in either order.
            asyncio.get_running_loop().call_later(
                0.01, self.check, counter, limit, set(self.open[counter])
            )
        try:
            response = await received.stream()
            for _ in range(body["max_tokens"]):
                await asyncio.sleep(0.05)
                await response.write(token())
            await response.write(token("", "stop") + usage_event(7, body["max_tokens"]) + DONE)
            return response
        finally:
            for counter in limits:
                self.open[counter].discard(name)

    def check(self, counter, limit, then_open):
        together = len(then_open & self.open[counter])
        self.peaks[counter] = max(self.peaks[counter], together)
        if together > limit:
            self.passed[counter] += 1
            print(f"{time.strftime('%X')} {counter}: {together} of {limit}", flush=True)

    async def call(self, gateway, name):
        dice = self.dice
        principal = dice.choice(["free", "free", "metered", "narrow", "rated"])
        body = chat(f"{name} {principal}", stream=True, max_tokens=dice.randint(1, 16))
        patience_s = dice.uniform(0.02, 0.5) if dice.random() < 0.15 else 120
        headers = bearer(principal) | {"X-Request-Id": name}
        try:
            async with asyncio.timeout(patience_s):
                response = await gateway.ask(body, headers=headers)
        except TimeoutError:
            ending = "hung up" if patience_s < 1 else "never answered"
        except aiohttp.ClientPayloadError:
            ending = "broke off"
        except aiohttp.ClientError as error:
            ending = type(error).__name__
        else:
            if response.status != 200:
                ending = f"{response.status} {response.headers.get('x-kneegate-reason')}"
            elif b'"error"' in response.content_bytes:
                ending = "broke off"
            else:
                whole = (
                    response.content_bytes
                    == token() * body["max_tokens"] + token("", "stop") + DONE
                )
                ending = "completed" if whole else "garbled"
        self.seen[name] = ending

    async def traffic(self, gateways, rate_per_s, end):
        async with asyncio.TaskGroup() as calls:
            number = 0
            while time.monotonic() < end:
                await asyncio.sleep(self.dice.expovariate(rate_per_s))
                calls.create_task(self.call(self.dice.choice(gateways), f"r{number}"))
                number += 1

    async def trouble(self, server, replicas, principals, end):
        while time.monotonic() < end - 20:
            await asyncio.sleep(self.dice.uniform(3, 10))
            fault = self.dice.choice(["replica death", "Redis restart", "Redis freeze", "reload"])
            self.faults[fault] += 1
            print(time.strftime("%X"), fault, flush=True)
            pause = asyncio.sleep(self.dice.uniform(0, 8))
            if fault == "replica death":
                replica = self.dice.choice(replicas)
                await replica.die()
                await pause
                await replica.__aenter__()
            elif fault == "Redis restart":
                server.kill()
                await pause
                await asyncio.to_thread(server.start)
            elif fault == "Redis freeze":
                server.freeze()
                await pause
                server.thaw()
            else:
                principals.write_text(PRINCIPALS)
                await pause

    async def sample(self, gateways, replicas, end):
        while time.monotonic() < end:
            self.samples.append([footprint(gateway.process.pid) for gateway in gateways])
            for replica in replicas:
                replica.received.clear()
            await asyncio.sleep(2)

    async def judge(self, gateways, server):
        """Return rows of a check, what was found, and whether that is right."""
        logged = defaultdict(list)
        for gateway in gateways:
            for line in map(json.loads, gateway.stdout.read_text().splitlines()):
                logged[line.get("caller_id")].append(line.get("outcome"))
        unlike = [name for name, end in self.seen.items() if logged[name] not in _agreeing(end)]
        for name in unlike[:10]:
            print(name, self.seen[name], logged[name])
        endings = Counter(self.seen.values())
        gauges = [await each.metric(f"kneegate_{name}") for each in gateways for name in GAUGES]
        left = sum(b"=" in field for field in server.client.hkeys("kneegate:v1"))
        errors = [
            line
            for gateway in gateways
            for line in gateway.stderr.read_text().splitlines()
            if " ERROR " in line or "Traceback" in line
        ]
        print(*errors[:10], sep="\n")
        quarter = len(self.samples) // 4
        early, late = self.samples[quarter : 2 * quarter], self.samples[-quarter:]
        (early_mb, early_fds), (late_mb, late_fds) = (
            [max(each[part] for sample in span for each in sample) for part in (0, 1)]
            for span in (early, late)
        )
        # It is counted on arrival but seen here after its wait, so allow for 10 s of bunching.
        rated_most = REQUESTS_PER_MINUTE * (1 + 10 / 60)
        return [
            ("Faults", _listing(self.faults), True),
            ("Requests", _listing(endings), True),
            ("Without exactly one outcome that caller and log agree on", len(unlike), not unlike),
            (
                "Times a knee or a concurrency limit was passed",
                self.passed.total(),
                not self.passed,
            ),
            (
                f"Deepest use of a budget of {REQUESTS_PER_MINUTE} requests, at the replicas",
                f"{self.rated_peak:.0f}",
                self.rated_peak <= rated_most,
            ),
            (
                "Most memory of a gateway, second and last quarter",
                f"{early_mb:.1f} MB, {late_mb:.1f} MB",
                late_mb < early_mb + 5,
            ),
            (
                "Most open files of a gateway, second and last quarter",
                f"{early_fds}, {late_fds}",
                late_fds < 2 * early_fds,
            ),
            (
                "Gauges and Redis counters above zero",
                sum(map(bool, gauges)) + left,
                not any([*gauges, left]),
            ),
            ("Errors logged", len(errors), not errors),
        ]


def _agreeing(ending):
    if ending == "completed":
        return [["completed"]]
    if ending == "hung up":  # Before the gateway had read it, or as it was being answered.
        return [[], [None], ["cancelled"], ["completed"], ["refused"], ["failed"]]
    if ending in ("broke off", "502 replica_failed"):
        return [["failed"]]
    return [["refused"]] if ending[:3] in ("429", "503") else []


def _listing(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


def footprint(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    memory_mb = int(status.split("VmRSS:")[1].split()[0]) / 1000
    return memory_mb, len(list(Path(f"/proc/{pid}/fd").iterdir()))


async def soak(minutes, rate_per_s, seed):
    run = Soak(seed)
    async with AsyncExitStack() as stack:
        server = stack.enter_context(RedisServer())
        principals = Path(stack.enter_context(tempfile.TemporaryDirectory()), "principals.toml")
        principals.write_text(PRINCIPALS)
        replicas = [await stack.enter_async_context(MockReplica(run.answer)) for _ in range(2)]
        settings = {"knee": KNEE, "kv_tokens": 2000, "principals_file": principals}
        gateways = await stack.enter_async_context(
            fleet(*replicas, redis_url=server.url, **settings)
        )
        end = time.monotonic() + 60 * minutes
        await asyncio.gather(
            run.traffic(gateways, rate_per_s, end),
            run.trouble(server, replicas, principals, end),
            run.sample(gateways, replicas, end),
        )
        await sharing(gateways)
        await asyncio.sleep(2)
        rows = await run.judge(gateways, server)
    print_header("Check", "Found")
    for check, found, right in rows:
        print_row(check, found if right else f"{found} WRONG")
    return not all(right for *_, right in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=float, default=20, help="requests per second")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    raise SystemExit(uvloop.run(soak(arguments.minutes, arguments.rate, arguments.seed)))
