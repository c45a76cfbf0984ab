"""Whether a replica can take one more request and keep every request on target.

A stream that runs faster than its target banks the difference as slack. A prompt stalls every
stream while it is read, so it goes in only when the stream with the least slack can pay for it.
"""

import math

from policies.aim import FIRST_TOKEN, TIME_PER_TOKEN, Aim
from policies.claims import Counters, hold_alone
from policies.lengths import AnswerLengths
from policies.limit import Limit
from policies.meter import Meter, Passage
from policies.rules import Rules
from policies.ticket import Ticket, Tier

_COLD_SEQUENCES = 8
_SHORT_ANSWER_QUANTILE = 0.05
# Borrowing far ahead lets a long prompt in at once, but under overload makes admission come in
# waves, between which cheap requests go late.
_BORROWED_STEPS, _BORROWED_STEPS_IN_OVERLOAD = 60, 20
_LONGEST_BACKLOG = 0.1  # Of the first-token target.


class Pace:
    def __init__(
        self, name: str, rules: Rules, counters: Counters, running: dict[Ticket, AnswerLengths]
    ) -> None:
        self.meter = Meter(shortest_sample_s=rules.time_scale_s / 10)
        self.counter = f"prefilled:{name}"  # Held as a running total, and posted as a ceiling.
        self.ttft = Aim(rules.time_scale_s, FIRST_TOKEN)
        self.tpot = Aim(rules.target_tpot_s or math.inf, TIME_PER_TOKEN)
        self.has_knee = False
        self._rules = rules
        self._counters = counters
        self._running = running
        self._borrowed_steps = _BORROWED_STEPS
        self._slack_s = math.inf
        self._surveyed_at = self._started_at = -math.inf
        self._others_sequences = self._others_held_tokens = 0
        self._own_prefill_tokens = self._others_prefill_tokens = 0

    def set_overloaded(self, overloaded: bool) -> None:
        self._borrowed_steps = _BORROWED_STEPS_IN_OVERLOAD if overloaded else _BORROWED_STEPS

    def obstacle(self, ticket: Ticket, cached_tokens: int, now: float) -> Limit:
        meter, rules = self.meter, self._rules
        if not meter.sequences:
            return Limit.NONE
        if not meter.costs.samples:
            return Limit.NONE if self._has_cold_room(now) else Limit.FIRST_TOKEN
        prefill_s = meter.costs.prefill_s(ticket.prompt_tokens - cached_tokens, cached_tokens)
        if rules.target_itl_s and not ticket.is_aged(now):
            unread_s = meter.unread_s(now)
            if unread_s and meter.step_s + unread_s + prefill_s > rules.target_itl_s:
                return Limit.PACING
        if rules.target_ttft_s and not self._keeps_first_tokens(ticket, prefill_s, now):
            return Limit.FIRST_TOKEN
        if rules.target_tpot_s and not self._keeps_streams(ticket, prefill_s, now):
            return Limit.TIME_PER_TOKEN
        return Limit.NONE

    def start(self, ticket: Ticket, now: float) -> None:
        passage = self.meter.start(ticket, now)
        self._started_at = now
        self._slack_s -= self._stall_s(ticket, passage.prefill_s)
        if ticket.limit_tokens > 1:
            self._slack_s = min(self._slack_s, self._borrowed_s(ticket, 0))
        self._own_prefill_tokens += passage.new_tokens
        hold_alone(self._counters, self.counter, self._own_prefill_tokens, now)
        self._post_slack()

    def first_token(self, ticket: Ticket, now: float) -> None:
        self.meter.first_token(ticket, now)
        if ticket.is_timely:
            self.ttft.correct(now - ticket.arrived_at)

    def token(self, ticket: Ticket, now: float) -> None:
        if self.meter.token(ticket, now):
            self._survey(now)

    def end(self, ticket: Ticket, output_tokens: int | None, now: float) -> None:
        self.meter.end(ticket, output_tokens, now)
        if output_tokens and output_tokens > ticket.sequences and ticket.first_token_at:
            later_tokens = output_tokens / ticket.sequences - 1
            self.tpot.correct((ticket.last_token_at - ticket.first_token_at) / later_tokens)
        if not self._running:
            self._own_prefill_tokens = 0
            self._counters.release(self.counter)
            self._survey(now)

    def tick(self, now: float) -> None:
        """Keep up while no token is seen, as with unstreamed answers."""
        if now - self._surveyed_at > self._rules.time_scale_s / 10:
            self._survey(now)

    def overlook_silent(self, now: float) -> None:
        """With no queue in the engine, a stream that shows nothing is hiding its output."""
        meter, since = self.meter, now - self._rules.time_scale_s
        for ticket, passage in list(meter.prefilling.items()):
            if passage.first_token_due < since:
                meter.first_token(ticket, now)
        if meter.witness and meter.witness.last_token_at < since:
            meter.witness = None

    def note_others(self, sequences: int, held_tokens: int, now: float) -> None:
        """Take in what other gateways run on the replica, and the prompts that they have sent."""
        meter = self.meter
        meter.advance(now)
        meter.set_batch(
            meter.sequences + sequences - self._others_sequences,
            meter.held_tokens + held_tokens - self._others_held_tokens,
        )
        self._others_sequences, self._others_held_tokens = sequences, held_tokens
        total = self._counters.held(self.counter) - self._own_prefill_tokens
        if (tokens := total - self._others_prefill_tokens) > 0:
            prefill_s = meter.costs.prefill_s(tokens)
            meter.unseen_prefill(tokens, 0, prefill_s, now)
            self._slack_s -= prefill_s
        self._others_prefill_tokens = total

    def _has_cold_room(self, now: float) -> bool:
        """Unstreamed answers teach nothing until one ends, so the first few grow with time."""
        oldest = next(iter(self.meter.passages.values()), None)
        ages = (now - oldest.start.at) / self._rules.time_scale_s if oldest else 0
        return self.has_knee or self.meter.sequences < _COLD_SEQUENCES * (1 + ages / 2)

    def _keeps_first_tokens(self, ticket: Ticket, prefill_s: float, now: float) -> bool:
        meter, ttft_s = self.meter, self._rules.time_scale_s
        # Work that waits in the engine can no longer be reordered, so only a little may.
        if (backlog_s := meter.backlog_s(now)) > _LONGEST_BACKLOG * ttft_s:
            return False
        due = now + meter.first_token_s(backlog_s + prefill_s)
        if ticket.is_timely and due > ticket.arrived_at + self.ttft.aimed_s:
            return False
        # A prompt that is still unread may come to share its last step with this one.
        for earlier, passage in meter.prefilling.items():
            if 0 < earlier.arrived_at + ttft_s - passage.first_token_due < prefill_s:
                return False
        return True

    def _keeps_streams(self, ticket: Ticket, prefill_s: float, now: float) -> bool:
        meter = self.meter
        sequences, held = meter.sequences + ticket.sequences, meter.held_tokens
        if meter.costs.step_s(sequences, held + ticket.prompt_tokens) > self.tpot.aimed_s:
            return False
        if ticket.tier is Tier.FIRST and ticket.is_aged(now):
            return True  # No stream may ever bank enough for a very long prompt.
        stall_s = self._stall_s(ticket, prefill_s)
        if ticket.tier is Tier.EXCESS and now > self._started_at:
            # Wait until two can go in together: SGLang spends a whole step on each group.
            stall_s += min(stall_s, _LONGEST_BACKLOG * self._rules.time_scale_s)
        if self._slack_s < stall_s and now - self._surveyed_at > meter.step_s / 2:
            self._survey(now)
        self.tick(now)
        others_tokens = self._counters.lowest(self.counter) - self._counters.held(self.counter)
        return stall_s <= min(self._slack_s, others_tokens * meter.costs.each_s.prefill_tokens)

    def _stall_s(self, ticket: Ticket, prefill_s: float) -> float:
        """Return the slack that a newcomer takes: its prompt, then its part of each step."""
        own_step_s = self.meter.costs.own_step_s(ticket.sequences, ticket.prompt_tokens)
        return prefill_s + own_step_s * min(self._borrowed_steps, ticket.output_tokens)

    def _survey(self, now: float) -> None:
        """Go through the running requests for the tokens that they hold and their least slack."""
        meter = self.meter
        meter.advance(now)
        step_s, tpot_s = meter.step_s, self.tpot.aimed_s
        next_token_at = now + meter.backlog_s(now) + step_s
        sequences, held_tokens = self._others_sequences, float(self._others_held_tokens)
        least_s = math.inf
        for ticket, passage in meter.passages.items():
            began_at, generated = self._progress(ticket, passage, step_s, now)
            sequences += ticket.sequences
            held_tokens += ticket.prompt_tokens + generated * ticket.sequences
            banked_s = began_at + generated * tpot_s - next_token_at
            paused = ticket.first_token_at and now - ticket.last_token_at > self._rules.time_scale_s
            if banked_s < least_s and ticket.limit_tokens > 1 and not paused:
                slack_s = banked_s + self._borrowed_s(ticket, int(generated))
                if slack_s < least_s and (
                    slack_s > 0 or self._can_recover(ticket, banked_s, int(generated))
                ):
                    least_s = slack_s
        meter.set_batch(sequences, held_tokens)
        self._slack_s, self._surveyed_at = least_s, now
        self._post_slack()

    def _progress(
        self, ticket: Ticket, passage: Passage, step_s: float, now: float
    ) -> tuple[float, float]:
        """Return when the first token came or will come, and each sequence's tokens since."""
        if ticket.first_token_at is not None:
            return ticket.first_token_at, ticket.generated_tokens / ticket.sequences
        if ticket.demand.streamed:
            return max(now, passage.first_token_due - step_s), 1
        return passage.first_token_due - step_s, max(1, self.meter.steps - passage.first_step)

    def _borrowed_s(self, ticket: Ticket, generated: int) -> float:
        """Return the slack that a stream will bank soon, unless it ends very early."""
        length = self._running[ticket].expect(ticket, _SHORT_ANSWER_QUANTILE, generated)
        steps = max(1, min(length - generated, self._borrowed_steps))
        return steps * max(0, self.tpot.aimed_s - self.meter.step_s)

    def _can_recover(self, ticket: Ticket, banked_s: float, generated: int) -> bool:
        """A stream that will miss whatever happens is no reason to hold others back."""
        step_s = self.meter.step_s
        remaining = self._running[ticket].expect(ticket, 0.5, generated) - generated
        margin_s = (self.tpot.target_s - self.tpot.aimed_s) * generated + step_s
        return banked_s + margin_s + remaining * (self.tpot.target_s - step_s) > 0

    def _post_slack(self) -> None:
        """Show other gateways the count of prefill tokens at which a stream here would miss."""
        token_s = self.meter.costs.each_s.prefill_tokens
        ceiling = None
        if self._others_sequences and token_s and self._slack_s < math.inf:
            ceiling = self._counters.held(self.counter) + self._slack_s / token_s
        self._counters.post(self.counter, ceiling)
