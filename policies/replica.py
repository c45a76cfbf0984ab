"""One replica as admission sees it: its limits, what runs on it, and the room that is left."""

import math
from dataclasses import dataclass
from enum import StrEnum

from policies.claims import Claim, Counters, Hold
from policies.forecast import Footprint, peak_kv_tokens
from policies.lengths import AnswerLengths
from policies.ticket import Ticket

_EASE_IN_S = 10.0
_CAUTION_HALF_LIFE_S = 60.0


@dataclass(frozen=True, slots=True)
class Facts:
    """What configuration and discovery say of a replica. None is unknown."""

    models: tuple[str, ...] = ()
    healthy: bool = False
    draining: bool = False
    knee: int | None = None  # The configured knee, else the engine's own slot count.
    kv_tokens: int | None = None
    block_tokens: int = 1
    context_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Reading:
    """What a replica reported of its load. None is unknown."""

    running: int | None = None
    waiting: int | None = None
    kv_used_share: float | None = None
    retractions_total: int | None = None
    prefix_hit_tokens_total: int | None = None
    prefix_query_tokens_total: int | None = None


class Limit(StrEnum):
    """What last kept a waiting request off a replica."""

    NONE = "none"
    KNEE = "knee"
    KV_POOL = "kv_pool"
    TIME_PER_TOKEN = "time_per_token"
    FIRST_TOKEN = "first_token"
    PACING = "pacing"


class Replica:
    def __init__(self, name: str, counters: Counters, eased_from: float | None = None) -> None:
        self.name = name
        self.facts = Facts()
        self.reading = Reading()
        self.retractions = 0  # Since this gateway first read it.
        self.running: dict[Ticket, AnswerLengths] = {}
        self.limit = Limit.NONE
        self.slot_counter = f"slots:{name}"
        self.kv_counter = f"kv:{name}"

        # Placement reads these for every replica, so `take_stock` keeps them ready.
        self.in_flight = 0  # From all gateways.
        self.room_tokens = 0.0  # The largest forecast that fits now.
        self.crowding = 0.0

        self._counters = counters
        self._eased_from = eased_from
        self._ease = 1.0 if eased_from is None else 0.0
        self._knee: int | None = None
        self._caution = 0.0
        self._observed_at = 0.0
        self._last_retractions_total: int | None = None
        self._claimed_tokens: dict[Ticket, int] = {}
        self._correction_tokens = 0

    @property
    def serving(self) -> bool:
        return self.facts.healthy and not self.facts.draining

    @property
    def forecast_tokens(self) -> int:
        """Return the future peak of all gateways' requests."""
        return self._counters.held(self.kv_counter)

    @property
    def longest_prompt(self) -> float:
        return min(self.facts.context_tokens or math.inf, self.facts.kv_tokens or math.inf)

    @property
    def learned_knee(self) -> float | None:
        """Return how many requests of the present mix it can run on target, once that is known."""
        return None

    def update(self, facts: Facts, now: float) -> None:
        self.facts = facts
        if self._eased_from is not None and not facts.healthy:
            self._eased_from = now
        self._ease_in(now)
        self.take_stock()

    def observe(self, reading: Reading, now: float) -> None:
        self._caution *= 0.5 ** ((now - self._observed_at) / _CAUTION_HALF_LIFE_S)
        self._observed_at = now
        self.reading = reading
        if (total := reading.retractions_total) is not None:
            before, self._last_retractions_total = self._last_retractions_total, total
            if before is not None and (new := total - before if total >= before else total):
                self.retractions += new
                self._caution += (1 - self._caution) / 2
        self._ease_in(now)
        self.reforecast(now, always=True)

    def claims(self, ticket: Ticket) -> list[Claim]:
        slots = min(ticket.sequences, self._knee or ticket.sequences)
        return [
            Hold(self.slot_counter, slots, self._knee),
            Hold(self.kv_counter, self._claim_tokens(ticket), self.facts.kv_tokens),
        ]

    def seat(self, ticket: Ticket, lengths: AnswerLengths) -> None:
        self.running[ticket] = lengths
        self._claimed_tokens[ticket] = self._claim_tokens(ticket)
        self.take_stock()

    def unseat(self, ticket: Ticket, now: float) -> None:
        del self.running[ticket], self._claimed_tokens[ticket]
        self.reforecast(now)

    def reforecast(self, now: float, always: bool = False) -> None:
        """Correct the sum of the running forecasts to their future peak.

        The peak takes a sort, so between readings it is skipped while half the pool is free.
        """
        pool = self.facts.kv_tokens
        if pool and (always or 2 * (self.forecast_tokens - min(0, self._correction_tokens)) > pool):
            self._correct(min(pool, self._peak_tokens()) - sum(self._claimed_tokens.values()), now)
        elif self._correction_tokens < 0 or not self.running:
            self._correct(0, now)
        self.take_stock()

    def take_stock(self) -> None:
        counters, pool = self._counters, self.facts.kv_tokens
        self.in_flight = counters.held(self.slot_counter)
        self.crowding = (self.in_flight + 1) / (self._knee or self._ease)
        if not self.serving or (self._knee and counters.room(self.slot_counter, self._knee) < 1):
            self.room_tokens = 0
        elif pool and (room := counters.room(self.kv_counter, pool)) < pool:
            self.room_tokens = room
        else:
            self.room_tokens = math.inf  # A forecast larger than the pool runs alone.

    def _ease_in(self, now: float) -> None:
        if self._eased_from is not None:
            self._ease = min(1.0, 0.1 + (now - self._eased_from) / _EASE_IN_S)
            if self._ease == 1:
                self._eased_from = None
        self._knee = self.facts.knee and math.ceil(self.facts.knee * self._ease)

    def _claim_tokens(self, ticket: Ticket) -> int:
        tokens = ticket.kv_tokens + ticket.sequences * (self.facts.block_tokens - 1)
        return min(tokens, self.facts.kv_tokens or tokens)

    def _peak_tokens(self) -> int:
        quantile = 0.5 + 0.49 * self._caution
        unseen_tokens = 0
        growing = []
        for ticket, lengths in self.running.items():
            sequences, generated = ticket.sequences, ticket.generated_tokens
            length = lengths.expect(ticket, quantile)
            held = ticket.prompt_tokens * ticket.demand.choices
            held += sequences * (self.facts.block_tokens - 1)
            if generated:
                remaining = max(0, length - generated // sequences)
                growing.append(Footprint(remaining, held + generated, sequences))
            else:
                # Progress counts only where it is seen. This one may be at any point.
                unseen_tokens += held + sequences * length
        return unseen_tokens + peak_kv_tokens(growing)

    def _correct(self, tokens: int, now: float) -> None:
        if tokens == self._correction_tokens:
            return
        self._correction_tokens = tokens
        if tokens:
            self._counters.resize(self.kv_counter, [Hold(self.kv_counter, tokens)], now)
        else:
            self._counters.release(self.kv_counter)
