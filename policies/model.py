"""One served model: its replicas, its queue, and what its traffic has taught."""

from policies.claims import Counters
from policies.lengths import AnswerLengths
from policies.placement import Placement
from policies.prompts import PromptEstimator
from policies.queue import Queue
from policies.refusal import Reason, Refused
from policies.replica import Replica
from policies.rules import Order, Rules
from policies.ticket import Outcome, Ticket, Usage
from policies.triage import Triage

_LONGEST_RETRY_S = 60.0  # The official clients ignore a longer hint, or give up.
_GOLDEN_RATIO = 0.6180339887


class Model:
    def __init__(self, name: str, rules: Rules, counters: Counters) -> None:
        self.name = name
        self.queue = Queue(fair=rules.order is not Order.FCFS)
        self.lengths = AnswerLengths()
        self.placement = Placement()
        self.triage = Triage(name, rules, counters, self.placement) if rules.learning else None
        self.turn_counter = f"queue:{name}"
        self.replicas: list[Replica] = []
        self.serving: list[Replica] = []
        self._longest_tokens = self._longest_tokens_for_all = 0.0
        self._rules = rules
        self._prompts = PromptEstimator()
        self._mean_run_s = 0.0
        self._mean_output_tokens = 0.0

    @property
    def replicas_needed(self) -> float:
        """Return how many replicas the demand of late would keep busy."""
        return self.triage.replicas_needed if self.triage else float(len(self.serving))

    def set_replicas(self, replicas: list[Replica]) -> None:
        for replica in self.replicas:
            del replica.queues[self.name]
        for replica in replicas:
            replica.queues[self.name] = self.queue
        self.replicas = replicas
        self.serving = self.placement.serving = [each for each in replicas if each.serving]
        self._longest_tokens = max((replica.longest_tokens for replica in replicas), default=0)
        self._longest_tokens_for_all = min((each.longest_tokens for each in replicas), default=0)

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
        ticket.prompt_tokens = int(min(self._prompts.estimate(demand), most_tokens))
        limit = self._rules.max_new_tokens_clip
        if demand.max_new_tokens is not None and demand.max_new_tokens < limit:
            limit = demand.max_new_tokens
        if limit > (context_left := self._longest_tokens - ticket.prompt_tokens // demand.prompts):
            limit = min(limit, max(1, int(context_left)))
        ticket.limit_tokens = limit
        tokens: float = ticket.prompt_tokens // demand.prompts + (demand.max_new_tokens or 0)
        if tokens > self._longest_tokens_for_all and not ticket.only_replica:
            tokens = min(tokens, max(each.longest_tokens for each in self.serving))
            ticket.context_tokens = tokens if tokens > self._longest_tokens_for_all else 0
        self.forecast(ticket)

    def forecast(self, ticket: Ticket) -> None:
        ticket.output_tokens = self.lengths.expect(ticket, 0.5)
        ticket.kv_tokens = (
            ticket.prompt_tokens * ticket.demand.choices + ticket.output_tokens * ticket.sequences
        )

    def arrive(self, ticket: Ticket, now: float) -> None:
        if self.triage:
            self.triage.arrive(ticket, self.lengths.mean(ticket) * ticket.sequences, now)
            if self._rules.order is Order.GOODPUT:
                ticket.tier, ticket.cost = self.triage.standing(ticket, now)

    def reorder(self, ticket: Ticket, now: float) -> bool:
        """Move a waiting ticket to where it now belongs, and say whether it moved."""
        if self.triage is None or self._rules.order is not Order.GOODPUT:
            return False
        standing = self.triage.standing(ticket, now)
        if moved := standing != (ticket.tier, ticket.cost):
            self.queue.move(ticket, *standing)
        return moved

    def account(self, ticket: Ticket, reported: Usage | None, run_s: float) -> Usage:
        """Return what a request that ran has used, and learn from it."""
        used = reported or self._guess_usage(ticket, run_s)
        if self.queue.lanes:
            self.queue.count_service(
                ticket,
                used.prompt_tokens - ticket.prompt_tokens,
                used.output_tokens - ticket.output_tokens * ticket.sequences,
            )
        if reported:
            self._prompts.learn(ticket.demand, reported.prompt_tokens)
        if ticket.outcome is Outcome.COMPLETED:
            self.lengths.learn(ticket, used.output_tokens)
            weight = 0.1 if self._mean_run_s else 1.0
            self._mean_run_s += weight * (run_s - self._mean_run_s)
            self._mean_output_tokens += weight * (used.output_tokens - self._mean_output_tokens)
        return used

    def retry_after_s(self, ticket: Ticket) -> float:
        """Return the time that the present queue takes to drain, by Little's law.

        Clients obey the hint to the millisecond, so it is spread out lest they return as one.
        """
        in_flight = sum(replica.in_flight for replica in self.serving)
        drain_s = (len(self.queue) + 1) * (self._mean_run_s or 1.0) / max(1, in_flight)
        spread = 1 + 0.25 * (ticket.number * _GOLDEN_RATIO % 1)
        return min(drain_s, _LONGEST_RETRY_S / 1.25) * spread

    def _guess_usage(self, ticket: Ticket, run_s: float) -> Usage:
        if ticket.generated_tokens:
            return Usage(ticket.prompt_tokens, round(ticket.generated_tokens))
        if ticket.outcome is Outcome.FAILED:
            return Usage(0, 0)
        if ticket.demand.streamed:
            return Usage(ticket.prompt_tokens, 0)
        tokens_per_s = self._mean_output_tokens / self._mean_run_s if self._mean_run_s else 50
        each = min(ticket.limit_tokens, round(run_s * tokens_per_s))
        return Usage(ticket.prompt_tokens, each * ticket.sequences)
