"""The settings that must be alike on all gateways of a fleet, as text to compare and to show."""

import hashlib
from collections.abc import Iterable
from dataclasses import fields

from gateway.ledger.agreement import Terms
from gateway.principals import Principals
from gateway.settings import Settings
from policies.principal import Principal

_DURATIONS = "target_ttft", "target_tpot", "target_itl"
_LONGEST_SHOWN = 200
_NUMBERS = [
    each.name for each in fields(Principal) if each.type in (float, int | None, float | None)
]


def terms_of(settings: Settings, principals: Principals | None) -> Terms:
    terms = {}
    for name in _DURATIONS:
        seconds = getattr(settings, name)
        terms[name.upper()] = f"{seconds:g}s" if seconds else "unset"
    terms["QUEUE_ORDER"] = settings.config.order.value
    # KNEE and KV_TOKENS count through each replica, so that two spellings of one limit agree.
    replicas = sorted(
        f"{each.name}{_limits(each.knee or settings.knee, each.kv_tokens or settings.kv_tokens)}"
        for each in settings.replicas
    )
    shown = ", ".join(replicas)
    terms["REPLICAS"] = shown if len(shown) <= _LONGEST_SHOWN else _digest(replicas, "replicas")
    terms["PRINCIPALS_FILE"] = (
        _digest(map(_limits_of, principals.listed.values()), "principals")
        if principals
        else "unset"
    )
    return terms


def _limits(knee: int | None, kv_tokens: int | None) -> str:
    given = [f"knee {knee}"] * bool(knee) + [f"{kv_tokens} KV tokens"] * bool(kv_tokens)
    return f" ({', '.join(given)})" if given else ""


def _limits_of(principal: Principal) -> str:
    """Keys are no part of it, so nothing can be learned of them from the digest."""
    return repr([principal.name, *(getattr(principal, name) for name in _NUMBERS)])


def _digest(lines: Iterable[str], noun: str) -> str:
    ordered = sorted(lines)
    digest = hashlib.sha256("\n".join(ordered).encode()).hexdigest()[:8]
    return f"{len(ordered)} {noun} whose limits hash to {digest}"
