"""What kneegate is held against: a fixed cap and queue age, tuned on the very schedule."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from zlib import crc32

from gateway.loadtest.fronts import Front, Gateways, answer
from gateway.loadtest.player import Clock, Send
from gateway.loadtest.records import Outcome, Record
from gateway.loadtest.replay import replay
from gateway.loadtest.runs import Run
from gateway.loadtest.schedule import Request, schedule_hash
from gateway.simulator.driver import Driver
from gateway.simulator.profile import Profile
from policies.rules import Rules

_CAPS = (1, 2, 3, 4, 6, 8, 11, 15, 20, 26, 34, 46, 64, 128)
_AGES_S = (0.01, 0.1, 0.25, 0.5, 1.0, 1.5, 1.75, 30.0)
_TUNED = Path("runs/tuned-caps")  # The search is most of the benchmark's time.
_AFFINITY_TOKENS = 1024


def count_good(run: Run) -> int:
    return sum(record.is_good(run.targets) for record in run.records)


def least_connections(cap: int, age_s: float) -> Front:
    return Gateways(Rules(queue_max_age_s=age_s), knee=cap, plain_cap=True)


@dataclass(frozen=True)
class PrefixAffinity:
    """Hashes the prompt's first 1,024 tokens to a replica, each with its own cap and queue."""

    cap: int
    age_s: float

    def connect(self, replicas: Mapping[str, Driver]) -> Send:
        lanes = [(driver, asyncio.Semaphore(self.cap)) for driver in replicas.values()]

        async def send(request: Request, record: Record, clock: Clock) -> Outcome:
            key = tokens = 0
            for text, run_tokens in request.prompt_runs:
                if tokens < _AFFINITY_TOKENS:
                    key, tokens = crc32(text.encode(), key), tokens + run_tokens
            driver, slots = lanes[key % len(lanes)]
            try:
                await asyncio.wait_for(slots.acquire(), self.age_s)
            except TimeoutError:
                return Outcome.REJECTED
            try:
                return await answer(driver, request, record, clock)
            finally:
                slots.release()

        return send


@dataclass(frozen=True)
class Tuned:
    cap: int
    age_s: float
    run: Run


def tune(
    requests: Sequence[Request],
    profiles: Sequence[Profile],
    front: Callable[[int, float], Front] = least_connections,
) -> Tuned:
    """Return the cap and age with the most good requests, and their run."""
    key = f"{front.__name__} {crc32(repr(profiles).encode())} {schedule_hash(requests)}"
    kept = _TUNED / key
    if not kept.exists():
        best = _search(lambda *setting: replay(requests, profiles, front(*setting)))
        _TUNED.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(best))
    cap, age_s = json.loads(kept.read_text())
    return Tuned(cap, age_s, replay(requests, profiles, front(cap, age_s)))


def _search(play: Callable[[int, float], Run]) -> tuple[int, float]:
    """Try caps far apart, then every age and every cap within two of the best, until it stays."""
    good = cache(lambda setting: count_good(play(*setting)))
    best, last = max(((cap, 0.5) for cap in _CAPS), key=good), None
    while best != last:
        caps = range(max(1, best[0] - 2), best[0] + 3)
        best, last = max([best, *product(caps, _AGES_S)], key=good), best
    return best
