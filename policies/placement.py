"""Which replica a request goes to."""

from operator import attrgetter
from typing import NamedTuple

from policies.replica import Replica
from policies.ticket import Ticket

_CONSIDERED = 6
_CACHED_TOKEN_COST = 1 / 8  # Above zero, so that one popular prompt spreads to other replicas.
_crowding = attrgetter("crowding")


class Offer(NamedTuple):
    score: float
    order: int
    replica: Replica
    cached_tokens: int


def eligible(ticket: Ticket, replicas: list[Replica]) -> list[Replica]:
    """Return the replicas that could serve a request, now or later."""
    if ticket.tried or ticket.only_replica:
        replicas = [
            replica
            for replica in replicas
            if replica not in ticket.tried and ticket.only_replica in (None, replica.name)
        ]
    return replicas


def offers(ticket: Ticket, replicas: list[Replica]) -> list[Offer]:
    """Return replicas that have room now, by prompt tokens to read times streams that it stalls."""
    tokens = ticket.kv_tokens
    roomy = [replica for replica in eligible(ticket, replicas) if replica.room_tokens >= tokens]
    roomy.sort(key=_crowding)
    if len(roomy) > _CONSIDERED:
        roomy = roomy[:_CONSIDERED] + _holders(ticket, roomy[_CONSIDERED:])[:2]
    found = []
    for order, replica in enumerate(roomy):
        cached = replica.shadow.cached_tokens(ticket)
        cost = ticket.prompt_tokens - cached * (1 - _CACHED_TOKEN_COST)
        found.append(Offer(cost * replica.crowding, order, replica, cached))
    found.sort()
    return found


def best_cached_tokens(ticket: Ticket, replicas: list[Replica]) -> int:
    holders = _holders(ticket, replicas)
    return holders[0].shadow.cached_tokens(ticket) if holders else 0


def _holders(ticket: Ticket, replicas: list[Replica]) -> list[Replica]:
    """Return those that hold the longest part of the prompt, if any holds its first block."""
    prefix = ticket.demand.prefix
    low, high, probe = 0, len(prefix), 0
    while low < high:
        block = prefix[probe]
        if deeper := [replica for replica in replicas if block in replica.shadow.blocks]:
            replicas, low = deeper, probe + 1
        else:
            high = probe
        probe = (low + high) // 2
    return replicas if low else []
