"""How long answers turn out, as a share of the limit that their callers set."""

import math
from bisect import bisect_right, insort
from collections import defaultdict, deque

from policies.ticket import Ticket

_REMEMBERED = 128
_COLD_ANSWERS = 8
_COMMON_ANSWER_TOKENS = 128


class _Shares:
    """The latest shares, in order of arrival and of size.

    It starts as answers that ran to their limit, and real ones push those out. So the ratio is 1
    at a cold start, and the first to finish, which are the shortest, cannot mislead it.
    """

    def __init__(self) -> None:
        self.ranked = [1.0] * _COLD_ANSWERS
        self._latest = deque(self.ranked)
        self.seen = 0
        self.mean = 0.0  # Of real answers alone.

    def add(self, share: float) -> None:
        self.seen += 1
        self.mean += (share - self.mean) / min(self.seen, _REMEMBERED)
        displaces_cold = self.seen <= 2 * _COLD_ANSWERS and self.seen % 2 == 0
        if displaces_cold or len(self._latest) == _REMEMBERED:
            del self.ranked[bisect_right(self.ranked, self._latest.popleft()) - 1]
        self._latest.append(share)
        insort(self.ranked, share)


class AnswerLengths:
    """One model's answers, kept apart by the size of their limit.

    Callers who ask for 4,096 tokens and use 200 thus say nothing of those who ask for 128.
    """

    def __init__(self) -> None:
        self._by_limit: defaultdict[int, _Shares] = defaultdict(_Shares)

    def expect(self, ticket: Ticket, quantile: float, generated: int = 0) -> int:
        """Return a quantile of one sequence's whole length, given what it has generated."""
        limit = ticket.limit_tokens
        if not limit:
            return 0
        if generated >= limit:
            return _past_every_precedent(ticket, generated, quantile)
        if ticket.demand.forced:
            return limit
        ranked = self._by_limit[limit.bit_length()].ranked
        outlived = bisect_right(ranked, generated / limit) if generated else 0
        if outlived == len(ranked):
            return _past_every_precedent(ticket, generated, quantile)
        return math.ceil(limit * ranked[outlived + int(quantile * (len(ranked) - outlived))])

    def mean(self, ticket: Ticket) -> float:
        """Return one sequence's mean length. Unlike a forecast, it has no caution in it."""
        limit = ticket.limit_tokens
        if ticket.demand.forced:
            return limit
        shares = self._by_limit[limit.bit_length()]
        return limit * shares.mean if shares.seen else min(limit, _COMMON_ANSWER_TOKENS)

    def learn(self, ticket: Ticket, output_tokens: int) -> None:
        if ticket.limit_tokens and not ticket.demand.forced:
            share = output_tokens / (ticket.sequences * ticket.limit_tokens)
            self._by_limit[ticket.limit_tokens.bit_length()].add(min(1.0, share))


def _past_every_precedent(ticket: Ticket, generated: int, quantile: float) -> int:
    length = math.ceil(generated * (1 + quantile / 2))
    return max(generated, min(length, ticket.demand.max_new_tokens or length))
