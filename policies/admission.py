"""A request's way through the gateway: charged, queued, seated on a replica, settled.

Events come in as method calls. After each, `lobby.decide` says whose wait is over.
"""

from collections.abc import Collection
from itertools import count

from policies import budgets
from policies.claims import Counters, Denial, Spend
from policies.fleet import NO_REPLICA_RETRY_S, Fleet
from policies.lobby import Lobby
from policies.placement import eligible
from policies.refusal import Reason, Refused
from policies.replica import Reading
from policies.rules import Rules
from policies.seating import seat, unseat
from policies.slo.expected_harm import ExpectedHarm
from policies.ticket import Outcome, Ticket, Usage

_SHUTTING_DOWN = "This gateway is shutting down."


class Admission:
    def __init__(self, rules: Rules, counters: Counters, is_shared: bool = False) -> None:
        self.is_learning = False  # From the first request that has a target.
        self._is_shared = is_shared
        self.rules = rules
        self.fleet = Fleet(rules, counters)
        self.lobby = Lobby(rules, self.fleet, counters)
        self.draining = False
        self._counters = counters
        self._numbers = count()

    def arrive(self, ticket: Ticket, now: float) -> None:
        """Charge a new request and seat it or queue it. Raises `Refused`.

        One for a model that a loading replica may yet list waits uncharged, and arrives again.
        """
        if not ticket.deadline:
            ticket.number = next(self._numbers)
            ticket.arrived_at = now
            ticket.review_at = ticket.deadline = now + self.rules.max_age_s(ticket.service_class)
        if self.draining:
            raise Refused(Reason.DRAINING, _SHUTTING_DOWN, 1.0)
        model = self.fleet.model_for(ticket.demand.model, ticket.principal)
        if model is not self.fleet.unknown_model:
            model.size(ticket)
            self._charge(ticket, now)
            if not self.is_learning and (model.by_goodput or any(ticket.targets)):
                self.is_learning, self.lobby.slo = (
                    True,
                    ExpectedHarm(self._counters, self._is_shared),
                )
            self.lobby.slo.arrive(ticket, model, now)
            ticket.tier, ticket.cost = self.lobby.slo.standing(ticket, model, now)
        if self.lobby.size or not seat(ticket, model, self.lobby.slo, self._counters, now):
            self._queue(ticket, now)

    def requeue(self, ticket: Ticket, now: float, elsewhere: bool) -> None:
        """Give a seated ticket its old place back: another gateway or a failure took the seat."""
        if ticket.replica and elsewhere:
            ticket.tried += (ticket.replica,)
        self._unseat(ticket, None, now)
        ticket.admitted_at = None
        serving = self.fleet.models[ticket.model].serving
        if not serving:
            ticket.tried = ()  # It waits for whichever comes back.
        elif elsewhere and not eligible(ticket, serving):
            raise Refused(Reason.NO_REPLICA, "No replica could be reached.", NO_REPLICA_RETRY_S)
        self.lobby.enter(ticket)

    def refuse_all(self, now: float) -> None:
        for model in self.lobby.waiting_models:
            for ticket in list(model.queue)[::-1]:
                self.lobby.refuse(ticket, Reason.DRAINING, _SHUTTING_DOWN, now)

    def budget_refusal(self, ticket: Ticket, denial: Denial, now: float) -> Refused:
        is_spend = isinstance(denial.claim, Spend)
        drain_s = 0 if is_spend else self.fleet.model_of(ticket).retry_after_s(ticket, now)
        return budgets.refusal(denial, drain_s)

    def first_token(self, ticket: Ticket, now: float) -> None:
        ticket.first_token_at = now
        if ticket.replica:
            self.lobby.slo.first_token(ticket, ticket.replica, now)
            ticket.replica.first_token(now)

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
        self.lobby.slo.finish(ticket)
        if ticket.principal.has_budget:
            lease = budgets.budget_lease(ticket)
            self._counters.resize(
                lease, budgets.charge(ticket.principal, used) if used else [], now
            )
            self._counters.release(lease)

    def observe(self, name: str, reading: Reading, now: float) -> None:
        replica = self.fleet.replicas[name]
        replica.observe(reading, now)
        self.lobby.slo.observe(
            replica, map(self.fleet.models.__getitem__, replica.facts.models), now
        )

    def counters_changed(self, counters: Collection[str] | None, now: float) -> None:
        by_counter = self.fleet.by_counter
        changed = by_counter if counters is None else filter(by_counter.__contains__, counters)
        for replica in dict.fromkeys(by_counter[counter] for counter in changed):
            replica.counters_changed(now)
        self.lobby.slo.counters_changed(counters, now)
        for counter in [None] if counters is None else counters:
            self.lobby.resume(counter)

    def _charge(self, ticket: Ticket, now: float) -> None:
        budgets.refuse_if_never_within(ticket)
        if ticket.principal.has_budget:
            ticket.reserved_tokens = budgets.tokens_to_reserve(ticket)
            lease, spends = budgets.budget_lease(ticket), budgets.reservation(ticket)
            if denial := self._counters.take(lease, spends, now):
                raise self.budget_refusal(ticket, denial, now)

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
            raise self.budget_refusal(ticket, denial, now)
        lobby.keep_bounds(ticket, now)

    def _unseat(self, ticket: Ticket, output_tokens: int | None, now: float) -> None:
        unseat(ticket, output_tokens, self.lobby.slo, self._counters, now)
        if self.lobby.size:
            for counter in budgets.running_counters(ticket.principal):
                self.lobby.resume(counter)
