"""Shared counters. Policies decide at once on what is known here; `confirm` asks the fleet."""

from collections.abc import Callable, Collection
from typing import Protocol

from policies.claims import Counters, Denial


class Ledger(Counters, Protocol):
    on_change: Callable[[Collection[str] | None], None]
    """Called from the loop with the counters that other gateways changed, or None for all."""

    async def confirm(self, lease: str) -> Denial | None:
        """Wait until a lease that `take` gave is known to fit fleet-wide.

        A denied lease is gone and has cost nothing, and what is known here has caught up, so
        the same `take` would now fail. Leases taken together share one round trip. This never
        raises, and a lease that is unknown or already confirmed returns None at once.
        """
