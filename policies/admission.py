"""A request's way through the gateway: charged, queued, seated on a replica, settled.

Events come in as method calls. After each, `lobby.decide` says whose wait is over.
"""

from collections.abc import Collection
from itertools import count

from policies import budgets
from policies.claims import Counters, Denial
from policies.fleet import NO_REPLICA_RETRY_S, Fleet
from policies.lobby import Lobby
from policies.placement import eligible
from policies.refusal import Reason, Refused
from policies.replica import Reading
from policies.rules import Rules
from policies.seating import seat, unseat
from policies.ticket import Outcome, Ticket, Usage

_SHUTTING_DOWN = "This gateway is shutting down."


class Admission:
    def __init__(self, rules: Rules, counters: Counters) -> None:
        self.rules = rules
        self.fleet = Fleet(rules, counters)
        self.lobby = Lobby(rules, self.fleet, counters)
        self.draining = False
        self._counters = counters
        self._numbers = count()

    def arrive(self, ticket: Ticket, now: float) -> None:
        """Charge a new request and seat it or queue it. Raises `Refused`."""
        ticket.number = next(self._numbers)
        ticket.arrived_at = now
        ticket.review_at = ticket.deadline = now + self.rules.max_age_s(ticket.service_class)
        if self.draining:
            raise Refused(Reason.DRAINING, _SHUTTING_DOWN, 1.0)
        model = self.fleet.model_for(ticket.demand.model, ticket.principal)
        model.size(ticket)
        budgets.refuse_if_never_within(ticket)
        if ticket.principal.has_budget:
            lease, spends = budgets.budget_lease(ticket), budgets.reservation(ticket)
            if denial := self._counters.take(lease, spends, now):
                raise self.budget_refusal(ticket, denial)
        model.arrive(ticket, now)
        if self.lobby.size or not seat(ticket, model, self._counters, now):
            self._queue(ticket, now)

    def requeue(self, ticket: Ticket, now: float, elsewhere: bool) -> None:
        """Give a seated ticket its old place back: another gateway or a failure took the seat."""
        if ticket.replica:
            ticket.replica.shadow.take_back(ticket)
            if elsewhere:
                ticket.tried += (ticket.replica,)
        self._unseat(ticket, None, now)
        ticket.admitted_at = None
        if elsewhere and not eligible(ticket, self.fleet.models[ticket.model].serving):
            raise Refused(Reason.NO_REPLICA, "No replica could be reached.", NO_REPLICA_RETRY_S)
        self.lobby.enter(ticket)

    def refuse_all(self) -> None:
        for model in self.fleet.models.values():
            for lane in list(model.queue.lanes.values()):
                for ticket in lane.tickets[::-1]:
                    self.lobby.refuse(ticket, Reason.DRAINING, _SHUTTING_DOWN)

    def budget_refusal(self, ticket: Ticket, denial: Denial) -> Refused:
        return budgets.refusal(denial, self.fleet.models[ticket.model].retry_after_s(ticket))

    def first_token(self, ticket: Ticket, now: float) -> None:
        ticket.first_token_at = now
        if ticket.replica:
            ticket.replica.first_token(ticket, now, awaited=self.lobby.size > 0)

    def finish(self, ticket: Ticket, outcome: Outcome, usage: Usage | None, now: float) -> None:
        """Free whatever the ticket holds, and charge what it used. Only the first call counts."""
        if ticket.outcome is not None:
            return
        ticket.outcome = outcome
        if ticket.waiting:
            self.lobby.leave(ticket)
        used = output_tokens = None
        if ticket.admitted_at is not None:
            model = self.fleet.models[ticket.model]
            used = ticket.charged = model.account(ticket, usage, now - ticket.admitted_at)
            if outcome is Outcome.COMPLETED:
                output_tokens = used.output_tokens
        self._unseat(ticket, output_tokens, now)
        if ticket.principal.has_budget:
            lease = budgets.budget_lease(ticket)
            self._counters.resize(
                lease, budgets.charge(ticket.principal, used) if used else [], now
            )
            self._counters.release(lease)

    def observe(self, name: str, reading: Reading, now: float) -> None:
        replica = self.fleet.replicas[name]
        replica.observe(reading, now)
        for model_name in replica.facts.models:
            model = self.fleet.models[model_name]
            if model.triage:
                model.triage.weigh(now)

    def counters_changed(self, counters: Collection[str] | None, now: float) -> None:
        by_counter = self.fleet.by_counter
        changed = by_counter if counters is None else filter(by_counter.__contains__, counters)
        for replica in dict.fromkeys(by_counter[counter] for counter in changed):
            replica.counters_changed(now)
        for counter in [None] if counters is None else counters:
            self.lobby.resume(counter)

    def _queue(self, ticket: Ticket, now: float) -> None:
        lobby = self.lobby
        lobby.enter(ticket)
        lobby.fill(now)
        if ticket.waiting:
            lobby.review(ticket, now)
        if (
            ticket.waiting
            and (holds := budgets.waiting_holds(ticket.principal))
            and (denial := self._counters.take(budgets.place_lease(ticket), holds, now))
        ):
            raise self.budget_refusal(ticket, denial)
        lobby.keep_bounds(ticket)

    def _unseat(self, ticket: Ticket, output_tokens: int | None, now: float) -> None:
        unseat(ticket, output_tokens, self._counters, now)
        for hold in budgets.running_holds(ticket):
            self.lobby.resume(hold.counter)
