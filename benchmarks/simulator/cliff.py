"""serQ's synthetic cliff: conversations that grow until the cache no longer holds them."""

import asyncio
import math
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from statistics import fmean

from benchmarks.simulator.table import Row
from gateway import virtual_time
from gateway.loadtest.workloads import poisson
from gateway.simulator.driver import Driver
from gateway.simulator.engine import Stats
from gateway.simulator.job import Job
from gateway.simulator.profile import PROFILES

DURATION_S = 20_000
# Sessions a second and blocks, then token hits, mean first-token time and utilisation.
PUBLISHED = {
    (1.5, 4_000): (0.442, 0.131, 0.598),
    (1.7, 4_000): (0.326, 0.263, 0.726),
    (1.8, 4_000): (0.249, 0.513, 0.803),
    (1.9, 4_000): (0.150, 1.532, 0.895),
    (2.0, 4_000): (0.032, 25.124, 1.000),
    (2.0, 40_000): (0.832, 0.020, 0.470),
    (3.0, 40_000): (0.832, 0.023, 0.634),
}


@dataclass(frozen=True, slots=True)
class Result:
    ttft_s: float
    utilisation: float
    stats: Stats


class Sessions:
    """Conversations that start at random, and after each turn go on with probability 0.8."""

    def __init__(self, rate: float, blocks: int, duration_s: float, seed: int = 1) -> None:
        self._profile = replace(PROFILES["synthetic-cliff"], pool_tokens=blocks * 16)
        self._random = Random(seed)
        self._duration_s = duration_s
        self._starts_s = poisson(rate, duration_s, seed)
        self._ttfts_s: list[float] = []

    def run(self) -> Result:
        return virtual_time.run(self._play())

    async def _play(self) -> Result:
        self._loop, self._driver = asyncio.get_running_loop(), Driver(self._profile)
        for session, start_s in enumerate(self._starts_s):
            self._loop.call_at(start_s, self._send, session, self._random.randint(1001, 3000))
        await asyncio.sleep(self._duration_s)
        stats = self._driver.stats()
        return Result(fmean(self._ttfts_s), stats.busy_s / self._duration_s, stats)

    def _send(self, session: int, prompt_tokens: int) -> None:
        output_tokens = int(self._random.expovariate(1 / 200)) + 1
        job = Job(prompt_tokens, output_tokens, prefix=[(session, prompt_tokens + output_tokens)])
        job.on_finish = partial(self._answered, job, session)
        self._driver.submit(job)

    def _answered(self, job: Job, session: int) -> None:
        if job.queued_at > self._duration_s / 10:
            self._ttfts_s.append(job.time_of(1) - job.queued_at)
        prompt_tokens = job.known_tokens + math.ceil(self._random.expovariate(1 / 500))
        if self._random.random() < 0.8 and prompt_tokens < self._profile.longest_tokens:
            think_s = self._random.expovariate(1 / 3)
            self._loop.call_later(think_s, self._send, session, prompt_tokens)
        else:
            self._driver.engine.batch.pool.forget(job.path)


def loads() -> list[Row]:
    times, shares = [], []
    for (rate, blocks), (token_hits, ttft_s, utilisation) in PUBLISHED.items():
        result = Sessions(rate, blocks, DURATION_S).run()
        name, tight = f"{rate}/s, {blocks:,} blocks", 0.05 if blocks > 4_000 else None
        hits = result.stats.prefix_hits / result.stats.prefix_queries
        times.append(Row(f"{name}: mean first token, s", ttft_s, result.ttft_s, tight))
        shares.append(Row(f"{name}: utilisation", utilisation, result.utilisation, 0.05))
        shares.append(Row(f"{name}: token hits", token_hits, hits, tight))
    return times + shares
