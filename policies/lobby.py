"""Everyone who waits: the bounds on them, and who is seated next."""

import math

from policies import budgets
from policies.claims import Counters
from policies.fleet import Fleet
from policies.model import Model
from policies.placement import eligible
from policies.queue import Lane
from policies.refusal import Reason, Refused
from policies.replica import Replica
from policies.rules import Rules
from policies.seating import rank, seat
from policies.ticket import Ticket, Tier


class Lobby:
    def __init__(self, rules: Rules, fleet: Fleet, counters: Counters) -> None:
        self.size = 0
        self.body_bytes = 0
        self.decided: list[Ticket] = []  # Seated or refused, and not yet told.
        self.wake_at = math.inf  # When time alone may have made room.
        self._rules = rules
        self._models = fleet.models
        self._counters = counters
        self.waiting_models: dict[Model, None] = {}  # Pruned by `fill`.
        self._held_lanes: dict[str, dict[Lane, Model]] = {}

    def enter(self, ticket: Ticket) -> None:
        model = self._models[ticket.model]
        model.queue.add(ticket)
        self.waiting_models[model] = None
        ticket.waiting = True
        self.size += 1
        self.body_bytes += ticket.demand.body_bytes

    def leave(self, ticket: Ticket) -> None:
        self._models[ticket.model].queue.remove(ticket)
        ticket.waiting = False
        self.size -= 1
        self.body_bytes -= ticket.demand.body_bytes
        if ticket.principal.max_queued is not None:
            self._counters.release(budgets.place_lease(ticket))

    def refuse(self, ticket: Ticket, reason: Reason, message: str) -> None:
        self.leave(ticket)
        ticket.refusal = Refused(reason, message, self._models[ticket.model].retry_after_s(ticket))
        self.decided.append(ticket)

    def keep_bounds(self, newcomer: Ticket) -> None:
        queue = self._models[newcomer.model].queue
        while newcomer.waiting and (
            len(queue) > self._rules.queue_size or self.body_bytes > self._rules.queue_max_bytes
        ):
            too_many = len(queue) > self._rules.queue_size
            leaver = queue.last_of_longest_lane(newcomer) if too_many else queue.largest()
            self.refuse(leaver, Reason.QUEUE_FULL, "The queue is full.")

    def review(self, ticket: Ticket, now: float) -> None:
        """Refuse a request whose time is up, or that will clearly not get in."""
        model = self._models[ticket.model]
        if now < ticket.deadline:
            model.reorder(ticket, now)
            if model.triage and model.triage.is_hopeless(ticket):
                self.refuse(ticket, Reason.OVERLOADED, "The replicas are overloaded.")
        elif self._own_limit(ticket):
            self.refuse(ticket, Reason.CONCURRENCY_BUDGET, "Your other requests are still running.")
        else:
            self.refuse(ticket, Reason.QUEUE_TIMEOUT, "No replica had room in time.")

    def resume(self, counter: str | None) -> None:
        """Give their turns back to the lanes that this counter held, or that any did."""
        for held_by in list(self._held_lanes) if counter is None else [counter]:
            for lane, model in self._held_lanes.pop(held_by, {}).items():
                model.queue.resume(lane)

    def decide(self, now: float) -> list[Ticket]:
        """Return the tickets whose wait is over, each with a replica or a refusal."""
        self.fill(now)
        decided, self.decided = self.decided, []
        return decided

    def fill(self, now: float) -> None:
        """Seat waiting requests until none fits. Models that share a replica take turns by age."""
        self.wake_at = math.inf
        models = list(self.waiting_models)
        kept: set[Replica] = set()  # For an earlier request of another model.
        passed: list[tuple[Model, Lane]] = []
        heads = self._heads(models, now)
        while heads:
            ticket, model = heads.pop()
            if seat(ticket, model, self._counters, now, kept):
                model.queue.count_admission(ticket)
                self.leave(ticket)
                self.decided.append(ticket)
                heads = self._heads(models, now)
                continue
            if ticket.is_confined and (lane := model.queue.next_lane()):
                model.queue.hold(lane)  # Those behind it may use the other replicas.
                passed.append((model, lane))
                self._wake_soon(now)
                heads = self._heads(models, now)
            else:
                models.remove(model)
                self._wait_at_head(ticket, model, now)
            if heads and ticket.tier is Tier.FIRST:
                kept.update(eligible(ticket, model.serving))
        for model, lane in passed:
            model.queue.resume(lane)
        for model in models:
            self._counters.post(model.turn_counter, None)
            if not model.queue:
                del self.waiting_models[model]

    def _heads(self, models: list[Model], now: float) -> list[tuple[Ticket, Model]]:
        """Return each model's next request, the earliest last."""
        heads = [(head, model) for model in models if (head := self._head(model, now))]
        return sorted(heads, key=lambda pair: rank(pair[0], self._counters))[::-1]

    def _head(self, model: Model, now: float) -> Ticket | None:
        while lane := model.queue.next_lane():
            ticket = lane.tickets[0]
            model.forecast(ticket)
            if model.reorder(ticket, now):
                continue
            if (counter := self._own_limit(ticket)) is None:
                return ticket
            model.queue.hold(lane)
            self._held_lanes.setdefault(counter, {})[lane] = model
        return None

    def _wait_at_head(self, ticket: Ticket, model: Model, now: float) -> None:
        # Other gateways stand back only for a request that nothing may overtake.
        first = ticket.tier is Tier.FIRST and model.serving
        self._counters.post(model.turn_counter, rank(ticket, self._counters) if first else None)
        self._wake_soon(now)

    def _wake_soon(self, now: float) -> None:
        if self._rules.learning:  # Streams bank slack with every step.
            self.wake_at = now + self._rules.time_scale_s / 40

    def _own_limit(self, ticket: Ticket) -> str | None:
        for hold in budgets.running_holds(ticket):
            if hold.limit and hold.amount > self._counters.room(hold.counter, hold.limit):
                return hold.counter
        return None
