"""A principal's limits, as claims on the shared counters."""

from policies.claims import Claim, Denial, Hold, Spend
from policies.principal import Principal
from policies.refusal import Reason, Refused
from policies.ticket import Ticket, Usage

_MINUTE_S = 60.0
_DAY_S = 86400.0


def budget_lease(ticket: Ticket) -> str:
    return ticket.id + "/budget"


def place_lease(ticket: Ticket) -> str:
    return ticket.id + "/place"


def arrival_leases(ticket: Ticket) -> list[str]:
    """Return the leases that a request may hold before it has a seat."""
    leases = [budget_lease(ticket)] if ticket.principal.has_budget else []
    if ticket.principal.max_queued is not None:
        leases.append(place_lease(ticket))
    return leases


def request_spend(principal: Principal) -> Spend | None:
    if limit := principal.requests_per_minute:
        return Spend(f"requests:{principal.name}", 1, limit, _MINUTE_S)
    return None


def token_spends(principal: Principal, tokens: int = 0) -> list[Spend]:
    spends = []
    if limit := principal.tokens_per_minute:
        spends.append(Spend(f"tokens:{principal.name}", tokens, limit, _MINUTE_S))
    if limit := principal.tokens_per_day:
        spends.append(Spend(f"daily-tokens:{principal.name}", tokens, limit, _DAY_S))
    return spends


def charge(principal: Principal, used: Usage) -> list[Spend]:
    spends = token_spends(principal, used.prompt_tokens + used.output_tokens)
    if request := request_spend(principal):
        spends.append(request)
    return spends


def reservation(ticket: Ticket) -> list[Spend]:
    """Return what to set aside on arrival: the forecast, where a budget could ever hold it."""
    spends = token_spends(ticket.principal)
    for spend in spends:
        output_tokens = ticket.sequences * ticket.output_tokens
        unlimited = ticket.demand.max_new_tokens is None
        if unlimited or ticket.prompt_tokens + output_tokens > spend.capacity:
            # Such a limit says little, and reserving it would shut out the caller's other work.
            output_tokens = min(output_tokens, spend.capacity // 4)
        spend.amount = min(ticket.prompt_tokens + output_tokens, spend.capacity)
    if request := request_spend(ticket.principal):
        spends.append(request)
    return spends


def running_holds(ticket: Ticket) -> list[Hold]:
    """Return what a request holds of its principal's limits while it runs."""
    principal = ticket.principal
    holds = []
    if limit := principal.max_concurrent:
        holds.append(Hold(f"running:{principal.name}", 1, limit))
    if limit := principal.max_kv_tokens:
        holds.append(Hold(f"running-kv:{principal.name}", min(ticket.kv_tokens, limit), limit))
    return holds


def waiting_holds(principal: Principal) -> list[Claim]:
    if principal.max_queued is None:
        return []
    return [Hold(f"waiting:{principal.name}", 1, principal.max_queued)]


def refusal(denial: Denial, drain_s: float) -> Refused:
    """Explain a denied reservation or place in the queue."""
    claim = denial.claim
    if not isinstance(claim, Spend):
        return Refused(Reason.QUEUE_BUDGET, "All your places in the queue are taken.", drain_s)
    requests = claim.counter.startswith("requests:")
    reason, unit = (
        (Reason.REQUEST_BUDGET, "requests") if requests else (Reason.TOKEN_BUDGET, "tokens")
    )
    period = "day" if claim.period_s == _DAY_S else "minute"
    message = f"Your budget of {claim.capacity} {unit} per {period} has too little left."
    return Refused(reason, message, denial.retry_after_s)


def refuse_if_never_within(ticket: Ticket) -> None:
    """Refuse a prompt that, by an exact count, a full budget could not hold."""
    tokens, principal = ticket.demand.counted_tokens, ticket.principal
    if not tokens or ticket.demand.hidden_context:
        return
    for budget in (principal.tokens_per_minute, principal.tokens_per_day, principal.max_kv_tokens):
        if budget and tokens > budget:
            message = f"The prompt has {tokens} tokens, and your whole budget is {budget}."
            raise Refused(Reason.NEVER_FITS, message)
