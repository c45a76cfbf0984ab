"""Admission by expected harm, told the true step costs and the lengths of all the answers.

It is a reference and no rival: it shows what the idea is worth when nothing has to be learned.
A prompt's harm is the number of running streams that reading it is expected to make miss. A
request goes where that is least: at once if it is negligible, else at its last moment if it is
less than the request's own gain. Under overload the gain shrinks with the request's cost, and a
lottery keeps a floor for the dear ones. It knows no prefixes, principals or classes.
"""

import asyncio
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean

from gateway.loadtest.player import Clock, Send
from gateway.loadtest.records import Outcome, Record, Targets
from gateway.loadtest.schedule import Request
from gateway.loadtest.scoreboard.fluid import Work, prefill_s
from gateway.loadtest.virtual.simulated_answer import SimulatedAnswer
from gateway.simulator.driver import Driver
from gateway.simulator.job import Job

_FREE_HARM = 0.03
_LATE_HARM = 0.15
_POOL_SHARE = 0.93
_FLOOR = 0.4
_MAX_AGE_S = 30.0
_TICK_S = 0.1


@dataclass(frozen=True)
class Harm:
    targets: Targets
    answer_lengths: Sequence[int]

    def connect(self, replicas: Mapping[str, Driver]) -> Send:
        return _Admission(self, replicas).send


@dataclass(frozen=True, slots=True)
class _Offer:
    replica: "_Replica"
    harm: float = 0.0
    first_token_s: float = 0.0
    fullness: float = 0.0
    meets_tpot: bool = True


@dataclass(eq=False, slots=True)
class _Waiter:
    job: Job
    work_s: float
    won: bool
    arrived_at: float
    decided: "asyncio.Future[_Replica | None]"
    reserved: "_Replica | None" = None


class _Replica:
    def __init__(self, name: str, driver: Driver, tpot_s: float, lengths: Sequence[int]) -> None:
        self.name, self.driver = name, driver
        self.jobs: list[Job] = []
        self.prefill_ends_at = 0.0
        self._tpot_s, self._lengths = tpot_s, lengths

    @property
    def held_tokens(self) -> int:
        return sum(job.known_tokens for job in self.jobs) if self.driver.engine else 0

    def offer(self, prompt_tokens: int, growth_tokens: float, now: float) -> _Offer | None:
        if not self.jobs:
            return _Offer(self)
        profile, held_tokens = self.driver.profile, self.held_tokens
        cost, pool_tokens = profile.cost, _POOL_SHARE * profile.pool_tokens
        if held_tokens + prompt_tokens + (len(self.jobs) + 1) * growth_tokens > pool_tokens:
            return None
        backlog_s, stall_s = max(0, self.prefill_ends_at - now), prefill_s(profile, prompt_tokens)
        step_s = cost.base_s + cost.decoder_s * len(self.jobs) + cost.held_token_s * held_tokens
        next_step_s = step_s + cost.decoder_s + cost.held_token_s * prompt_tokens
        harm = 0.0
        for job in self.jobs:
            behind_s = 0.0
            if tokens := job.generated:
                behind_s = now + backlog_s - job.time_of(1) - self._tpot_s * (tokens - 1)
            harm += self._chance(tokens, behind_s, step_s)
            harm -= self._chance(tokens, behind_s + stall_s, next_step_s)
        step_share = (next_step_s - cost.base_s) / (self._tpot_s - cost.base_s)
        fullness = max(held_tokens / pool_tokens, step_share)
        return _Offer(self, harm, backlog_s + stall_s + 2 * step_s, fullness, step_share < 1)

    def _chance(self, generated: int, behind_s: float, step_s: float) -> float:
        """That a stream ends on target: after it has caught up, or before it falls behind."""
        gain_s = self._tpot_s - step_s
        if (gain_s > 0) == (behind_s <= 0):
            return float(gain_s > 0)
        lengths = self._lengths
        alive = len(lengths) - bisect_left(lengths, generated + 1)
        level_at = generated + 1 + behind_s / (gain_s or -1e-9)
        outlasts = (len(lengths) - bisect_left(lengths, level_at)) / max(1, alive)
        return outlasts if gain_s > 0 else 1 - outlasts


class _Admission:
    def __init__(self, harm: Harm, drivers: Mapping[str, Driver]) -> None:
        lengths = sorted(harm.answer_lengths)
        self._ttft_s, self._tpot_s = 0.97 * harm.targets.ttft_s, 0.985 * harm.targets.tpot_s
        self._mean_tokens, self._mean_square = fmean(lengths), fmean(n * n for n in lengths)
        self._replicas = [_Replica(*each, self._tpot_s, lengths) for each in drivers.items()]
        self._profile = self._replicas[0].driver.profile
        self._loop, self._random = asyncio.get_running_loop(), Random(1)
        self._waiting: list[_Waiter] = []
        self._arrivals: deque[tuple[float, float]] = deque()
        self._dearest_s, self._lottery, self._load = math.inf, 1.0, 0.0
        self._reprice()
        self._tick()

    async def send(self, request: Request, record: Record, clock: Clock) -> Outcome:
        answer, work_s = SimulatedAnswer(request), self._work_s(request.prompt_tokens)
        won = work_s >= self._dearest_s and self._random.random() < self._lottery
        waiter = _Waiter(answer.job, work_s, won, self._loop.time(), self._loop.create_future())
        self._arrivals.append((waiter.arrived_at, work_s))
        self._waiting.append(waiter)
        self._dispatch()
        if not (replica := await waiter.decided):
            return Outcome.REJECTED
        record.replica = replica.name
        try:
            return await answer.run(replica.driver, record, clock)
        finally:
            replica.jobs.remove(answer.job)

    def _work_s(self, prompt_tokens: int) -> float:
        """Memory over time goes with the mean square of the length."""
        cost, tokens = self._profile.cost, self._mean_tokens
        token_steps = prompt_tokens * tokens + self._mean_square / 2
        decode_s = tokens * cost.decoder_s + token_steps * cost.held_token_s
        own_s = prefill_s(self._profile, prompt_tokens) + decode_s
        return Work(own_s, token_steps / _POOL_SHARE, tokens).replica_s(self._profile, self._tpot_s)

    def _reprice(self) -> None:
        """Fill the capacity cheapest first, less what the lottery gives to the dear ones."""
        self._loop.call_later(1, self._reprice)
        window_s = 20 * self._ttft_s
        while self._arrivals and self._arrivals[0][0] < self._loop.time() - window_s:
            self._arrivals.popleft()
        works_s = sorted(work_s for _, work_s in self._arrivals)
        capacity_s, total_s, taken_s = len(self._replicas) * window_s, sum(works_s), 0.0
        self._dearest_s, self._lottery, self._load = math.inf, 1.0, total_s / capacity_s
        for index, work_s in enumerate(works_s):
            taken_s, cheaper = taken_s + work_s, index / len(works_s)
            lottery = _FLOOR * cheaper / (1 - _FLOOR * (1 - cheaper))
            if taken_s + lottery * (total_s - taken_s) > capacity_s:
                self._dearest_s, self._lottery = work_s, lottery
                return

    def _tick(self) -> None:
        self._loop.call_later(_TICK_S, self._tick)
        self._dispatch()

    def _dispatch(self) -> None:
        now, reserved, growth_tokens = self._loop.time(), None, min(32, self._mean_tokens / 4)
        for waiter in sorted(
            (each for each in self._waiting if not each.decided.cancelled()),
            key=lambda each: (0, each.arrived_at) if each.won else (1, each.job.prompt_tokens),
        ):
            tokens, waited_s = waiter.job.prompt_tokens, now - waiter.arrived_at
            others = (each for each in self._replicas if each is not reserved)
            offers = [offer for each in others if (offer := each.offer(tokens, growth_tokens, now))]
            worth_waiting = waiter.won or waited_s <= self._ttft_s or self._load <= 1.3
            if replica := self._choose(waiter, offers, waited_s):
                replica.jobs.append(waiter.job)
                starts_at = max(replica.prefill_ends_at, now)
                replica.prefill_ends_at = starts_at + prefill_s(self._profile, tokens)
            elif worth_waiting and waited_s <= _MAX_AGE_S:
                if waiter.won and not reserved:
                    emptiest = min(self._replicas, key=lambda each: each.held_tokens)
                    reserved = waiter.reserved = waiter.reserved or emptiest
                continue
            self._waiting.remove(waiter)
            waiter.decided.set_result(replica)

    def _choose(self, waiter: _Waiter, offers: list[_Offer], waited_s: float) -> _Replica | None:
        left_s, age = self._ttft_s - waited_s, waited_s / _MAX_AGE_S
        if timely := [each for each in offers if each.first_token_s <= left_s and each.meets_tpot]:
            best = min(timely, key=lambda each: each.harm + 0.01 * each.fullness)
            gain = max(0, 1 - (not waiter.won) * waiter.work_s / self._dearest_s * best.fullness**2)
            last_chance = left_s - best.first_token_s < 1.5 * _TICK_S
            bearable = gain if last_chance else min(_FREE_HARM, gain)
        elif offers and left_s < prefill_s(self._profile, waiter.job.prompt_tokens) + 2 * _TICK_S:
            best = min(offers, key=lambda each: each.harm + 0.1 * each.fullness)
            overloaded = self._dearest_s < math.inf
            if overloaded and waiter.won:
                bearable = 0.1 + age
            elif overloaded and best.fullness >= 0.5:
                return None
            else:  # It takes room from timely requests that are yet to come.
                bearable = _LATE_HARM * (1 + 2 * age) - (min(1, self._load) * best.fullness) ** 4
        else:
            return None
        return best.replica if best.meets_tpot and best.harm < bearable else None
