"""Keeps the gate's picture of one replica true."""

import asyncio
import logging
import random
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum

from gateway.gate import Gate
from gateway.replicas.address import Address
from gateway.replicas.client import ProbeError
from gateway.replicas.engines.base import Engine
from gateway.replicas.probe import Probe
from gateway.replicas.probing import Endpoint, Probing
from policies.engine import EngineStats
from policies.health import Ailment, Fate, Health, Load, has_stand_in
from policies.reach import Reach
from policies.ticket import Ticket

_ROUNDS_PER_DISCOVERY = 5
_ROUNDS_PER_CONNECTION = 30
_PROBLEMS = {
    Ailment.HUNG: "It answers probes, but generates nothing. Restart the engine.",
    Ailment.FAILING: "It answers probes, but fails every request. See the engine's log.",
}

Check = Callable[[], Coroutine[None, None, None]]

log = logging.getLogger(__name__)


class State(StrEnum):
    STARTING = "starting"
    UP = "up"
    DOWN = "down"
    DRAINING = "draining"


class Watch:
    def __init__(self, gate: Gate, address: Address, probing: Probing, ease_in: bool) -> None:
        self.name = address.name
        self.probe = Probe(address, probing)
        self.unread: set[Ticket] = set()  # Answers that wait for their callers, not for it.
        self.drained_by_hand = False
        self.leaving = False
        self.first_round_done = asyncio.Event()
        self._gate = gate
        self._loop = asyncio.get_running_loop()
        self._interval_s = probing.interval_s
        self._reach = Reach(probing.interval_s)
        self._health = Health(probing.interval_s)
        self._probe_problem: str | None = None
        self._checks: dict[Check, asyncio.Task[None]] = {}
        self._suspected = asyncio.Event()
        self._logged_state = State.STARTING
        gate.update(self.name, self.probe.info(healthy=False), ease_in)
        self.replica = gate.fleet.replicas[self.name]

    @property
    def endpoint(self) -> Endpoint:
        return self.probe.endpoint

    @property
    def engine(self) -> Engine:
        return self.probe.found.engine

    @property
    def problem(self) -> str | None:
        ailment = self._health.ailment
        return self._probe_problem or (_PROBLEMS[ailment] if ailment else None)

    @property
    def state(self) -> State:
        if not self._reach.up or self._health.ailment:
            return State.DOWN if self.problem else State.STARTING
        return State.DRAINING if self.drained_by_hand or self.leaving else State.UP

    def answered(self, now: float) -> None:
        """Report a request that ended well."""
        was_ailing = self._health.ailment
        self._health.answered(now)
        if was_ailing:
            self.publish()

    def turned_away(self) -> None:
        """Report an answer that it is busy."""
        self._health.turned_away(self._loop.time())

    def broke_off(self) -> None:
        """Report a reset or an error of the engine's own."""
        self._suspected.set()
        self._health.failed(self._loop.time())
        self._act()

    def connection_failed(self) -> None:
        """Report a failure to connect. The replica is out until a probe gets through."""
        self._suspected.set()
        self._reach.lost()
        self._probe_problem = "A request could not connect to it."
        self.publish()

    def fate(self, ticket: Ticket, now: float) -> Fate:
        return self._health.fate(ticket, now)

    def review(self) -> None:
        self._health.review(self._load(), self._loop.time())
        self._act()

    def publish(self) -> None:
        healthy = self._reach.up and self._health.usable
        info = self.probe.info(healthy, self.drained_by_hand or self.leaving)
        if self._health.on_probation:
            info = replace(info, knee=1)
        if info != self.replica.info:
            self._gate.update(self.name, info)
        if (state := self.state) is State.DOWN and state is not self._logged_state:
            log.warning("Replica %s is down. %s", self.name, self.problem)
        elif state is not self._logged_state:
            log.info("Replica %s is %s.", self.name, state)
        self._logged_state = state

    async def run(self) -> None:
        try:
            await self._keep_probing()
        finally:
            for check in self._checks.values():
                check.cancel()

    async def _keep_probing(self) -> None:
        async with self.probe:
            await self._round(discover=True)
            self.first_round_done.set()
            # Replicas take their turns at different moments, so streams never wait for them all.
            number = random.randrange(_ROUNDS_PER_CONNECTION)
            await self._rest(random.uniform(0, self._interval_s))
            while True:
                number += 1
                next_at = self._loop.time() + self._interval_s
                may_have_changed = not self._reach.up or number % _ROUNDS_PER_CONNECTION == 0
                in_doubt = may_have_changed or self._suspected.is_set() or self._reach.misses > 0
                self._suspected.clear()
                if may_have_changed:
                    self.probe.doubt_size()
                if in_doubt:
                    await self.probe.reconnect()
                await self._round(discover=in_doubt or number % _ROUNDS_PER_DISCOVERY == 0)
                if in_doubt:  # However many requests fail, probes stay few.
                    await asyncio.sleep(self._interval_s / 4)
                await self._rest(next_at - self._loop.time())

    async def _rest(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._suspected.wait()

    async def _round(self, discover: bool) -> None:
        """Most rounds only read the metrics, whose failure alone says nothing about health."""
        if self.probe.found.has_metrics and not discover:
            try:
                self._observe(await self.probe.read())
                return
            except ProbeError:
                self._observe(EngineStats())
        try:
            reading = (await self.probe.discover()).reading
        except ProbeError as error:
            reading = EngineStats()
            self._probe_problem = str(error)
            tokens_at = (each.last_token_at for each in self.replica.running)
            output_at = max([self._health.worked_at, *tokens_at])
            self._reach.missed(error.trouble, self.probe.heard_at, output_at, self._loop.time())
        else:
            self._probe_problem = None
            self._reach.passed()
        self.publish()
        self._observe(reading)

    def _observe(self, reading: EngineStats) -> None:
        self._health.has_heartbeat = bool(self.probe.heartbeat_path)
        self._health.observe(reading, self.probe.found.size.slots, self._loop.time())
        self._gate.observe(self.name, reading)

    def _act(self) -> None:
        now = self._loop.time()
        if self._health.ailment or self._logged_state is State.DOWN:
            self.publish()
        if self._health.wants_canary(now):
            self._start(self._send_canary)
        if self._health.wants_heartbeat(now):
            self._start(self._ask_heartbeat)

    def _start(self, check: Check) -> None:
        if check not in self._checks or self._checks[check].done():
            self._checks[check] = self._loop.create_task(check())

    async def _send_canary(self) -> None:
        result = await self.probe.canary(self._health.canary_s)
        self._health.canary_ended(result, self._loop.time())
        self.publish()

    async def _ask_heartbeat(self) -> None:
        if await self.probe.heartbeat(self._health.canary_s):
            self._health.worked(self._loop.time())
        self._health.has_heartbeat = bool(self.probe.heartbeat_path)
        await asyncio.sleep(self._interval_s)

    def _load(self) -> Load:
        replica = self.replica
        tickets = [each for each in replica.running if each.admitted_at and each not in self.unread]
        return Load(
            tickets,
            other_requests=max(0, replica.in_flight - len(tickets)),
            slots=self.probe.found.size.slots or replica.info.knee or 1,
            slowest_prefill_tokens_per_s=self.engine.slowest_prefill_tokens_per_s,
            has_stand_in=has_stand_in(replica, self._gate.fleet),
            is_mute=self._reach.is_mute,
        )
