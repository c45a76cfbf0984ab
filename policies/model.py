"""One served model: its replicas, its queue, and what its traffic has taught."""

import math

from policies.habits import HabitsByPrincipal
from policies.lengths import AnswerLengths, ForcedLength
from policies.limit import Limit
from policies.placement import Placement
from policies.prompts import estimate_prompt, learn_prompt
from policies.queue import Queue
from policies.refusal import Reason, Refused
from policies.replica import Replica
from policies.retry import Departures
from policies.rules import Order, Rules
from policies.targets import NO_TARGETS
from policies.ticket import Outcome, Ticket, Usage

NO_REPLICA_RETRY_S = 2.0

_FEWEST_EVENTS = 8
_PER_EVENT = "tokens per event", 1.0
_PER_SECOND = "tokens per second", 50.0


class Model:
    def __init__(self, name: str, rules: Rules) -> None:
        self.name = name
        self.queue = Queue(fair=rules.order is not Order.FCFS)
        self.held_by = Limit.NONE  # What last kept its next request waiting.
        self.placement = Placement()
        self.targets = rules.targets
        self.by_goodput = rules.order is Order.GOODPUT
        self.replicas_needed: float | None = None  # For the demand of late, where that is known.
        self.turn_counter = f"queue:{name}"
        self.replicas: list[Replica] = []
        self.serving: list[Replica] = []
        self._longest_tokens = self._longest_tokens_for_all = math.inf
        self._rules = rules
        self._habits = HabitsByPrincipal()
        self._mean_run_s = 0.0
        self._departures: Departures | None = None

    def set_replicas(self, replicas: list[Replica]) -> None:
        for replica in self.replicas:
            del replica.queues[self.name]
        for replica in replicas:
            replica.queues[self.name] = self.queue
        self.replicas = replicas
        self.serving = self.placement.serving = [each for each in replicas if each.serving]
        longest = [replica.longest_tokens for replica in replicas] or [math.inf]
        self._longest_tokens, self._longest_tokens_for_all = max(longest), min(longest)

    def size(self, ticket: Ticket) -> None:
        """Fill in the ticket's forecast, or refuse a prompt that no replica could ever hold."""
        demand, ticket.model = ticket.demand, self.name
        if demand.exact_longest_prompt > self._longest_tokens:
            raise Refused(
                Reason.NEVER_FITS,
                f"The prompt has {demand.exact_longest_prompt} tokens, and the largest replica "
                f"holds {self._longest_tokens:.0f}.",
            )
        ticket.sequences = demand.prompts * demand.choices
        # An engine refuses or cuts a prompt past its context, so no more is ever held.
        most_tokens = demand.prompts * self._longest_tokens
        habits = self._habits[ticket.principal.name]
        ticket.prompt_tokens = int(min(estimate_prompt(demand, habits), most_tokens))
        ticket.tokens_per_event = habits.of(*_PER_EVENT).quantile(0.25)
        limit = self._rules.max_new_tokens_clip
        if demand.max_new_tokens is not None and demand.max_new_tokens < limit:
            limit = demand.max_new_tokens
        if limit > (context_left := self._longest_tokens - ticket.prompt_tokens // demand.prompts):
            limit = min(limit, max(1, int(context_left)))
        ticket.limit_tokens = limit
        own = ticket.principal.targets
        ticket.targets = self.targets if own is NO_TARGETS else own.over(self.targets)
        if ticket.targets.ttft_s and not self._rules.order_is_fixed:
            self.by_goodput = self.queue.fair = True
        if demand.forced:
            ticket.lengths = ForcedLength(limit, demand.max_new_tokens)
        else:
            hopeful = ticket.targets.ttft_s is not None  # Waiting would be a certain miss.
            ticket.lengths = AnswerLengths(
                habits, ticket.prompt_tokens, limit, demand.max_new_tokens, hopeful
            )
        tokens: float = ticket.prompt_tokens // demand.prompts + (demand.max_new_tokens or 0)
        if tokens > self._longest_tokens_for_all and not ticket.only_replica:
            tokens = min(tokens, max(each.longest_tokens for each in self.serving or self.replicas))
            ticket.context_tokens = tokens if tokens > self._longest_tokens_for_all else 0
        self.forecast(ticket)

    def forecast(self, ticket: Ticket) -> None:
        ticket.output_tokens = ticket.lengths.expect(0.5)
        ticket.kv_tokens = (
            ticket.prompt_tokens * ticket.demand.choices + ticket.output_tokens * ticket.sequences
        )

    def account(self, ticket: Ticket, reported: Usage | None, run_s: float) -> Usage:
        """Return what a request that ran has used, and learn from it."""
        used = reported or self._guess_usage(ticket, run_s)
        if self.queue.lanes:
            self.queue.count_service(
                ticket,
                used.prompt_tokens - ticket.prompt_tokens,
                used.output_tokens - ticket.output_tokens * ticket.sequences,
            )
        if ticket.outcome is Outcome.COMPLETED:
            self._learn(ticket, used, reported is not None, run_s)
        elif reported and ticket.outcome is Outcome.CANCELLED:
            learn_prompt(ticket.demand, self._habits[ticket.principal.name], used.prompt_tokens)
        return used

    def retry_after_s(self, ticket: Ticket, now: float) -> float:
        """Return the time until the present queue has drained and one more slot is free."""
        if not self.serving:
            return NO_REPLICA_RETRY_S
        own = sum(len(replica.running) for replica in self.serving)
        in_flight = sum(replica.in_flight for replica in self.serving)
        usual_s = self._mean_run_s or 1.0
        if ticket.held_by is Limit.PRINCIPAL:
            name = ticket.principal.name
            running = [
                each
                for replica in self.replicas
                for each in replica.running
                if each.principal.name == name
            ]
            ahead = self.queue.waiting_by_principal[name]
            return Departures(running, usual_s, now).retry_after_s(ticket, ahead, now)
        if self._departures is None or now - self._departures.at > 0.25:  # Refusals may be many.
            running = [each for replica in self.serving for each in replica.running]
            self._departures = Departures(running, usual_s, now)
        own_share = max(1, own) / max(1, in_flight)
        return self._departures.retry_after_s(ticket, len(self.queue) * own_share, now)

    def _learn(self, ticket: Ticket, used: Usage, is_reported: bool, run_s: float) -> None:
        habits = self._habits[ticket.principal.name]
        ticket.lengths.learn(used.output_tokens / ticket.sequences)
        self._mean_run_s += (0.1 if self._mean_run_s else 1.0) * (run_s - self._mean_run_s)
        if not is_reported:
            return
        learn_prompt(ticket.demand, habits, used.prompt_tokens)
        if run_s and not ticket.demand.streamed:
            habits.of(*_PER_SECOND).add(used.output_tokens / ticket.sequences / run_s)
        # With speculation, or an engine that sends in batches, an event has several tokens.
        if (events := ticket.events) >= _FEWEST_EVENTS:
            per_event = (used.output_tokens - ticket.sequences) / events
            habits.of(*_PER_EVENT).add(max(1.0, round(per_event, 1)))

    def _guess_usage(self, ticket: Ticket, run_s: float) -> Usage:
        if ticket.generated_tokens:
            return Usage(ticket.prompt_tokens, ticket.shown_tokens)
        if ticket.outcome is Outcome.FAILED:
            return Usage(0, 0)
        if ticket.demand.streamed:
            return Usage(ticket.prompt_tokens, 0)
        tokens_per_s = self._habits[ticket.principal.name].of(*_PER_SECOND).quantile(0.5)
        each = min(ticket.limit_tokens, round(run_s * tokens_per_s))
        return Usage(ticket.prompt_tokens, each * ticket.sequences)
