"""One model's demand, held against what its replicas can do."""

import math
from collections.abc import Mapping
from statistics import fmean

from policies.claims import Counters, hold_alone
from policies.model import Model
from policies.replica import Replica
from policies.slo import tuning
from policies.slo.batch import Batch
from policies.slo.floor import Floor
from policies.slo.price import Prices
from policies.slo.shape import Shape

_TYPICAL_ARRIVALS = 16
_MOST_OFTEN_S, _LEAST_OFTEN_S = 0.25, 2.0


class Load:
    def __init__(self, model: Model, counters: Counters) -> None:
        self.prices = Prices()
        self.floor = Floor()
        self.share = 0.0  # Of the capacity. Batch requests do not count.
        self.is_shedding = False  # An overload has lasted until a request waited in vain.
        self.fastest: tuple[Replica, Batch] | None = None  # Work is in seconds of this one.
        self._model, self._counters = model, counters
        self._weighed_at = -math.inf
        self.new_arrivals = 0

    def work_s(self, shape: Shape) -> float:
        return _work(shape, *self.fastest)[0] if self.fastest else 0.0

    def weigh(self, batches: Mapping[Replica, Batch], now: float) -> None:
        arrivals, age_s = self.prices.arrivals, now - self._weighed_at
        has_changed = 8 * self.new_arrivals > len(arrivals) or not self.fastest
        if age_s < (_MOST_OFTEN_S if has_changed else _LEAST_OFTEN_S):
            return
        serving = self._model.serving
        known = {each: batch for each in serving if (batch := batches.get(each)) and batch.is_known}
        if not known:
            self.fastest = None
            return
        self._weighed_at, self.new_arrivals = now, 0
        speeds = self._compare(known)
        asked = self.prices.measure(self.work_s, now)
        # Answers still running have yet to teach their length, but they show in the pools.
        held = sum(
            batch.interactive_tokens() / batch.usable_tokens() for each, batch in known.items()
        )
        own = round(
            1000 * max(asked, held / tuning.PRICED_FROM / max(0.5, self.floor.answered_share))
        )
        counter = f"demand:{self._model.name}"
        hold_alone(self._counters, counter, own, now)
        total = self._counters.held(counter)
        capacity = len(serving) * fmean(speeds)
        self.share = total / 1000 / capacity
        self.is_shedding &= self.share > 1
        self._model.replicas_needed = total / 1000
        # Each gateway takes the part of the capacity that its part of the demand is.
        self.prices.set(tuning.PRICED_FROM * capacity * (1000 * asked + 1) / (total + 1))

    def _compare(self, known: Mapping[Replica, Batch]) -> list[float]:
        """Find the fastest replica and each one's knee. Return their speeds beside the fastest."""
        arrivals = self.prices.arrivals
        step = len(arrivals) // _TYPICAL_ARRIVALS + 1
        shapes = [shape for _, _, shape in list(arrivals)[::step]]
        works_s = {}
        for replica, batch in known.items():
            works = [_work(shape, replica, batch) for shape in shapes]
            works_s[replica] = work_s = sum([each_s for each_s, _ in works])
            if work_s and (knee := sum([each_s * n for each_s, n in works]) / work_s) < math.inf:
                replica.learned_knee = max(1.0, knee)
        fastest = min(works_s, key=works_s.__getitem__)
        self.fastest = fastest, known[fastest]
        return [works_s[fastest] / each if each else 1.0 for each in works_s.values()]


def _work(shape: Shape, replica: Replica, batch: Batch) -> tuple[float, float]:
    return shape.work(batch.meter.token_costs, batch.usable_tokens(), replica.slots or math.inf)
