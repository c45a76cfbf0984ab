"""This gateway's part of a replica's KV pool.

Each request's lease holds its whole forecast. One more lease corrects their sum to the future
peak, which is mostly lower, and higher when answers outlive their forecasts.
"""

import math

from policies.claims import Counters, Hold, hold_alone
from policies.forecast import forecast_kv_tokens
from policies.lengths import AnswerLengths
from policies.ticket import Ticket

_CAUTION_HALF_LIFE_S = 60.0


class Pool:
    def __init__(self, name: str, counters: Counters, running: dict[Ticket, AnswerLengths]) -> None:
        self.counter = f"kv:{name}"
        self.tokens: int | None = None
        self.block_tokens = 1
        self.shares_prefixes = False
        self._counters = counters
        self._running = running
        self._claimed: dict[Ticket, int] = {}
        self._claimed_tokens = self._correction_tokens = 0
        self._caution = self._caution_at = 0.0

    @property
    def own_tokens(self) -> int:
        return self._claimed_tokens + self._correction_tokens

    @property
    def room_tokens(self) -> float:
        """Return the largest forecast that fits. One larger than the pool runs alone."""
        if self.tokens and (room := self._counters.room(self.counter, self.tokens)) < self.tokens:
            return room
        return math.inf

    def claim(self, ticket: Ticket) -> Hold:
        tokens = ticket.kv_tokens + ticket.sequences * (self.block_tokens - 1)
        return Hold(self.counter, min(tokens, self.tokens or tokens), self.tokens)

    def add(self, ticket: Ticket) -> None:
        tokens = self._claimed[ticket] = self.claim(ticket).amount
        self._claimed_tokens += tokens

    def remove(self, ticket: Ticket, now: float) -> None:
        self._claimed_tokens -= self._claimed.pop(ticket)
        self.reforecast(now)

    def note_retractions(self, retractions: int, now: float) -> None:
        """Plan for longer answers after a retraction, and relax as time passes without one."""
        self._caution *= 0.5 ** ((now - self._caution_at) / _CAUTION_HALF_LIFE_S)
        self._caution_at = now
        if retractions:
            self._caution += (1 - self._caution) / 2

    def reforecast(self, now: float, always: bool = False) -> None:
        """The peak takes a sort, so between readings it is skipped while half the pool is free."""
        uncorrected = self._counters.held(self.counter) - min(0, self._correction_tokens)
        if self.tokens and (always or 2 * uncorrected > self.tokens):
            quantile = 0.5 + 0.49 * self._caution
            peak = forecast_kv_tokens(
                self._running, quantile, self.block_tokens, self.shares_prefixes
            )
            self._correct(min(self.tokens, peak) - self._claimed_tokens, now)
        elif self._correction_tokens < 0 or not self._running:
            self._correct(0, now)

    def _correct(self, tokens: int, now: float) -> None:
        if tokens != self._correction_tokens:
            self._correction_tokens = tokens
            hold_alone(self._counters, self.counter, tokens, now)
