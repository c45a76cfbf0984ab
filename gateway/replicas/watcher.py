"""Which replicas there are: those listed, those that DNS names, and those still draining."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from gateway.gate import Gate
from gateway.replicas import dns
from gateway.replicas.address import Address
from gateway.replicas.client import ProbeError
from gateway.replicas.engines.base import Card
from gateway.replicas.probing import Probing
from gateway.replicas.watch import Watch

_FIRST_LOOK_S = 0.2
_ROUNDS_PER_LOOKUP = 2
_REVIEW_S = 0.5

log = logging.getLogger(__name__)


class Watcher:
    def __init__(self, gate: Gate, addresses: Sequence[Address], probing: Probing) -> None:
        self.replicas: dict[str, Watch] = {}
        self.problems: dict[str, str] = {}  # By the URL of a name that does not resolve.
        self._gate = gate
        self._probing = probing
        self._listed = {each.name: each for each in addresses if not each.follow_dns}
        self._followed = {each: asyncio.Event() for each in addresses if each.follow_dns}
        self._resolved: dict[Address, list[Address]] = {}
        self._tasks: dict[Watch | Address | str, asyncio.Task[None]] = {}

    def __getitem__(self, name: str) -> Watch:
        return self.replicas[name]

    async def __aenter__(self) -> Self:
        """Start watching, and give the replicas a moment to answer. A dead one delays nothing."""
        self._reconcile()
        self._start("membership", self._keep_in_step)
        self._start("review", self._keep_reviewing)
        for address in self._followed:
            self._start(address, partial(self._follow, address))
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOOK_S):
                for looked_up in self._followed.values():
                    await looked_up.wait()
                for watch in list(self.replicas.values()):
                    await watch.first_round_done.wait()
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.wait(self._tasks.values())

    def models(self) -> list[Card]:
        """Return one card for each model, from a replica that is up where there is one."""
        cards: dict[str, Card] = {}
        for watch in sorted(self.replicas.values(), key=lambda each: not each.replica.serving):
            for card in watch.probe.found.cards:
                cards.setdefault(card["id"], card)
        return list(cards.values())

    async def set_drained(self, name: str, drained: bool) -> bool:
        """Return False if the other gateways cannot be told until Redis is back."""
        told = await self._gate.ledger.set_flag(_drain_flag(self.replicas[name]), drained)
        self._reconcile()
        return told

    def _start(self, key: Watch | Address | str, work: Callable[[], Awaitable[None]]) -> None:
        async def keep_going() -> None:
            while True:
                try:
                    await work()
                except Exception:
                    log.exception("Watching the replicas failed, and starts again.")
                    await asyncio.sleep(self._probing.interval_s)

        self._tasks[key] = asyncio.create_task(keep_going())

    async def _follow(self, address: Address) -> None:
        while True:
            try:
                self._resolved[address] = await dns.resolve(address)
                self.problems.pop(str(address), None)
            except ProbeError as error:
                if str(address) not in self.problems:
                    log.warning("%s: %s", address, error)
                self.problems[str(address)] = str(error)
                # An outage of DNS must not take working replicas with it.
                known = self._resolved.get(address, [])
                self._resolved[address] = [
                    each for each in known if self[each.name].replica.info.healthy
                ]
            self._reconcile(ease_in=self._followed[address].is_set())
            self._followed[address].set()
            await asyncio.sleep(_ROUNDS_PER_LOOKUP * self._probing.interval_s)

    async def _keep_in_step(self) -> None:
        while True:
            await asyncio.sleep(self._probing.interval_s)
            self._reconcile()
            for watch in [each for each in self.replicas.values() if each.leaving]:
                if watch.leaving and not watch.replica.running:
                    await self._forget(watch)

    async def _keep_reviewing(self) -> None:
        """Apart from the probes, since a slow probe must not delay a verdict."""
        while True:
            await asyncio.sleep(min(_REVIEW_S, self._probing.interval_s))
            for watch in self.replicas.values():
                watch.review()

    def _reconcile(self, ease_in: bool = False) -> None:
        wanted = {each.name: each for found in self._resolved.values() for each in found}
        wanted |= self._listed
        # With nothing else to take the load, holding a new replica back would only refuse it.
        ease_in = ease_in and any(
            watch.replica.serving and name in wanted for name, watch in self.replicas.items()
        )
        for name, address in wanted.items():
            if name not in self.replicas:
                watch = self.replicas[name] = Watch(self._gate, address, self._probing, ease_in)
                self._start(watch, watch.run)
        flags = self._gate.ledger.flags
        for name, watch in self.replicas.items():
            standing = name not in wanted, _drain_flag(watch) in flags
            if standing != (watch.leaving, watch.drained_by_hand):
                watch.leaving, watch.drained_by_hand = standing
                watch.publish()

    async def _forget(self, watch: Watch) -> None:
        del self.replicas[watch.name]
        self._tasks.pop(watch).cancel()
        self._gate.remove(watch.name)
        log.info("Replica %s has left.", watch.name)
        if watch.drained_by_hand:  # The next pod to get its address is another replica.
            await self._gate.ledger.set_flag(_drain_flag(watch), False)


def _drain_flag(watch: Watch) -> str:
    return f"drained:{watch.name}"
