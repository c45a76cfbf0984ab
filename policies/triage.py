"""The `goodput` order: who can still be served on target, who yields, and who will not get in."""

import math
from collections import deque
from statistics import fmean

from policies.capacity import Size, share_of
from policies.claims import Counters, hold_alone
from policies.load import Load
from policies.pace import Pace
from policies.placement import Placement
from policies.principal import ServiceClass
from policies.replica import Replica
from policies.rules import Rules
from policies.ticket import Ticket, Tier

_ADMISSIONS_PER_PASS = 64
_MOST_PASSES_BY_AGE = 16  # They come back only while there is capacity to spare.
_SPARE_BELOW_FULLNESS = 0.5
_MOST_KEPT_FOR_THE_MODEST = 0.2
_REVIEWS = 16


class Triage:
    def __init__(self, model: str, rules: Rules, counters: Counters, placement: Placement) -> None:
        self.replicas_needed = 0.0
        self._load = Load(rules.time_scale_s, longest_backlog_s=1.2 * rules.queue_max_age_s)
        self._rules = rules
        self._placement = placement
        self._counters = counters
        self._counter = f"demand:{model}"
        self._fastest: tuple[Replica, Pace] | None = None  # Work is in seconds of this one.
        self._sizes: deque[Size] = deque(maxlen=64)
        self._admissions = 0
        self._passes_by_age = _MOST_PASSES_BY_AGE
        self._next_weighing_at = 0.0

    def arrive(self, ticket: Ticket, output_tokens: float, now: float) -> None:
        ticket.cached_tokens = self._placement.best_cached_tokens(ticket)
        size = (ticket.prompt_tokens, ticket.cached_tokens, output_tokens)
        self._sizes.append(size)
        self.weigh(now)
        if self._fastest and ticket.service_class is ServiceClass.INTERACTIVE:
            replica, pace = self._fastest
            work_s = min(share_of(size, pace, replica)[0], self._rules.queue_max_age_s)
            costs = pace.meter.costs
            decode_s = output_tokens * costs.own_step_s(1, ticket.prompt_tokens + output_tokens / 2)
            ticket.decode_cost = round(decode_s / costs.each_s.prefill_tokens)
            self._load.add(ticket.principal, work_s)
            # Cheapest first would shut long prompts out, so now and then any arrival gets a pass.
            if self._admissions >= _ADMISSIONS_PER_PASS and self._is_past_share(ticket):
                self._admissions, ticket.has_pass = 0, True

    def count_admission(self) -> None:
        self._admissions += 1

    def standing(self, ticket: Ticket, now: float) -> tuple[Tier, int]:
        """Return the ticket's tier and its cost within it, and set when to look at it again."""
        rules = self._rules
        period_s = max(rules.time_scale_s, (ticket.deadline - ticket.arrived_at) / _REVIEWS)
        ticket.review_at = min(ticket.deadline, now + period_s)
        if not ticket.has_pass and ticket.is_aged(now) and self._may_go_first(ticket):
            ticket.has_pass = True
            self._passes_by_age = max(0, self._passes_by_age - 1)
        if ticket.has_pass:
            return Tier.FIRST, 0
        if ticket.service_class is ServiceClass.BATCH:
            return Tier.SPARE, 0
        if now > ticket.arrived_at:
            ticket.cached_tokens = self._placement.best_cached_tokens(ticket)
        new_tokens = ticket.prompt_tokens - ticket.cached_tokens
        late_at = ticket.arrived_at + rules.time_scale_s
        if self._fastest:
            pace = self._fastest[1]
            prefill_s = pace.meter.costs.prefill_s(new_tokens, ticket.cached_tokens)
            late_at = ticket.arrived_at + pace.ttft.aimed_s - pace.meter.first_token_s(prefill_s)
        excess, cost = self._is_past_share(ticket), new_tokens + ticket.decode_cost
        if now >= late_at:
            return Tier.SPARE if excess else Tier.LATE, cost
        ticket.review_at = min(ticket.review_at, late_at)
        return Tier.EXCESS if excess else Tier.TIMELY, cost

    def yields(self, ticket: Ticket, replica: Replica) -> bool:
        """Whether to keep a replica's room for the timely requests that are about to come."""
        if ticket.tier < Tier.EXCESS:
            return False
        if ticket.tier is Tier.SPARE and self._is_past_share(ticket):
            return replica.fullness > _SPARE_BELOW_FULLNESS
        # Those within their share must find room when they come, not only the head of the queue.
        kept = min(self._load.modest_share, _MOST_KEPT_FOR_THE_MODEST)
        return kept > 0 and replica.fullness > 1 - kept

    def is_hopeless(self, ticket: Ticket) -> bool:
        """Whether it yields to an overload so deep that it would time out in any order."""
        return ticket.tier is Tier.SPARE and self._is_backlogged(ticket, ages=1)

    def weigh(self, now: float) -> None:
        """Work out each replica's knee, and hold the demand against them all."""
        if now < self._next_weighing_at or not self._sizes:
            return
        prompt, cached, output = map(fmean, zip(*self._sizes, strict=True))
        self._next_weighing_at = now + self._rules.time_scale_s / 4
        replicas = self._placement.serving
        paces = {
            each: each.pace for each in replicas if each.pace and each.pace.meter.costs.samples
        }
        if not paces:
            self._fastest = None
            return
        self._set_tpot(list(paces.values()), prompt, all_known=len(paces) == len(replicas))
        works_s = {}
        for replica, pace in paces.items():
            works_s[replica], knee = share_of((prompt, cached, output), pace, replica)
            replica.learned_knee = knee if knee < math.inf else None
        fastest = min(works_s, key=works_s.__getitem__)
        self._fastest = fastest, paces[fastest]
        least_s = works_s[fastest]
        speed = fmean([least_s / each if each > least_s else 1 for each in works_s.values()])

        # Each gateway takes the part of the capacity that its part of the demand is.
        own = round(1000 * self._load.busy_replicas)
        hold_alone(self._counters, self._counter, own, now)
        total = self._counters.held(self._counter)
        self.replicas_needed = total / 1000
        self._load.weigh(len(replicas) * speed * (own + 1) / (total + 1), now)
        if not self._load.nearly_full:
            self._passes_by_age = min(self._passes_by_age + 1, _MOST_PASSES_BY_AGE)
        for pace in paces.values():
            pace.set_overloaded(bool(self._load.past_share))

    def _set_tpot(self, paces: list[Pace], prompt_tokens: float, all_known: bool) -> None:
        """A target that no replica meets even when idle would leave each serving one request."""
        if target_s := self._rules.target_tpot_s:
            idle_s = min(pace.meter.costs.step_s(1, prompt_tokens) for pace in paces)
            reachable = idle_s < 0.95 * target_s or not all_known
            for pace in paces:
                pace.tpot.retarget(target_s if reachable else 2 * idle_s)

    def _is_past_share(self, ticket: Ticket) -> bool:
        if ticket.service_class is ServiceClass.BATCH:
            return bool(self._load.past_share)
        return ticket.principal.name in self._load.past_share

    def _may_go_first(self, ticket: Ticket) -> bool:
        """Near capacity, each late request served first would make another late, without end."""
        if self._load.past_share and not self._is_past_share(ticket):
            return True
        return self._passes_by_age > 0 and not self._is_backlogged(ticket, ages=0.5)

    def _is_backlogged(self, ticket: Ticket, ages: float) -> bool:
        """Whether even a first-come queue would keep it for so much of its maximum age."""
        max_age_s = self._rules.max_age_s(ticket.service_class)
        return self._is_past_share(ticket) and self._load.backlog_s > ages * max_age_s
