"""Putting a request on a replica, and taking it off again."""

from collections.abc import Collection

from policies import budgets
from policies.claims import Counters, Turn
from policies.model import Model
from policies.principal import ServiceClass
from policies.replica import Replica
from policies.slo import Slo
from policies.ticket import Ticket

_RANK_STEP_S = 1e8  # Longer than any wait, so that tier and class come before age.


def rank(ticket: Ticket, counters: Counters) -> float:
    """Return a request's place in the order across models and gateways."""
    steps = 2 * ticket.tier + (ticket.service_class is ServiceClass.BATCH)
    return counters.epoch_s + ticket.arrived_at + steps * _RANK_STEP_S


def seat(
    ticket: Ticket,
    model: Model,
    slo: Slo,
    counters: Counters,
    now: float,
    kept: Collection[Replica] = (),
) -> bool:
    """Seat a request on the best replica that can take it now, other than those `kept`."""
    offers = model.placement.offers(ticket)
    if kept:
        offers = [offer for offer in offers if offer.replica not in kept]
    for _, replica, cached_tokens in slo.choose(ticket, offers, now):
        claims = [*replica.claims(ticket), Turn(model.turn_counter, rank(ticket, counters))]
        claims += budgets.running_holds(ticket, counters, now)
        if counters.take(ticket.id, claims, now) is None:
            ticket.replica, ticket.cached_tokens = replica, cached_tokens
            replica.seat(ticket, now)
            model.placement.note(ticket, replica)
            slo.start(ticket, replica, now)
            return True
    return False


def unseat(
    ticket: Ticket, output_tokens: int | None, slo: Slo, counters: Counters, now: float
) -> None:
    """Give the seat back. `output_tokens` is None unless the request completed."""
    if replica := ticket.replica:
        ticket.replica = None
        counters.release(ticket.id)
        replica.unseat(ticket, output_tokens, now)
        slo.stop(ticket, replica, output_tokens, now)
