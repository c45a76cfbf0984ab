"""A request's way through the gateway: charged, queued, seated on a replica, settled.

Events come in as method calls. `decide` then returns the waiting tickets whose wait is over,
each with a replica or a refusal.
"""

from collections.abc import Collection
from itertools import count

from policies import budgets
from policies.claims import Claim, Counters, Denial, Turn
from policies.fleet import NO_REPLICA_RETRY_S, Fleet
from policies.model import Model
from policies.placement import eligible, with_room
from policies.principal import ServiceClass
from policies.queue import Lane
from policies.refusal import Reason, Refused
from policies.replica import Limit
from policies.rules import Rules
from policies.ticket import Outcome, Ticket, Usage

_BATCH_RANK_S = 1e9  # Puts batch behind interactive in the order across gateways.


def budget_lease(ticket: Ticket) -> str:
    return ticket.id + "/budget"


def place_lease(ticket: Ticket) -> str:
    return ticket.id + "/place"


class Admission:
    def __init__(self, rules: Rules, counters: Counters) -> None:
        self.rules = rules
        self.fleet = Fleet(rules, counters)
        self.draining = False
        self.waiting = 0
        self.waiting_bytes = 0
        self._counters = counters
        self._numbers = count()
        self._held_lanes: dict[str, dict[Lane, Model]] = {}
        self._posted: set[Model] = set()
        self._decided: list[Ticket] = []

    def arrive(self, ticket: Ticket, now: float) -> None:
        """Charge a new request and seat it or queue it. Raises `Refused`."""
        ticket.number = next(self._numbers)
        ticket.arrived_at = now
        if self.draining:
            raise Refused(Reason.DRAINING, "This gateway is shutting down.", 1.0)
        model = self.fleet.model_for(ticket.demand.model, ticket.principal)
        ticket.model = model.name
        model.size(ticket)
        batch = ticket.service_class is ServiceClass.BATCH
        ticket.deadline = now + (
            self.rules.batch_max_age_s if batch else self.rules.queue_max_age_s
        )
        if (spends := budgets.reservation(ticket)) and (
            denial := self._counters.take(budget_lease(ticket), spends, now)
        ):
            raise self.budget_refusal(ticket, denial)
        if not self.waiting and self._seat(ticket, model, now):
            return
        self._enqueue(ticket)
        self._fill(now)
        if ticket.waiting:
            self._keep_bounds(ticket, model, now)

    def requeue(self, ticket: Ticket, now: float, elsewhere: bool) -> None:
        """Give a seated ticket its old place back: another gateway or a failure took the seat."""
        if (replica := ticket.replica) is not None:
            self._unseat(ticket, now)
            ticket.tried += (replica,) * elsewhere
        if elsewhere and not eligible(ticket, self.fleet.models[ticket.model].serving):
            raise Refused(Reason.NO_REPLICA, "No replica could be reached.", NO_REPLICA_RETRY_S)
        self._enqueue(ticket)

    def expire(self, ticket: Ticket) -> None:
        if not ticket.waiting:
            return
        if self._own_limit(ticket):
            self._refuse(
                ticket, Reason.CONCURRENCY_BUDGET, "Your other requests are still running."
            )
        else:
            self._refuse(ticket, Reason.QUEUE_TIMEOUT, "No replica had room in time.")

    def refuse_all(self) -> None:
        for model in self.fleet.models.values():
            for lane in list(model.queue.lanes.values()):
                for ticket in lane.tickets[::-1]:
                    self._refuse(ticket, Reason.DRAINING, "This gateway is shutting down.")

    def budget_refusal(self, ticket: Ticket, denial: Denial) -> Refused:
        return budgets.refusal(denial, self.fleet.models[ticket.model].retry_after_s(ticket))

    def first_token(self, ticket: Ticket, now: float) -> None:
        ticket.first_token_at = now
        if self.waiting and ticket.replica:
            ticket.replica.reforecast(now)

    def finish(self, ticket: Ticket, outcome: Outcome, usage: Usage | None, now: float) -> None:
        """Free whatever the ticket holds, and charge what it used. Only the first call counts."""
        if ticket.outcome is not None:
            return
        ticket.outcome = outcome
        if ticket.waiting:
            self._dequeue(ticket)
        if ticket.replica is not None:
            self._unseat(ticket, now)
        spends = []
        if ticket.admitted_at is not None and outcome is not Outcome.REFUSED:
            used = ticket.charged = self._account(ticket, outcome, usage, now - ticket.admitted_at)
            spends = budgets.charge(ticket.principal, used.prompt_tokens + used.output_tokens)
        if spends or budgets.charge(ticket.principal, 0):
            self._counters.resize(budget_lease(ticket), spends, now)
            self._counters.release(budget_lease(ticket))

    def counters_changed(self, counters: Collection[str] | None) -> None:
        by_counter = self.fleet.by_counter
        for counter in [*by_counter, *self._held_lanes] if counters is None else counters:
            if replica := by_counter.get(counter):
                replica.take_stock()
            self._resume(counter)

    def decide(self, now: float) -> list[Ticket]:
        if self.waiting or self._posted:
            self._fill(now)
        decided, self._decided = self._decided, []
        return decided

    def _fill(self, now: float) -> None:
        """Seat waiting requests until none fits. Models that share a replica take turns by age."""
        models = [each for each in self.fleet.models.values() if each.queue or each in self._posted]
        while heads := [(head, model) for model in models if (head := self._head(model))]:
            ticket, model = min(heads, key=lambda pair: self._rank(pair[0]))
            if self._seat(ticket, model, now):
                model.queue.count_admission(ticket)
                self._dequeue(ticket)
                self._decided.append(ticket)
            else:
                models.remove(model)
                self._post(model, self._rank(ticket) if model.serving else None)
        for model in models:
            self._post(model, None)

    def _head(self, model: Model) -> Ticket | None:
        while lane := model.queue.next_lane():
            ticket = lane.tickets[0]
            model.forecast(ticket)
            counter = self._own_limit(ticket)
            if counter is None:
                return ticket
            model.queue.hold(lane)
            self._held_lanes.setdefault(counter, {})[lane] = model
        return None

    def _own_limit(self, ticket: Ticket) -> str | None:
        for hold in budgets.running_holds(ticket):
            if hold.limit and hold.amount > self._counters.room(hold.counter, hold.limit):
                return hold.counter
        return None

    def _resume(self, counter: str) -> None:
        for lane, model in self._held_lanes.pop(counter, {}).items():
            model.queue.resume(lane)

    def _rank(self, ticket: Ticket) -> float:
        batch = ticket.service_class is ServiceClass.BATCH
        return self._counters.epoch_s + ticket.arrived_at + batch * _BATCH_RANK_S

    def _post(self, model: Model, rank: float | None) -> None:
        self._counters.post(model.turn_counter, rank)
        if rank is None:
            self._posted.discard(model)
            for replica in model.replicas:
                replica.limit = Limit.NONE
        else:
            self._posted.add(model)

    def _seat(self, ticket: Ticket, model: Model, now: float) -> bool:
        shared: list[Claim] = [
            Turn(model.turn_counter, self._rank(ticket)),
            *budgets.running_holds(ticket),
        ]
        for replica in with_room(ticket, model.serving):
            if self._counters.take(ticket.id, replica.claims(ticket) + shared, now) is None:
                ticket.replica = replica
                replica.seat(ticket, model.lengths)
                return True
        for replica in model.serving:
            replica.limit = Limit.KV_POOL if replica.room_tokens else Limit.KNEE
        return False

    def _unseat(self, ticket: Ticket, now: float) -> None:
        replica, ticket.replica = ticket.replica, None
        assert replica is not None
        self._counters.release(ticket.id)
        replica.unseat(ticket, now)
        if self._held_lanes:
            for hold in budgets.running_holds(ticket):
                self._resume(hold.counter)

    def _account(
        self, ticket: Ticket, outcome: Outcome, usage: Usage | None, run_s: float
    ) -> Usage:
        model = self.fleet.models[ticket.model]
        used = usage or model.guess_usage(ticket, outcome, run_s)
        if outcome is Outcome.COMPLETED:
            model.learn(ticket, used, usage is not None, run_s)
        model.queue.count_service(
            ticket,
            used.prompt_tokens - ticket.prompt_tokens,
            used.output_tokens - ticket.output_tokens * ticket.sequences,
        )
        return used

    def _keep_bounds(self, ticket: Ticket, model: Model, now: float) -> None:
        if (holds := budgets.waiting_holds(ticket.principal)) and (
            denial := self._counters.take(place_lease(ticket), holds, now)
        ):
            raise self.budget_refusal(ticket, denial)
        while ticket.waiting and (
            len(model.queue) > self.rules.queue_size
            or self.waiting_bytes > self.rules.queue_max_bytes
        ):
            leaver = model.queue.newest_of_longest_lane(ticket)
            self._refuse(leaver, Reason.QUEUE_FULL, "The queue is full.")

    def _refuse(self, ticket: Ticket, reason: Reason, message: str) -> None:
        self._dequeue(ticket)
        retry_after_s = self.fleet.models[ticket.model].retry_after_s(ticket)
        ticket.refusal = Refused(reason, message, retry_after_s)
        self._decided.append(ticket)

    def _enqueue(self, ticket: Ticket) -> None:
        self.fleet.models[ticket.model].queue.add(ticket)
        ticket.waiting = True
        self.waiting += 1
        self.waiting_bytes += ticket.demand.body_bytes

    def _dequeue(self, ticket: Ticket) -> None:
        self.fleet.models[ticket.model].queue.remove(ticket)
        ticket.waiting = False
        self.waiting -= 1
        self.waiting_bytes -= ticket.demand.body_bytes
        if ticket.principal.max_queued is not None:
            self._counters.release(place_lease(ticket))
