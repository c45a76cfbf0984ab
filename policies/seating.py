"""Putting a request on a replica, and taking it off again."""

from policies import budgets
from policies.claims import Claim, Counters, Turn
from policies.limit import Limit
from policies.model import Model
from policies.placement import offers
from policies.principal import ServiceClass
from policies.ticket import Ticket

_RANK_STEP_S = 1e8  # Longer than any wait, so that tier and class come before age.


def rank(ticket: Ticket, counters: Counters) -> float:
    """Return a request's place in the order across models and gateways."""
    steps = 2 * ticket.tier + (ticket.service_class is ServiceClass.BATCH)
    return counters.epoch_s + ticket.arrived_at + steps * _RANK_STEP_S


def seat(ticket: Ticket, model: Model, counters: Counters, now: float) -> bool:
    """Seat a request on the best replica that can take it now, or note why none can."""
    shared: list[Claim] = [Turn(model.turn_counter, rank(ticket, counters))]
    shared += budgets.running_holds(ticket)
    for _, _, replica, cached_tokens in offers(ticket, model.serving):
        if replica.pace:
            replica.limit = replica.pace.obstacle(ticket, cached_tokens, now)
            if model.triage and model.triage.yields(ticket, replica):
                replica.limit = Limit.TIME_PER_TOKEN
            if replica.limit is not Limit.NONE:
                continue
        if counters.take(ticket.id, replica.claims(ticket) + shared, now) is None:
            ticket.replica, ticket.cached_tokens = replica, cached_tokens
            replica.seat(ticket, model.lengths, now)
            if model.triage:
                model.triage.count_admission()
            return True
    for replica in model.serving:
        if replica.room_tokens < ticket.kv_tokens:
            replica.limit = Limit.KV_POOL if replica.has_slot else Limit.KNEE
    return False


def unseat(ticket: Ticket, output_tokens: int | None, counters: Counters, now: float) -> None:
    """Give the seat back. `output_tokens` is None unless the request completed."""
    if replica := ticket.replica:
        ticket.replica = None
        counters.release(ticket.id)
        replica.unseat(ticket, output_tokens, now)
