"""The ledger of a gateway that runs alone."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from policies.claims import Claim, Denial, Hold, Spend

_FEWEST_BUDGETS_TO_SWEEP = 1024


@dataclass(slots=True)
class Debt:
    """What a budget lacked of its capacity at one moment."""

    amount: float
    at: float
    refill_per_s: float

    def remaining(self, now: float) -> float:
        return max(0.0, self.amount - (now - self.at) * self.refill_per_s)


class MemoryLedger:
    epoch_s = 0.0
    degraded = False
    gateways = 1
    round_trips = 0
    outages = 0

    def __init__(self) -> None:
        self.on_change: Callable[[Collection[str] | None], None] = lambda counters: None
        self.flags: set[str] = set()
        self._leases: dict[str, Sequence[Claim]] = {}
        self._held: dict[str, int] = {}
        self._debts: dict[str, Debt] = {}
        self._sweep_size = _FEWEST_BUDGETS_TO_SWEEP

    def take(self, lease: str, claims: Sequence[Claim], now: float) -> Denial | None:
        if lease in self._leases:
            return None
        denial = None
        for claim in claims:
            if isinstance(claim, Hold):
                if claim.limit is not None and claim.amount > self.room(claim.counter, claim.limit):
                    return Denial(claim)
            elif isinstance(claim, Spend):
                wait_s = (claim.amount - self.left(claim, now)) * claim.period_s / claim.capacity
                if wait_s > (denial.retry_after_s if denial else 0):
                    denial = Denial(claim, wait_s)  # The longest wait is the true one.
            elif self.lowest(claim.counter) < claim.rank:
                return Denial(claim)
        if denial is None:
            self._leases[lease] = claims
            self._apply(claims, +1, now)
        return denial

    def resize(self, lease: str, claims: Sequence[Claim], now: float) -> None:
        # New before old: a refund stops at a full budget, so it must see the new charge.
        self._apply(claims, +1, now)
        self._apply(self._leases.get(lease, ()), -1, now)
        self._leases[lease] = claims

    def release(self, lease: str) -> None:
        for claim in self._leases.pop(lease, ()):
            if isinstance(claim, Hold):
                self._hold(claim.counter, -claim.amount)

    async def confirm(self, lease: str) -> Denial | None:
        return None

    async def set_flag(self, name: str, raised: bool) -> bool:
        (self.flags.add if raised else self.flags.discard)(name)
        return True

    def held(self, counter: str) -> int:
        return self._held.get(counter, 0)

    def room(self, counter: str, limit: int) -> int:
        return limit - self._held.get(counter, 0)

    def left(self, spend: Spend, now: float) -> float:
        debt = self._debts.get(spend.counter)
        return spend.capacity - debt.remaining(now) if debt else spend.capacity

    def post(self, counter: str, rank: float | None) -> None:
        """There is no other gateway to show it to."""

    def lowest(self, counter: str) -> float:
        return math.inf

    def _apply(self, claims: Sequence[Claim], sign: int, now: float) -> None:
        for claim in claims:
            if isinstance(claim, Hold):
                self._hold(claim.counter, sign * claim.amount)
            elif isinstance(claim, Spend):
                self._spend(claim, sign * claim.amount, now)

    def _hold(self, counter: str, change: int) -> None:
        if total := self._held.pop(counter, 0) + change:
            self._held[counter] = total

    def _spend(self, spend: Spend, change: int, now: float) -> None:
        debt = self._debts.get(spend.counter)
        amount = (debt.remaining(now) if debt else 0.0) + change
        self._debts[spend.counter] = Debt(amount, now, spend.capacity / spend.period_s)
        if len(self._debts) > self._sweep_size:
            self._debts = {name: debt for name, debt in self._debts.items() if debt.remaining(now)}
            self._sweep_size = max(_FEWEST_BUDGETS_TO_SWEEP, 2 * len(self._debts))
