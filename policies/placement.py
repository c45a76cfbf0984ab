"""Which replica a request goes to."""

from operator import attrgetter

from policies.replica import Replica
from policies.ticket import Ticket

_crowding = attrgetter("crowding")


def eligible(ticket: Ticket, replicas: list[Replica]) -> list[Replica]:
    """Return the replicas that could serve a request, now or later."""
    if ticket.tried or ticket.only_replica:
        replicas = [
            replica
            for replica in replicas
            if replica not in ticket.tried and ticket.only_replica in (None, replica.name)
        ]
    return replicas


def with_room(ticket: Ticket, replicas: list[Replica]) -> list[Replica]:
    """Return the replicas that have room now, the best first."""
    tokens = ticket.kv_tokens
    roomy = [replica for replica in eligible(ticket, replicas) if replica.room_tokens >= tokens]
    roomy.sort(key=_crowding)
    return roomy
