"""What one more request would do to the streams on a replica.

A stream that runs faster than its target banks the difference as slack, and a prompt that is read
takes its time from every stream. One that is behind still ends on target if it runs long enough
to make that up. So the lengths of past answers give each stream's chance of a miss.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Container
from dataclasses import dataclass

from policies.kv.lengths import AnswerLengths
from policies.principal import ServiceClass
from policies.replica import Replica
from policies.slo import tuning
from policies.slo.meter import Mark, Meter
from policies.slo.prefills import Prefill
from policies.slo.reserve import output_left, reserved_tokens
from policies.slo.shape import Shape
from policies.ticket import Ticket


@dataclass(slots=True)
class Stream:
    """A request in flight."""

    principal: str
    lengths: AnswerLengths
    tpot_s: float  # Infinite if its speed is not protected.
    start: Mark
    first_token_at: float  # This and the next are predicted until it is seen.
    first_step: float
    load_s: float = 0.0  # What it adds to a token's time, with its prompt spread over its life.
    generated: float = 1.0  # At the last survey.
    safe_tokens: float = 1.0  # No answer like it has ended within so many more.

    def miss_chance(self, generated: float, behind_s: float, gain_s: float) -> float:
        """`gain_s` is the slack that each further token banks."""
        if gain_s > 0:
            return self._ends_within(generated, behind_s / gain_s) if behind_s > gain_s else 0.0
        if behind_s >= 0:
            return 1.0
        return 1 - self._ends_within(generated, behind_s / gain_s) if gain_s else 0.0

    def _ends_within(self, generated: float, tokens: float) -> float:
        ranked, limit = self.lengths.shares.ranked, self.lengths.limit
        outlived = bisect_right(ranked, generated / limit)
        if outlived == len(ranked):  # Past every precedent, it may last as long again.
            return tokens / (generated + tokens)
        return (bisect_left(ranked, (generated + tokens) / limit) - outlived) / (
            len(ranked) - outlived
        )


class Batch:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._output_left = self._idle_step = 0.0
        self.meter = Meter()
        self.streams: dict[Ticket, Stream] = {}
        self.load_s = 0.0  # This gateway's part, as is the next.
        self.held_tokens = 0.0
        self.others = (0.0, 0.0, 0.0)  # Other gateways' sequences, held tokens and load.
        self._cached_tokens = 0
        self._tightest_tpot_s = math.inf
        self._surveyed_at, self._surveyed_step = -math.inf, 0.0

    @property
    def is_known(self) -> bool:
        return self.meter.costs.samples >= tuning.COLD_SAMPLES

    @property
    def token_s(self) -> float:
        """Return the time for a token, were no prompt read."""
        meter = self.meter
        return meter.costs.step_s(meter.sequences, meter.held_tokens) / meter.tokens_per_step

    @property
    def pool_tokens(self) -> float:
        """Return the KV tokens in use, where a prefix that was cached is taken to be shared."""
        return self.meter.held_tokens - self._cached_tokens

    def usable_tokens(self, newcomer: Ticket | None = None) -> float:
        """Return the pool, less what the engine would set aside on taking one more request."""
        pool_tokens = self._replica.pool.tokens or math.inf
        if not (self._replica.info.reserves_output and self.streams):
            return pool_tokens
        meter = self.meter
        # Other gateways' requests, and an unknown newcomer, are taken to be like those here.
        each_left = self._output_left / (meter.sequences - self.others[0])
        busy_steps = (meter.steps - self._idle_step) * meter.tokens_per_step
        reserved = reserved_tokens(each_left * meter.sequences, busy_steps)
        reserved += output_left(newcomer, 0) if newcomer else each_left
        return max(pool_tokens / 10, pool_tokens - reserved)

    def cold_room(self, ttft_s: float, now: float) -> float:
        """Unstreamed answers teach nothing until one ends, so the first few grow with time."""
        oldest = next(iter(self.streams.values()), None)
        return tuning.COLD_SEQUENCES * (1 + (now - oldest.start.at if oldest else 0) / ttft_s / 2)

    def would_pass_gap(self, prefill_s: float, itl_s: float, now: float) -> bool:
        """Whether a prompt would share a step with another, and make that too long."""
        unbegun_s = self.meter.prefills.unbegun_s(self.meter.delay_s + self.token_s, now)
        return unbegun_s > 0 and self.token_s + unbegun_s + prefill_s > itl_s

    def interactive_tokens(self) -> float:
        """Return the KV tokens that are this gateway's interactive requests' alone."""
        return sum(
            [
                ticket.size.prompt_tokens
                - ticket.expected_cached_tokens
                + stream.generated * ticket.size.sequences
                for ticket, stream in self.streams.items()
                if ticket.request.service_class is ServiceClass.INTERACTIVE
            ]
        )

    def first_token_s(self, prefill_s: float, now: float) -> float:
        """It waits for the prompts ahead and half a step, and then takes a step of its own."""
        meter = self.meter
        return meter.delay_s + meter.prefills.backlog_s(now) + prefill_s + 1.5 * self.token_s

    def fullness(self, tpot_s: float) -> float:
        """Return the share of the time for a token, past its fixed part, that is spoken for."""
        spare_s = tpot_s - self.meter.token_costs.steps
        return (self.load_s + self.others[2]) / spare_s if spare_s > 0 else math.inf

    def harm(
        self,
        stall_s: float,
        slower_s: float,
        most: float,
        now: float,
        past_share: Container[str] = (),
    ) -> float:
        """Return how many more streams would miss, or any number past `most`.

        The newcomer's prompt stalls them all, and then each token is `slower_s` slower.
        """
        meter, token_s, tightest_s = self.meter, self.token_s, self._tightest_tpot_s
        if tightest_s == math.inf:
            return 0.0
        # Prompts yet to come will take part of the slack, and more of it on a fuller replica.
        taken = tuning.FUTURE_PREFILL * min(1.0, self.fullness(tightest_s)) ** 2
        before_s = token_s + taken * max(0.0, tightest_s - token_s)
        after_s = token_s + slower_s + taken * max(0.0, tightest_s - token_s - slower_s)
        resumes_at = now + meter.prefills.backlog_s(now) + tuning.MARGIN_STEPS * token_s
        tokens_since = (meter.steps - self._surveyed_step) * meter.tokens_per_step
        harm = 0.0
        for stream in self.streams.values():
            if (tpot_s := stream.tpot_s) == math.inf:
                continue
            generated = stream.generated + tokens_since if stream.first_token_at < now else 1.0
            behind_s = resumes_at - stream.first_token_at - tpot_s * (generated - 1)
            gain_s = tpot_s - after_s
            if gain_s > 0 and behind_s + stall_s < gain_s * (stream.safe_tokens - tokens_since):
                continue
            risk = stream.miss_chance(generated, behind_s + stall_s, gain_s)
            if risk:
                risk -= stream.miss_chance(generated, behind_s, tpot_s - before_s)
                harm += risk * tuning.YIELDING_WORTH if stream.principal in past_share else risk
            if harm > most:
                break
        return harm

    def start(self, ticket: Ticket, shape: Shape, protected: bool, now: float) -> None:
        meter = self.meter
        meter.advance(now)
        new_tokens, cached_tokens = (
            ticket.size.prompt_tokens - ticket.expected_cached_tokens,
            ticket.expected_cached_tokens,
        )
        prefill_s = meter.token_costs.prefill_s(new_tokens, cached_tokens)
        tpot_s = shape.tpot_s if protected and ticket.size.limit_tokens > 1 else math.inf
        stream = self.streams[ticket] = Stream(
            ticket.request.principal.name,
            shape.lengths,
            tpot_s,
            meter.mark(),
            first_token_at=now + self.first_token_s(prefill_s, now),
            first_step=meter.steps + 1.5 / meter.tokens_per_step,
            load_s=shape.load_s(meter.token_costs, cached_tokens),
        )
        self._reckon(stream, 1.0)
        meter.prefills.unread.append(Prefill(ticket, new_tokens, cached_tokens, prefill_s, now))
        self._tightest_tpot_s = min(self._tightest_tpot_s, tpot_s)
        if not meter.sequences:
            self._idle_step = meter.steps
        self._output_left += output_left(ticket, 0)
        self._cached_tokens += cached_tokens
        self.load_s += stream.load_s
        self.held_tokens += ticket.size.prompt_tokens
        meter.sequences += ticket.size.sequences
        meter.held_tokens += ticket.size.prompt_tokens

    def first_token(self, ticket: Ticket, ttft_s: float, now: float) -> None:
        stream, meter = self.streams[ticket], self.meter
        meter.first_token(ticket, now)
        # A first token far later than predicted is the end of output that was not shown.
        if (late_s := now - stream.first_token_at) < ttft_s / 2:
            if stream.start.samples >= tuning.COLD_SAMPLES:
                meter.note_delay(late_s)
            stream.first_token_at, stream.first_step = now, meter.steps
            self._reckon(stream, 1.0)

    def end(self, ticket: Ticket, output_tokens: int | None, now: float) -> None:
        stream, meter = self.streams.pop(ticket), self.meter
        meter.advance(now)
        tokens = None if output_tokens is None else output_tokens / ticket.size.sequences
        meter.end(ticket, stream.start, stream.first_step, tokens)
        held_tokens = (
            ticket.size.prompt_tokens + (max(1.0, stream.generated) - 1) * ticket.size.sequences
        )
        self._output_left -= output_left(ticket, stream.generated)
        self._cached_tokens -= ticket.expected_cached_tokens
        self.load_s -= stream.load_s
        self.held_tokens -= held_tokens
        meter.sequences -= ticket.size.sequences
        meter.held_tokens -= held_tokens
        if not self.streams:
            self.survey(now)

    def refresh(self, now: float) -> bool:
        """Bring the picture up to date, and say whether that took a survey."""
        meter = self.meter
        meter.advance(now)
        is_stale = (
            not self.is_known
            or (meter.steps - self._surveyed_step) * meter.tokens_per_step >= tuning.SAMPLE_STEPS
        )
        if is_due := is_stale and now - self._surveyed_at > tuning.SHORTEST_SURVEY_S:
            self.survey(now)
        return is_due

    def survey(self, now: float) -> None:
        """Work everything out anew from the requests in flight."""
        meter = self.meter
        meter.advance(now)
        meter.sample(self.streams)
        self._surveyed_at, self._surveyed_step = now, meter.steps
        steps, per_step = meter.steps, meter.tokens_per_step
        shown_since = now - meter.prefills.backlog_s(now) - 2 * self.token_s
        sequences, held_tokens, load_s, tightest_s = 0, 0.0, 0.0, math.inf
        for ticket, stream in self.streams.items():
            generated = 1 + max(0.0, steps - stream.first_step) * per_step
            if (
                ticket.last_token_at > shown_since
                and ticket.first_token_at == stream.first_token_at
            ):
                generated = max(
                    generated - 2, 1 + (ticket.events / ticket.size.sequences - 1) * per_step
                )
            self._reckon(stream, generated)
            sequences += ticket.size.sequences
            held_tokens += ticket.size.prompt_tokens + (generated - 1) * ticket.size.sequences
            load_s += stream.load_s
            if stream.tpot_s < tightest_s:
                tightest_s = stream.tpot_s
        if self._replica.info.reserves_output:
            self._output_left = sum([output_left(k, v.generated) for k, v in self.streams.items()])
        self.held_tokens, self.load_s, self._tightest_tpot_s = held_tokens, load_s, tightest_s
        meter.sequences, meter.held_tokens = (
            sequences + self.others[0],
            held_tokens + self.others[1],
        )

    def _reckon(self, stream: Stream, generated: float) -> None:
        """Note a stream's progress, as it would have stood at the last survey."""
        meter, limit = self.meter, stream.lengths.limit or 1
        ranked = stream.lengths.shares.ranked
        outlived = bisect_right(ranked, generated / limit)
        since = (meter.steps - self._surveyed_step) * meter.tokens_per_step
        stream.generated = generated - since
        stream.safe_tokens = since + (
            ranked[outlived] * limit - generated if outlived < len(ranked) else 1
        )
