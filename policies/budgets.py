"""A principal's limits, as claims on the shared counters.

A request reserves its forecast on arrival. While it runs, it also commits the rest of what it
could spend, and what is spent and committed together stays within twice the budget.
"""

from policies.claims import Claim, Counters, Denial, Hold, Spend
from policies.principal import Principal
from policies.refusal import Reason, Refused
from policies.ticket import Ticket, Usage

_MINUTE_S = 60.0
_DAY_S = 86400.0


def budget_lease(ticket: Ticket) -> str:
    return ticket.request.id + "/budget"


def place_lease(ticket: Ticket) -> str:
    return ticket.request.id + "/place"


def arrival_leases(ticket: Ticket) -> list[str]:
    """Return the leases that a request may hold before it is dispatched."""
    leases = [budget_lease(ticket)] if ticket.request.principal.has_budget else []
    if ticket.request.principal.max_queued is not None:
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


def tokens_to_reserve(ticket: Ticket) -> int:
    """Return the forecast, where the caller's limit says anything and a budget could hold it."""
    if (budget := ticket.request.principal.token_budget) is None:
        return 0
    tokens = ticket.size.prompt_tokens + ticket.size.sequences * ticket.size.output_tokens
    if tokens > budget or ticket.request.demand.max_new_tokens != ticket.size.limit_tokens:
        tokens = ticket.size.prompt_tokens
    return min(tokens, budget)


def reservation(ticket: Ticket) -> list[Spend]:
    return charge(ticket.request.principal, Usage(ticket.reserved_tokens, 0))


def running_holds(ticket: Ticket, counters: Counters, now: float) -> list[Hold]:
    """Return what a request holds of its principal's limits while it runs."""
    principal = ticket.request.principal
    holds = []
    if limit := principal.max_concurrent:
        holds.append(Hold(f"running:{principal.name}", 1, limit))
    if limit := principal.max_kv_tokens:
        holds.append(Hold(f"running-kv:{principal.name}", min(ticket.size.kv_tokens, limit), limit))
    if tokens := _tokens_to_commit(ticket):
        room = min(each.capacity + counters.left(each, now) for each in token_spends(principal))
        holds.append(Hold(_committed(principal), tokens, max(0, int(room))))
    return holds


def running_counters(principal: Principal) -> list[str]:
    return [f"running:{principal.name}", f"running-kv:{principal.name}", _committed(principal)]


def overdraft(ticket: Ticket, counters: Counters, now: float) -> Refused | None:
    """Refuse a request that its budget cannot cover, with no other left to settle."""
    tokens = _tokens_to_commit(ticket)
    if not tokens or counters.held(_committed(ticket.request.principal)):
        return None
    denials = []
    for spend in token_spends(ticket.request.principal):
        left = counters.left(spend, now)
        if tokens > int(spend.capacity + left):
            lacking = max(tokens - spend.capacity, 0) - left
            denials.append(Denial(spend, lacking * spend.period_s / spend.capacity))
    return refusal(max(denials, key=lambda each: each.retry_after_s), 0) if denials else None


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
    """Refuse a request that alone would pass a limit, since no wait would help."""
    principal, demand = ticket.request.principal, ticket.request.demand
    exact_tokens = 0 if demand.hidden_context else demand.counted_tokens
    if budget := principal.token_budget:
        if exact_tokens > budget:
            message = f"The prompt has {exact_tokens} tokens, and your whole budget is {budget}."
            raise Refused(Reason.NEVER_FITS, message)
        if (tokens := _most_spent(ticket, budget)) > 2 * budget:
            raise _too_large(f"could spend {tokens} tokens, over twice your budget of {budget}")
    if limit := principal.max_kv_tokens:
        tokens = ticket.size.prompt_tokens * demand.choices + _most_output(ticket, open_tokens=0)
        if tokens > limit:
            raise _too_large(f"could hold {tokens} KV tokens, and your max_kv_tokens is {limit}")


def _too_large(why: str) -> Refused:
    fix = "shorten the prompt, or ask for fewer choices or a lower max_tokens"
    return Refused(Reason.NEVER_FITS, f"The request {why}: {fix}.")


def _committed(principal: Principal) -> str:
    return f"committed:{principal.name}"


def _tokens_to_commit(ticket: Ticket) -> int:
    """It is at least one, so that even a request that has reserved it all waits for room."""
    budget = ticket.request.principal.token_budget
    return max(1, _most_spent(ticket, budget) - ticket.reserved_tokens) if budget else 0


def _most_spent(ticket: Ticket, budget: int) -> int:
    return ticket.size.prompt_tokens + _most_output(ticket, open_tokens=budget)


def _most_output(ticket: Ticket, open_tokens: int) -> int:
    """One answer that may stop early counts as `open_tokens` at most.

    Most clients set no limit or a huge one, and must still be served under a small budget.
    """
    limit = ticket.size.limit_tokens
    last = limit if ticket.request.demand.forced else min(limit, open_tokens)
    return (ticket.size.sequences - 1) * limit + last
