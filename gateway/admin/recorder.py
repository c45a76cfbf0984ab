"""Counts what happens to requests. It is on every request's path, so it only adds to numbers."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from gateway.admin.histogram import Histogram
from gateway.gate import Gate
from policies.principal import Principal, ServiceClass
from policies.refusal import Reason
from policies.rules import Rules
from policies.ticket import Outcome, Ticket, Usage

UNLISTED = "(unlisted)"
WAIT_BOUNDS_S = (
    *(0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5),
    *(2, 3, 5, 7.5, 10, 15, 20, 30, 60, 120, 300),
)
GAP_BOUNDS_S = (
    *(0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.065, 0.08, 0.1),
    *(0.125, 0.15, 0.2, 0.25, 0.35, 0.5, 0.75, 1, 2, 5, 15),
)
FORECAST_BOUNDS = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 1, 1.1, 1.25, 1.5, 2, 4)

Caller = tuple[str, ServiceClass]


class ModelRecord:
    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(Outcome, 0)
        self.good = 0
        self.prompt_tokens = 0
        self.output_tokens = 0
        self.queue_times = {each: Histogram(WAIT_BOUNDS_S) for each in ServiceClass}
        self.first_tokens = {each: Histogram(WAIT_BOUNDS_S) for each in ServiceClass}
        self.gaps = Histogram(GAP_BOUNDS_S)
        self.forecast_errors = Histogram(FORECAST_BOUNDS)


@dataclass(slots=True)
class CallerRecord:
    admitted: int = 0
    good: int = 0
    queue_time_s: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    asked_tokens: int = 0
    unused_tokens: int = 0
    rejections: dict[str, int] = field(default_factory=dict)


class Recorder:
    def __init__(self, gate: Gate, fault_reasons: Iterable[str] = ()) -> None:
        self.rejections = Counter(dict.fromkeys(map(str, (*Reason, *fault_reasons)), 0))
        self.models: defaultdict[str, ModelRecord] = defaultdict(ModelRecord)
        self.callers: defaultdict[Caller, CallerRecord] = defaultdict(CallerRecord)
        self._rules = gate.admission.rules

    def admitted(self, ticket: Ticket) -> None:
        assert ticket.admitted_at is not None
        waited_s = ticket.admitted_at - ticket.arrived_at
        self.models[ticket.model].queue_times[ticket.service_class].observe(waited_s)
        record = self.callers[caller_of(ticket)]
        record.admitted += 1
        record.queue_time_s += waited_s

    def first_token(self, ticket: Ticket) -> None:
        assert ticket.first_token_at is not None
        histogram = self.models[ticket.model].first_tokens[ticket.service_class]
        histogram.observe(ticket.first_token_at - ticket.arrived_at)

    def gaps(self, ticket: Ticket) -> Histogram:
        return self.models[ticket.model].gaps

    def rejected(self, reason: str, whose: Ticket | Principal | None = None) -> None:
        """Count a refusal, whether or not the request came as far as a ticket."""
        self.rejections[reason] += 1
        if whose is not None:
            rejections = self.callers[caller_of(whose)].rejections
            rejections[reason] = rejections.get(reason, 0) + 1

    def finished(self, ticket: Ticket, now: float) -> None:
        """Count a ticket that the gate has finished."""
        assert ticket.outcome is not None
        model = self.models[ticket.model]
        model.outcomes[ticket.outcome] += 1
        if (used := ticket.charged) is None:
            return
        caller = self.callers[caller_of(ticket)]
        for record in (model, caller):
            record.prompt_tokens += used.prompt_tokens
            record.output_tokens += used.output_tokens
        if ticket.outcome is not Outcome.COMPLETED:
            return
        if _on_target(ticket, used, self._rules, now):
            model.good += 1
            caller.good += 1
        if ticket.kv_tokens:
            held_tokens = used.prompt_tokens * ticket.demand.choices + used.output_tokens
            model.forecast_errors.observe(held_tokens / ticket.kv_tokens)
        if ticket.demand.max_new_tokens:
            asked_tokens = ticket.limit_tokens * ticket.sequences
            caller.asked_tokens += asked_tokens
            caller.unused_tokens += max(0, asked_tokens - used.output_tokens)


def caller_of(whose: Ticket | Principal) -> Caller:
    """Names that came in a header share one label, or callers could mint series at will."""
    principal = whose.principal if isinstance(whose, Ticket) else whose
    return principal.name if principal.listed else UNLISTED, whose.service_class


def _on_target(ticket: Ticket, used: Usage, rules: Rules, now: float) -> bool:
    # Batch work is meant to wait, so only its tokens are judged.
    ttft_s = None if ticket.service_class is ServiceClass.BATCH else rules.target_ttft_s
    tpot_s = rules.target_tpot_s
    later_tokens = max(0, used.output_tokens / ticket.sequences - 1)
    started_at = ticket.first_token_at or ticket.admitted_at or now
    if ttft_s and started_at - ticket.arrived_at > ttft_s:
        return False
    if not tpot_s:
        return True
    if ticket.first_token_at is not None:
        return not later_tokens or ticket.last_token_at - started_at <= tpot_s * later_tokens
    # An unstreamed answer shows no first token, so it is held to the two targets together.
    if ttft_s:
        return now - ticket.arrived_at <= ttft_s + tpot_s * later_tokens
    return not later_tokens or now - started_at <= tpot_s * (later_tokens + 1)
