"""Follows what a replica is doing from outside, and turns that into samples of its costs.

One stream at a time is the witness: its tokens count the replica's steps. A sample runs between
two of them with no prompt half read. Where no stream can be followed, as with unstreamed or very
short answers, a sample is the whole life of a request.
"""

from dataclasses import dataclass

from policies.costs import Costs, Work
from policies.ticket import Ticket

_MOST_PROMPTS_IN_A_SAMPLE = 16


@dataclass(slots=True)
class _Mark:
    """The meter's running totals at one moment."""

    at: float
    sequence_s: float
    held_token_s: float
    prefill_tokens: float
    attention_pairs: float
    prompts: int


@dataclass(slots=True)
class Passage:
    """One request's stay on the replica, and what was expected of it."""

    start: _Mark
    new_tokens: int
    prefill_s: float
    first_token_due: float
    first_step: float  # The odometer then.
    samples_before: int


class Meter:
    def __init__(self, shortest_sample_s: float) -> None:
        self.costs = Costs()
        self.passages: dict[Ticket, Passage] = {}
        self.prefilling: dict[Ticket, Passage] = {}  # Streams that have no first token yet.
        self.witness: Ticket | None = None
        self.sequences = 0.0  # This and the next include other gateways' requests.
        self.held_tokens = 0.0
        self.step_s = 0.0
        self.steps = 0.0  # An odometer, driven by the model: unstreamed answers advance by it.
        self._shortest_sample_s = shortest_sample_s
        self._at = 0.0
        self._sequence_s = self._held_token_s = 0.0
        self._prefill_tokens = self._attention_pairs = 0.0
        self._prompts = 0
        self._prefill_ends_at = self._unseen_prefill_ends_at = 0.0
        self._opened = self._mark()
        self._opened_at_token = 0.0
        self._witnessed = 0
        self._next_life_sample_at = 0.0

    def set_batch(self, sequences: float, held_tokens: float) -> None:
        self.sequences = sequences if sequences > 0 else 0.0
        self.held_tokens = held_tokens if held_tokens > 0 else 0.0
        self.step_s = self.costs.step_s(self.sequences, self.held_tokens)

    def backlog_s(self, now: float) -> float:
        """Return the prefill time that a newcomer would wait behind."""
        backlog_s = max(0.0, self._prefill_ends_at - now)
        for oldest in self.prefilling.values():
            # Once overdue, it may take as long again: the engine has a queue that we cannot see.
            return max(backlog_s, now - oldest.first_token_due)
        return backlog_s

    def unread_s(self, now: float) -> float:
        """Return the prefill time that a newcomer's prompt might share a step with."""
        known_s = sum(passage.prefill_s for passage in self.prefilling.values())
        return known_s + max(0.0, self._unseen_prefill_ends_at - now)

    def first_token_s(self, prefill_s: float) -> float:
        """Return the time to a first token behind this much prefill and the step under way."""
        return (
            self.costs.each_s.round_trips + prefill_s + self.step_s * (2 if self.sequences else 1)
        )

    def advance(self, now: float) -> None:
        if not (elapsed_s := now - self._at):
            return
        self._sequence_s += self.sequences * elapsed_s
        self._held_token_s += self.held_tokens * elapsed_s
        if self.costs.samples and now > self._prefill_ends_at:
            self.steps += min(elapsed_s, now - self._prefill_ends_at) / self.step_s
        self._at = now

    def start(self, ticket: Ticket, now: float) -> Passage:
        self.advance(now)
        new_tokens = ticket.prompt_tokens - ticket.cached_tokens
        prefill_s = self.costs.prefill_s(new_tokens, ticket.cached_tokens)
        due = now + self.first_token_s(self.backlog_s(now) + prefill_s)
        passage = Passage(self._mark(), new_tokens, prefill_s, due, self.steps, self._witnessed)
        self.passages[ticket] = passage
        self.set_batch(self.sequences + ticket.sequences, self.held_tokens + ticket.prompt_tokens)
        if ticket.demand.streamed:
            self.prefilling[ticket] = passage
            self._prefill_ends_at = max(self._prefill_ends_at, now) + prefill_s
        else:
            self.unseen_prefill(new_tokens, ticket.cached_tokens, prefill_s, now)
        return passage

    def unseen_prefill(self, tokens: int, cached_tokens: int, prefill_s: float, now: float) -> None:
        """Count a prompt whose first token this gateway will not see."""
        self._count_prefill(tokens, cached_tokens)
        self._prefill_ends_at = max(self._prefill_ends_at, now) + prefill_s
        self._unseen_prefill_ends_at = self._prefill_ends_at + 2 * self.step_s

    def first_token(self, ticket: Ticket, now: float) -> None:
        if (passage := self.prefilling.pop(ticket, None)) is None:
            return
        self.advance(now)
        self._count_prefill(passage.new_tokens, ticket.cached_tokens)
        if now > self._unseen_prefill_ends_at and not self.prefilling:
            self._prefill_ends_at = now

    def token(self, ticket: Ticket, now: float) -> bool:
        """Take a token of the witness, or of any stream if there is none. True ends a sample."""
        opened = self._opened
        if self.witness is not None and now - opened.at < self._shortest_sample_s:
            return False
        half_read = self.prefilling or now < self._unseen_prefill_ends_at
        if half_read and self._prompts - opened.prompts < _MOST_PROMPTS_IN_A_SAMPLE:
            return False
        self.advance(now)
        if self.witness is not None:
            steps = (ticket.generated_tokens - self._opened_at_token) / ticket.sequences
            self._learn(opened, steps, round_trips=0)
            self._witnessed += 1
        self.witness = ticket
        self._opened, self._opened_at_token = self._mark(), ticket.generated_tokens
        return True

    def end(self, ticket: Ticket, output_tokens: int | None, now: float) -> None:
        """Let a request go. `output_tokens` is None unless it completed."""
        self.advance(now)
        passage = self.passages.pop(ticket)
        self.prefilling.pop(ticket, None)
        if self.witness is ticket:
            self.witness = None
        unwitnessed = passage.samples_before == self._witnessed
        if output_tokens is not None and unwitnessed and now >= self._next_life_sample_at:
            self._learn(passage.start, output_tokens / ticket.sequences, round_trips=1)
            if self.costs.samples > 100:
                self._next_life_sample_at = now + self._shortest_sample_s / 10
        held_tokens = ticket.prompt_tokens + (output_tokens or ticket.generated_tokens)
        self.set_batch(self.sequences - ticket.sequences, self.held_tokens - held_tokens)
        if not self.sequences:
            self._prefill_ends_at = self._unseen_prefill_ends_at = now

    def _count_prefill(self, tokens: int, cached_tokens: int) -> None:
        self._prompts += 1
        self._prefill_tokens += tokens
        self._attention_pairs += tokens * (cached_tokens + tokens / 2)

    def _mark(self) -> _Mark:
        return _Mark(
            self._at,
            self._sequence_s,
            self._held_token_s,
            self._prefill_tokens,
            self._attention_pairs,
            self._prompts,
        )

    def _learn(self, since: _Mark, steps: float, round_trips: int) -> None:
        if (took_s := self._at - since.at) > 0:
            work = Work(
                steps,
                steps * (self._sequence_s - since.sequence_s) / took_s,
                steps * (self._held_token_s - since.held_token_s) / took_s,
                self._prefill_tokens - since.prefill_tokens,
                self._attention_pairs - since.attention_pairs,
                round_trips,
            )
            self.costs.learn(work, took_s)
            self.set_batch(self.sequences, self.held_tokens)
