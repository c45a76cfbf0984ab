"""The gateway's present state as one document, for the status page, scripts and the demo."""

from heapq import nlargest
from itertools import pairwise, product
from operator import itemgetter
from typing import Any

from gateway.admin.parts import (
    Parts,
    cache_tokens,
    known_retractions,
    kv_used_tokens,
    longest_wait_s,
)
from gateway.admin.recent import Recent
from gateway.admin.recorder import Caller, CallerRecord, Recorder
from gateway.admin.symptoms import findings
from policies.diagnosis import Finding
from policies.lifecycle import Outcome
from policies.model import Model
from policies.principal import ServiceClass
from policies.replica import Replica

Document = dict[str, Any]

_PRINCIPALS_SHOWN = 50


def status(parts: Parts, recent: Recent, now: float) -> Document:
    """None is unknown throughout."""
    settings, ledger = parts.settings, parts.gate.ledger
    sampled = recent.samples[-1].models
    models = parts.models
    orders = {model.order for model in models}
    redis = {"degraded": ledger.degraded, "gateways": ledger.gateways}
    finding, *other_findings = map(_finding, findings(parts, recent, now))
    return {
        "finding": finding,
        "other_findings": other_findings,
        "problems": _problems(parts),
        "mode": settings.mode,
        "order": orders.pop() if len(orders) == 1 else settings.config.order,
        "targets": settings.config.targets._asdict(),
        "redis": redis if settings.redis_url else None,
        "running": sum(len(replica.running) for replica in parts.replicas),
        "waiting": parts.gate.admission.scheduler.size,
        "replicas": [_replica(each, parts, recent) for each in parts.replicas],
        "queues": [
            {
                "model": model.name,
                "waiting": len(model.queue),
                "size": settings.queue_size,
                "order": model.order,
                "targets": model.targets._asdict(),
                "has_targets": parts.has_targets(model),
                "oldest_s": longest_wait_s(model, now),
                "replicas_serving": len(model.serving),
                "replicas_needed": parts.replicas_needed(model),
                "last_minute": recent.service(model.name) if model.name in sampled else {},
                "sessions": _sessions(model, recent, now),
                "fallbacks": dict(parts.recorder.models[model.name].fallbacks),
                "if_enforcing": _if_enforcing(parts.recorder, model.name),
            }
            for model in models
        ],
        "rejections_last_minute": dict(recent.rejections().most_common()),
        **_principals(parts, recent, now),
        "history": _history(recent),
    }


def _finding(finding: Finding) -> Document:
    return {
        "cause": finding.cause,
        "severity": finding.severity.name.lower(),
        "sentence": finding.sentence,
        "model": finding.model,
        "hit": finding.hit,
    }


def _problems(parts: Parts) -> list[str]:
    problems = [f"{name}: {problem}" for name, problem in parts.watcher.problems.items()]
    for kind, file in parts.files.items():
        if file and file.fault:
            problems.append(f"The last good {kind} file is in use. {file.fault}")
    return problems + parts.unserved_models()


def _sessions(model: Model, recent: Recent, now: float) -> Document | None:
    if not (figures := model.sessions.figures(now)):
        return None
    return {
        "resident": figures.resident,
        "waiting": figures.waiting,
        "longest_wait_s": figures.longest_wait_s,
        "carried": figures.carried,
        "hit_rate_last_minute": recent.returns(model.name).hit_share,
        "resident_tokens": round(sum(each.cache.resident_tokens for each in model.serving)),
        "cache_tokens": round(sum(cache_tokens(each) or 0 for each in model.serving)) or None,
    }


def _if_enforcing(recorder: Recorder, model: str) -> Document | None:
    """Return the totals since the gateway started, the commonest cause first."""
    if not recorder.observing:
        return None
    record = recorder.models[model]
    waits = record.would_wait.total()
    return {
        "requests": sum(record.outcomes.values()),
        "would_wait": dict(record.would_wait.most_common()),
        "mean_wait_s": record.would_wait_s / waits if waits else None,
        "would_refuse": dict(record.would_refuse.most_common()),
    }


def _replica(replica: Replica, parts: Parts, recent: Recent) -> Document:
    watched = parts.watcher.replicas[replica.name]
    retractions_known = known_retractions(replica) is not None
    return {
        "name": replica.name,
        "engine": watched.engine.name,
        "state": watched.state,
        "problem": watched.problem,
        "drained_by_hand": watched.drained_by_hand,
        "models": replica.info.models,
        "in_flight": replica.in_flight,
        "knee": replica.info.knee,
        "learned_knee": replica.learned_knee,
        "limit": replica.limit,
        "kv_pool_tokens": replica.info.kv_tokens,
        "kv_forecast_tokens": replica.forecast_tokens,
        "kv_used_tokens": kv_used_tokens(replica),
        "engine_waiting": replica.stats.waiting,
        "retractions_last_minute": recent.retractions(replica.name) if retractions_known else None,
    }


def _principals(parts: Parts, recent: Recent, now: float) -> Document:
    """List first those who are harmed now, then those with most going on, refusals included."""
    records = parts.recorder.callers
    waiting, running = parts.waiting_by_caller(), parts.running_by_caller()
    harmed = recent.harmed_principals()

    def rank(caller: Caller) -> tuple[int, int]:
        return harmed[caller[0]], waiting[caller] + running[caller]

    # Ranking thousands of idle principals by that key too would pause the streams.
    requests = [each.admitted + each.refused for each in records.values()]
    busiest = map(
        itemgetter(0),
        nlargest(_PRINCIPALS_SHOWN, zip(records, requests, strict=True), key=itemgetter(1)),
    )
    hit = filter(records.__contains__, product(harmed, ServiceClass))
    rows, listed = [], parts.principals.listed if parts.principals else {}
    for caller in nlargest(
        _PRINCIPALS_SHOWN, dict.fromkeys([*busiest, *hit, *waiting, *running]), key=rank
    ):
        record = records.get(caller) or CallerRecord()
        rows.append(
            {
                "name": caller[0],
                "class": caller[1],
                "waiting": waiting[caller],
                "running": running[caller],
                "admitted": record.admitted,
                "good": record.good,
                "refused": record.refused,
                "failed": record.failed,
                "mean_wait_s": record.queue_time_s / record.admitted if record.admitted else None,
                "prompt_tokens": record.prompt_tokens,
                "output_tokens": record.output_tokens,
                "asked_tokens": record.asked_tokens,
                "unused_tokens": record.unused_tokens,
                "would_wait": record.would_wait if parts.recorder.observing else None,
                "would_refuse": record.would_refuse if parts.recorder.observing else None,
                "budgets": parts.budgets(listed[caller[0]], now) if caller[0] in listed else {},
            }
        )
    callers = len(records) + sum(caller not in records for caller in waiting)
    return {"principals": rows, "principals_not_shown": callers - len(rows)}


def _history(recent: Recent) -> Document:
    """Return a value for each second, oldest first."""
    samples = list(recent.samples)
    totals = {
        "good": [sum(model.good for model in each.models.values()) for each in samples],
        **{
            outcome.value: [
                sum(model.outcomes[outcome] for model in each.models.values()) for each in samples
            ]
            for outcome in (Outcome.COMPLETED, Outcome.FAILED)
        },
        "refused": [each.rejections.total() for each in samples],
    }
    return {
        "waiting": [each.waiting for each in samples[1:]],
        "running": [each.running for each in samples[1:]],
        **{name: [b - a for a, b in pairwise(counts)] for name, counts in totals.items()},
    }
