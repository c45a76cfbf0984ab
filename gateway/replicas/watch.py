"""Keeps the gate's picture of one replica true."""

import asyncio
import logging
import math
import random
from collections import deque
from contextlib import suppress
from enum import StrEnum

from gateway.gate import Gate
from gateway.replicas.address import Address
from gateway.replicas.client import ProbeError
from gateway.replicas.engines.base import Engine
from gateway.replicas.health import Health
from gateway.replicas.probe import Probe
from gateway.replicas.probing import Probing
from policies.replica import Reading, Replica

_ROUNDS_PER_DISCOVERY = 5
_ROUNDS_PER_CONNECTION = 30
_FAILURES_TO_SET_ASIDE = 5
_ROUNDS_SET_ASIDE = 10

log = logging.getLogger(__name__)


class State(StrEnum):
    STARTING = "starting"
    UP = "up"
    DOWN = "down"
    DRAINING = "draining"


class Watch:
    def __init__(self, gate: Gate, address: Address, probing: Probing, ease_in: bool) -> None:
        self.address = address
        self.name = address.name
        self.probe = Probe(address, probing)
        self.endpoint = self.probe.endpoint
        self.problem: str | None = None
        self.drained_by_hand = False
        self.leaving = False
        self.first_round_done = asyncio.Event()
        self._gate = gate
        self._loop = asyncio.get_running_loop()
        self._interval_s = probing.interval_s
        self._health = Health(probing.interval_s)
        self._suspected = asyncio.Event()
        self._answered_at = self._set_aside_until = -math.inf
        self._failed_at: deque[float] = deque(maxlen=_FAILURES_TO_SET_ASIDE)
        self._logged_state = State.STARTING
        gate.update(self.name, self.probe.facts(healthy=False), ease_in)
        self.replica = gate.fleet.replicas[self.name]

    @property
    def engine(self) -> Engine:
        return self.probe.found.engine

    @property
    def state(self) -> State:
        if not self._health.up:
            return State.DOWN if self.problem else State.STARTING
        return State.DRAINING if self.drained_by_hand or self.leaving else State.UP

    def answered(self) -> None:
        """Report a request that ended well."""
        self._answered_at = self._loop.time()

    def broke_off(self) -> None:
        """Report a reset or a 5xx. One caller's request can cause those, so a probe decides.

        But a replica that does nothing except fail is always the emptiest, and would draw
        requests away from those that work.
        """
        self._suspected.set()
        now = self._loop.time()
        self._failed_at.append(now)
        if self._health.up and self._only_fails() and all(self._peers()):
            self._set_aside_until = now + _ROUNDS_SET_ASIDE * self._interval_s
            self._take_out("It passes probes, but fails every request.")

    def connection_failed(self) -> None:
        """Report a failure to connect. The replica is out until a probe gets through."""
        self._suspected.set()
        if all(self._peers()):
            self._take_out("A request could not connect to it.")

    def publish(self) -> None:
        facts = self.probe.facts(self._health.up, self.drained_by_hand or self.leaving)
        if facts != self.replica.facts:
            self._gate.update(self.name, facts)
        if (state := self.state) is State.DOWN and state is not self._logged_state:
            log.warning("Replica %s is down. %s", self.name, self.problem)
        elif state is not self._logged_state:
            log.info("Replica %s is %s.", self.name, state)
        self._logged_state = state

    async def run(self) -> None:
        async with self.probe:
            await self._round(discover=True)
            self.first_round_done.set()
            # Replicas take their turns at different moments, so streams never wait for them all.
            number = random.randrange(_ROUNDS_PER_CONNECTION)
            await self._rest(random.uniform(0, self._interval_s))
            while True:
                number += 1
                next_at = self._loop.time() + self._interval_s
                may_have_changed = not self._health.up or number % _ROUNDS_PER_CONNECTION == 0
                in_doubt = may_have_changed or self._suspected.is_set() or self._health.misses > 0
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
                self._gate.observe(self.name, await self.probe.read())
                return
            except ProbeError:
                self._gate.observe(self.name, Reading())
        try:
            reading = (await self.probe.discover()).reading
        except ProbeError as error:
            reading = Reading()
            self.problem = str(error)
            self._health.missed(error.trouble, self._last_output_at(), self._loop.time())
        else:
            if self._loop.time() >= self._set_aside_until or not all(self._peers()):
                self.problem = None
                self._health.passed()
        self.publish()
        self._gate.observe(self.name, reading)

    def _take_out(self, problem: str) -> None:
        self._health.up = False
        self.problem = problem
        self.publish()

    def _peers(self) -> list[list[Replica]]:
        """Return, for each of its models, the other replicas that serve it now."""
        models = self._gate.fleet.models
        return [
            [each for each in models[name].serving if each is not self.replica]
            for name in self.replica.facts.models
        ]

    def _only_fails(self) -> bool:
        """Whether its last few requests failed, with no other work going on meanwhile."""
        since = self._failed_at[0]
        return (
            len(self._failed_at) == _FAILURES_TO_SET_ASIDE
            and self._last_output_at() < since
            and not any((each.admitted_at or since) < since for each in self.replica.running)
        )

    def _last_output_at(self) -> float:
        return max([self._answered_at, *(each.last_token_at for each in self.replica.running)])
