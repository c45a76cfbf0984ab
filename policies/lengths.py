"""How long answers turn out, as a share of the limit that their callers set."""

import math
from bisect import bisect_right
from statistics import fmean

from policies.habits import Habits
from policies.ticket import Ticket

_COMMON_ANSWER_TOKENS = 128


class AnswerLengths:
    """The lengths that one request's answers may have, going by its principal's latest.

    Those are kept apart by the size of their limit: asking for 4,096 tokens and using 200 says
    nothing of a request for 128. They start as answers that ran to their limit, so the first to
    finish, which are the shortest, cannot mislead.
    """

    __slots__ = ("_shares",)

    def __init__(self, ticket: Ticket, habits: Habits) -> None:
        self._shares = habits.of(ticket.limit_tokens.bit_length(), 1.0)

    def expect(self, ticket: Ticket, quantile: float, generated: int = 0) -> int:
        """Return a quantile of one sequence's whole length, given what it has generated."""
        limit = ticket.limit_tokens
        if not limit:
            return 0
        if generated >= limit:
            return _past_every_precedent(ticket, generated, quantile)
        if ticket.demand.forced:
            return limit
        ranked = self._shares.ranked
        outlived = bisect_right(ranked, generated / limit) if generated else 0
        if outlived == len(ranked):
            return _past_every_precedent(ticket, generated, quantile)
        return math.ceil(limit * ranked[outlived + int(quantile * (len(ranked) - outlived))])

    def mean(self, ticket: Ticket) -> float:
        """Return one sequence's mean length. Unlike a forecast, it has no caution in it."""
        limit, shares = ticket.limit_tokens, self._shares
        if ticket.demand.forced:
            return limit
        if not shares.seen:
            return min(limit, _COMMON_ANSWER_TOKENS)
        return limit * fmean(shares.ranked[: shares.seen])

    def learn(self, ticket: Ticket, output_tokens: int) -> None:
        if ticket.limit_tokens and not ticket.demand.forced:
            self._shares.add(min(1.0, output_tokens / (ticket.sequences * ticket.limit_tokens)))


def _past_every_precedent(ticket: Ticket, generated: int, quantile: float) -> int:
    length = math.ceil(generated * (1 + quantile / 2))
    return max(generated, min(length, ticket.demand.max_new_tokens or length))
