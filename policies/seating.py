"""Putting a request on a replica, and taking it off again."""

from collections.abc import Container

from policies import budgets
from policies.claims import Claim, Counters, Turn
from policies.limit import Limit
from policies.model import Model
from policies.principal import ServiceClass
from policies.replica import Replica
from policies.ticket import Ticket

_RANK_STEP_S = 1e8  # Longer than any wait, so that tier and class come before age.


def rank(ticket: Ticket, counters: Counters) -> float:
    """Return a request's place in the order across models and gateways."""
    steps = 2 * ticket.tier + (ticket.service_class is ServiceClass.BATCH)
    return counters.epoch_s + ticket.arrived_at + steps * _RANK_STEP_S


def seat(
    ticket: Ticket, model: Model, counters: Counters, now: float, kept: Container[Replica] = ()
) -> bool:
    """Seat a request on the best replica that can take it now, other than those `kept`."""
    shared: list[Claim] = [Turn(model.turn_counter, rank(ticket, counters))]
    shared += budgets.running_holds(ticket, counters, now)
    for _, replica, cached_tokens in model.placement.offers(ticket):
        if replica in kept:
            continue
        if replica.pace:
            replica.obstacle = replica.pace.obstacle(ticket, cached_tokens, now)
            if model.triage and model.triage.yields(ticket, replica):
                replica.obstacle = Limit.FAIR_SHARE
            if replica.obstacle is not Limit.NONE:
                continue
        if counters.take(ticket.id, replica.claims(ticket) + shared, now) is None:
            ticket.replica, ticket.cached_tokens = replica, cached_tokens
            replica.seat(ticket, model.lengths(ticket), now)
            model.placement.note(ticket, replica)
            if model.triage:
                model.triage.count_admission()
            return True
    return False


def unseat(ticket: Ticket, output_tokens: int | None, counters: Counters, now: float) -> None:
    """Give the seat back. `output_tokens` is None unless the request completed."""
    if replica := ticket.replica:
        ticket.replica = None
        counters.release(ticket.id)
        replica.unseat(ticket, output_tokens, now)
