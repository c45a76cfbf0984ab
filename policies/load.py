"""The work that a model is asked for, and who asks for more than their share of it."""

import math
from dataclasses import dataclass

from policies.principal import Principal

_LONG_MEMORY = 10  # In first-token targets.
_SHORT_MEMORY = 2
_NEARLY_FULL = 0.85  # The capacity is a model's, and may be this far too high.


@dataclass(slots=True)
class _Ask:
    weight: float
    work_s: float = 0.0  # Fades with the long memory.


class Load:
    """Work is in seconds of one replica, so a rate of work is a number of replicas."""

    def __init__(self, time_scale_s: float, longest_backlog_s: float) -> None:
        self.busy_replicas = 0.0
        self.backlog_s = 0.0  # The wait in a first-come queue that refused nobody.
        self.nearly_full = False
        self.past_share: set[str] = set()  # Empty unless the model is overloaded.
        self.modest_share = 0.0  # What the other principals ask for, of the capacity.
        self._long_s = _LONG_MEMORY * time_scale_s
        self._short_s = _SHORT_MEMORY * time_scale_s
        self._longest_backlog_s = longest_backlog_s
        self._asks: dict[str, _Ask] = {}
        self._new_work_s = self._recent_replicas = 0.0
        self._at = 0.0

    def add(self, principal: Principal, work_s: float) -> None:
        if (ask := self._asks.get(principal.name)) is None:
            ask = self._asks[principal.name] = _Ask(principal.weight)
        ask.weight = principal.weight
        ask.work_s += work_s
        self._new_work_s += work_s

    def weigh(self, capacity: float, now: float) -> None:
        """Hold the work asked for against `capacity` replicas."""
        elapsed_s, self._at = now - self._at, now
        new_work_s, self._new_work_s = self._new_work_s, 0.0
        fade = math.exp(-elapsed_s / self._long_s)
        self.busy_replicas = self.busy_replicas * fade + new_work_s / self._long_s
        self._recent_replicas *= math.exp(-elapsed_s / self._short_s)
        self._recent_replicas += new_work_s / self._short_s
        backlog_s = max(0.0, self.backlog_s - elapsed_s) + new_work_s / capacity
        self.backlog_s = min(backlog_s, self._longest_backlog_s)

        # A burst that has only begun is no overload, and neither is one that has passed.
        asked = min(self.busy_replicas, self._recent_replicas)
        overloaded, self.nearly_full = asked > capacity, asked > _NEARLY_FULL * capacity
        self.past_share = self._share_out(capacity * self._long_s) if overloaded else set()
        modest_s = sum(
            ask.work_s for name, ask in self._asks.items() if name not in self.past_share
        )
        self.modest_share = modest_s / (capacity * self._long_s)
        for name, ask in list(self._asks.items()):
            ask.work_s *= fade
            if ask.work_s < 1e-4 * self._long_s:
                del self._asks[name]

    def _share_out(self, work_s: float) -> set[str]:
        """Divide the work by weight, passing on what modest principals leave. Name the rest."""
        asks = sorted(self._asks.values(), key=lambda ask: ask.work_s / ask.weight)
        weights = sum(ask.weight for ask in asks)
        share_s = 0.0  # For each unit of weight.
        for ask in asks:
            share_s = work_s / weights
            if ask.work_s > share_s * ask.weight:
                break
            work_s, weights = work_s - ask.work_s, weights - ask.weight
        # A few large requests put a small principal past its share by chance. Beside one that
        # asks for far more, it is not blamed.
        most_s = max((ask.work_s / ask.weight for ask in asks), default=0.0)
        bar_s = min(most_s, max(share_s, min(3 * share_s, most_s / 2)))
        return {name for name, ask in self._asks.items() if ask.work_s / ask.weight >= bar_s}
