"""One replica as admission sees it: its limits, what runs on it, and the room that is left."""

import math
from dataclasses import dataclass

from policies.claims import Claim, Counters, Hold
from policies.forecast import forecast_kv_tokens
from policies.lengths import AnswerLengths
from policies.limit import Limit as Limit
from policies.pace import Pace
from policies.rules import Rules
from policies.shadow import Shadow
from policies.ticket import Ticket

_EASE_IN_S = 10.0
_CAUTION_HALF_LIFE_S = 60.0
_FEWEST_EVENTS = 8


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


class Replica:
    def __init__(
        self, name: str, rules: Rules, counters: Counters, eased_from: float | None = None
    ) -> None:
        self.name = name
        self.facts = Facts()
        self.reading = Reading()
        self.retractions = 0  # Since this gateway first read it.
        self.running: dict[Ticket, AnswerLengths] = {}
        self.shadow = Shadow()
        self.pace = Pace(name, rules, counters, self.running) if rules.learning else None
        self.limit = Limit.NONE
        self.learned_knee: float | None = None  # For requests of the present mix.
        self.slot_counter = f"slots:{name}"
        self.kv_counter = f"kv:{name}"

        # Placement reads these for every replica, so `take_stock` keeps them ready.
        self.in_flight = 0  # From all gateways.
        self.room_tokens = 0.0  # The largest forecast that fits now.
        self.has_slot = False
        self.crowding = 0.0

        self._counters = counters
        self._eased_from = eased_from
        self._ease = 1.0 if eased_from is None else 0.0
        self._knee: int | None = None
        self._caution = 0.0
        self._observed_at = 0.0
        self._totals: dict[str, int] = {}
        self._tokens_per_event = 1.0
        self._claimed_tokens: dict[Ticket, int] = {}
        self._claimed_total = self._correction_tokens = 0

    @property
    def counters(self) -> list[str]:
        return [self.slot_counter, self.kv_counter, *([self.pace.counter] if self.pace else [])]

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
    def fullness(self) -> float:
        kv = self.forecast_tokens / (self.facts.kv_tokens or math.inf)
        return max(kv, self.in_flight / (self.learned_knee or 1))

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
        if retractions := self._increase("retractions", reading.retractions_total):
            self.retractions += retractions
            self._caution += (1 - self._caution) / 2
        if (hit_tokens := self._increase("hits", reading.prefix_hit_tokens_total)) is not None:
            self.shadow.check(hit_tokens)
        if self.pace:
            self.pace.tick(now)
        self._ease_in(now)
        self.reforecast(now, always=True)

    def claims(self, ticket: Ticket) -> list[Claim]:
        return [
            Hold(self.slot_counter, 1, self._knee),
            Hold(self.kv_counter, self._claim_tokens(ticket), self.facts.kv_tokens),
        ]

    def seat(self, ticket: Ticket, lengths: AnswerLengths, now: float) -> None:
        self.running[ticket] = lengths
        tokens = self._claimed_tokens[ticket] = self._claim_tokens(ticket)
        self._claimed_total += tokens
        ticket.tokens_per_event = round(self._tokens_per_event, 1)
        self.shadow.send(ticket, self.facts.kv_tokens)
        if self.pace:
            self.pace.start(ticket, now)
        self.take_stock()

    def unseat(self, ticket: Ticket, output_tokens: int | None, now: float) -> None:
        del self.running[ticket]
        self._claimed_total -= self._claimed_tokens.pop(ticket)
        if self.pace:
            self.pace.end(ticket, output_tokens, now)
        if output_tokens is not None:
            self._count_events(ticket, output_tokens)
            self.shadow.touch(ticket, self.facts.kv_tokens)
        self.reforecast(now)

    def counters_changed(self, now: float) -> None:
        self.take_stock()
        if self.pace:
            own_tokens = self._claimed_total + self._correction_tokens
            self.pace.note_others(
                self.in_flight - len(self.running), self.forecast_tokens - own_tokens, now
            )

    def reforecast(self, now: float, always: bool = False) -> None:
        """Correct the sum of the running forecasts to their future peak.

        The peak takes a sort, so between readings it is skipped while half the pool is free.
        """
        pool = self.facts.kv_tokens
        if pool and (always or 2 * (self.forecast_tokens - min(0, self._correction_tokens)) > pool):
            self._correct(min(pool, self._peak_tokens()) - self._claimed_total, now)
        elif self._correction_tokens < 0 or not self.running:
            self._correct(0, now)
        self.take_stock()

    def take_stock(self) -> None:
        counters, pool = self._counters, self.facts.kv_tokens
        self.in_flight = counters.held(self.slot_counter)
        self.crowding = (self.in_flight + 1) / (self._knee or self._ease)
        self.has_slot = not self._knee or counters.room(self.slot_counter, self._knee) > 0
        if not (self.has_slot and self.serving):
            self.room_tokens = 0
        elif pool and (room := counters.room(self.kv_counter, pool)) < pool:
            self.room_tokens = room
        else:
            self.room_tokens = math.inf  # A forecast larger than the pool runs alone.

    def _increase(self, name: str, total: int | None) -> int | None:
        """Return how far an engine's counter has moved. One that fell has been restarted."""
        if total is None:
            return None
        before, self._totals[name] = self._totals.get(name, total), total
        return total - before if total >= before else total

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
        sharing = self.shadow.believed and bool(self.reading.prefix_hit_tokens_total)
        return forecast_kv_tokens(self.running, quantile, self.facts.block_tokens, sharing)

    def _count_events(self, ticket: Ticket, output_tokens: int) -> None:
        """Learn how many tokens an event carries: with speculation it is more than one."""
        if (events := ticket.generated_tokens / ticket.tokens_per_event) >= _FEWEST_EVENTS:
            seen = min((output_tokens - ticket.sequences) / events, 2 * self._tokens_per_event)
            self._tokens_per_event = max(1.0, 0.9 * self._tokens_per_event + 0.1 * seen)

    def _correct(self, tokens: int, now: float) -> None:
        if tokens == self._correction_tokens:
            return
        self._correction_tokens = tokens
        if tokens:
            self._counters.resize(self.kv_counter, [Hold(self.kv_counter, tokens)], now)
        else:
            self._counters.release(self.kv_counter)
