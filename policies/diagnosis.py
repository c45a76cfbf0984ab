"""What limits a model's replicas now, and what the operator can do about it, in one sentence."""

from dataclasses import dataclass
from enum import IntEnum

from policies.limit import Limit

_FORECAST_FAR_ABOVE_USE = 0.5


class Severity(IntEnum):
    FINE = 0
    BUSY = 1  # Requests wait, which is admission doing its job.
    WARNING = 2
    CRITICAL = 3


@dataclass(frozen=True, slots=True)
class Symptoms:
    """One model over the last while. None is unknown."""

    serving: int
    down: int = 0
    waiting: int = 0
    only_batch_waits: bool = False
    limit: Limit = Limit.NONE  # The one that bound most often.
    shedding: bool = False
    retractions_per_minute: float = 0.0
    engine_waiting: int = 0  # The fewest seen, so that a request passing through does not count.
    kv_used_share: float | None = None
    targets_set: bool = False
    redis_degraded: bool = False


@dataclass(frozen=True, slots=True)
class Finding:
    cause: str
    severity: Severity
    sentence: str


def diagnose(symptoms: Symptoms) -> Finding:
    """Return the finding that most needs acting on."""
    if not symptoms.serving:
        return Finding(
            "no_replica",
            Severity.CRITICAL,
            "No replica is serving, so every request is refused: "
            "start or resume one, or run `kneegate check` to see why none answers.",
        )
    if symptoms.retractions_per_minute > 1:
        return Finding(
            "retractions",
            Severity.WARNING,
            f"Engines retracted {symptoms.retractions_per_minute:.0f} running requests in the "
            "last minute: stop traffic that bypasses the gateway, or lower KV_TOKENS.",
        )
    if symptoms.redis_degraded:
        return Finding(
            "redis_degraded",
            Severity.WARNING,
            "Redis is out of reach, so this gateway keeps to its own share of every limit: "
            "bring Redis back, and shared limits resume by themselves.",
        )
    if symptoms.down:
        return Finding(
            "replica_down",
            Severity.WARNING,
            f"{symptoms.down} of {symptoms.serving + symptoms.down} replicas "
            f"{'is' if symptoms.down == 1 else 'are'} down and the rest carry the load: "
            "restart the engine, and it rejoins by itself.",
        )
    if symptoms.limit is not Limit.NONE or symptoms.shedding:
        cause, why, remedy = _bottleneck(symptoms)
        if symptoms.shedding:
            return Finding(
                cause, Severity.WARNING, f"Requests are refused because {why}: {remedy}."
            )
        if symptoms.only_batch_waits:
            sentence = f"Only batch requests wait, because {why}: nothing needs doing."
            return Finding(cause, Severity.BUSY, sentence)
        return Finding(cause, Severity.BUSY, f"Requests wait because {why}: {remedy}.")
    if symptoms.waiting:
        return Finding(
            "own_limit",
            Severity.BUSY,
            "Requests wait only on their own principal's limits while replicas have room: "
            "raise its max_concurrent or max_kv_tokens if it should get more.",
        )
    if symptoms.engine_waiting:
        remedy = "lower the knee" if symptoms.targets_set else "set TARGET_TTFT and TARGET_TPOT"
        return Finding(
            "engine_queue",
            Severity.WARNING,
            f"Requests wait inside the engines, where the gateway cannot order them: {remedy}, "
            "and check that no traffic bypasses the gateway.",
        )
    return Finding("none", Severity.FINE, "Nothing limits the fleet: requests start as they come.")


def _bottleneck(symptoms: Symptoms) -> tuple[str, str, str]:
    used_share = symptoms.kv_used_share
    match symptoms.limit:
        case Limit.KV_POOL if used_share is not None and used_share < _FORECAST_FAR_ABOVE_USE:
            return (
                "forecast",
                f"forecasts fill the KV pool while only {used_share:.0%} of it is in use",
                "have callers stream and set max_tokens near what they need",
            )
        case Limit.KV_POOL:
            return "kv_pool", "the KV pool is full", "enlarge it (FP8 cache) or add a replica"
        case Limit.KNEE:
            remedy = "add a replica, or raise the knee if tokens are faster than you need"
            return "knee", "the replicas are at their knee", remedy
        case Limit.PACING:
            remedy = "add a replica, or relax TARGET_ITL"
            return "pacing", "prompts are spaced out to keep token gaps short", remedy
        case Limit.TIME_PER_TOKEN:
            remedy = "add a replica, or relax TARGET_TPOT"
            return "gpu", "the GPUs are full and one more stream would slow the rest", remedy
        case Limit.FIRST_TOKEN:
            remedy = "add a replica, or relax TARGET_TTFT"
            return "gpu", "the GPUs are busy with the prompts ahead of them", remedy
    return "overload", "more arrive than the replicas can serve", "add a replica"
