"""The gateway's present state as one document, for the status page, scripts and the demo."""

from heapq import nlargest
from itertools import pairwise
from typing import Any

from gateway.admin.parts import Parts, known_retractions, kv_used_tokens, longest_wait_s
from gateway.admin.recent import Recent
from gateway.admin.recorder import CallerRecord
from policies.diagnosis import Symptoms, diagnose
from policies.replica import Replica
from policies.ticket import Outcome

Document = dict[str, Any]

_PRINCIPALS_SHOWN = 50


def status(parts: Parts, recent: Recent, now: float) -> Document:
    """None is unknown throughout."""
    settings, ledger = parts.settings, parts.gate.ledger
    sampled = recent.samples[-1].models
    redis = {"degraded": ledger.degraded, "gateways": ledger.gateways}
    return {
        "finding": _finding(parts, recent),
        "problems": _problems(parts),
        "order": settings.rules.order,
        "targets": {
            "ttft_s": settings.target_ttft,
            "tpot_s": settings.target_tpot,
            "itl_s": settings.target_itl,
        },
        "redis": redis if settings.redis_url else None,
        "running": sum(len(replica.running) for replica in parts.replicas),
        "waiting": sum(len(model.queue) for model in parts.models),
        "replicas": [_replica(each, parts, recent) for each in parts.replicas],
        "queues": [
            {
                "model": model.name,
                "waiting": len(model.queue),
                "size": settings.queue_size,
                "oldest_s": longest_wait_s(model, now),
                "replicas_serving": len(model.serving),
                "replicas_needed": parts.replicas_needed(model),
                "last_minute": recent.service(model.name) if model.name in sampled else {},
            }
            for model in parts.models
        ],
        "rejections_last_minute": dict(recent.rejections().most_common()),
        **_principals(parts),
        "history": _history(recent),
    }


def _finding(parts: Parts, recent: Recent) -> Document:
    # A model that has lost all its replicas may just have been retired, until someone asks for it.
    refusing = "no_replica" in recent.rejections()
    models = [
        model
        for model in parts.models
        if model.name in recent.samples[-1].models and (model.replicas or refusing)
    ]
    findings = {model.name: diagnose(recent.symptoms(model)) for model in models}
    if not findings:
        findings[""] = diagnose(Symptoms(sum(replica.serving for replica in parts.replicas)))
    model, finding = max(findings.items(), key=lambda pair: pair[1].severity)
    return {
        "cause": finding.cause,
        "severity": finding.severity.name.lower(),
        "sentence": finding.sentence,
        "model": model if finding.severity and len(findings) > 1 else None,
    }


def _problems(parts: Parts) -> list[str]:
    problems = [f"{name}: {problem}" for name, problem in parts.watcher.problems.items()]
    if parts.principals and parts.principals.fault:
        problems.append(f"The last good principals file is in use. {parts.principals.fault}")
    if parts.gate.admission.draining:
        problems.append("This gateway is shutting down, and takes no new requests.")
    return problems


def _replica(replica: Replica, parts: Parts, recent: Recent) -> Document:
    watched = parts.watcher.replicas[replica.name]
    retractions_known = known_retractions(replica) is not None
    return {
        "name": replica.name,
        "engine": watched.engine.name,
        "state": watched.state,
        "problem": watched.problem,
        "drained_by_hand": watched.drained_by_hand,
        "models": replica.facts.models,
        "in_flight": replica.in_flight,
        "knee": replica.facts.knee,
        "learned_knee": replica.learned_knee,
        "limit": replica.limit,
        "kv_pool_tokens": replica.facts.kv_tokens,
        "kv_forecast_tokens": replica.forecast_tokens,
        "kv_used_tokens": kv_used_tokens(replica),
        "engine_waiting": replica.reading.waiting,
        "retractions_last_minute": recent.retractions(replica.name) if retractions_known else None,
    }


def _principals(parts: Parts) -> Document:
    records = parts.recorder.callers
    waiting, running = parts.waiting_by_caller(), parts.running_by_caller()
    shown = [caller for caller, _ in (waiting + running).most_common(_PRINCIPALS_SHOWN)]
    shown += nlargest(_PRINCIPALS_SHOWN, records, key=lambda caller: records[caller].admitted)
    rows = []
    for caller in sorted(list(dict.fromkeys(shown))[:_PRINCIPALS_SHOWN]):
        record = records.get(caller) or CallerRecord()
        rows.append(
            {
                "name": caller[0],
                "class": caller[1],
                "waiting": waiting[caller],
                "running": running[caller],
                "admitted": record.admitted,
                "good": record.good,
                "refused": sum(record.rejections.values()),
                "mean_wait_s": record.queue_time_s / record.admitted if record.admitted else None,
                "prompt_tokens": record.prompt_tokens,
                "output_tokens": record.output_tokens,
                "asked_tokens": record.asked_tokens,
                "unused_tokens": record.unused_tokens,
            }
        )
    return {"principals": rows, "principals_not_shown": len(records | waiting) - len(rows)}


def _history(recent: Recent) -> Document:
    """Return a value for each second, oldest first."""
    samples = list(recent.samples)
    totals = {
        "good": [sum(model.good for model in each.models.values()) for each in samples],
        "completed": [
            sum(model.outcomes[Outcome.COMPLETED] for model in each.models.values())
            for each in samples
        ],
        "refused": [each.rejections.total() for each in samples],
    }
    return {
        "waiting": [each.waiting for each in samples[1:]],
        "running": [each.running for each in samples[1:]],
        **{name: [b - a for a, b in pairwise(counts)] for name, counts in totals.items()},
    }
