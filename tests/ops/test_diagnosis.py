from itertools import product

import pytest

from policies.diagnosis import Severity, Symptoms, diagnose
from policies.limit import Limit


@pytest.mark.parametrize(
    ("symptoms", "cause", "severity"),
    [
        (Symptoms(2), "none", Severity.FINE),
        (Symptoms(2, retractions_per_minute=1), "none", Severity.FINE),
        (Symptoms(0, down=2, waiting=9), "no_replica", Severity.CRITICAL),
        (Symptoms(2, waiting=900, limit=Limit.KNEE), "knee", Severity.BUSY),
        (Symptoms(2, limit=Limit.KNEE, shedding=True), "knee", Severity.WARNING),
        (Symptoms(2, limit=Limit.KV_POOL, kv_used_share=0.9), "kv_pool", Severity.BUSY),
        (Symptoms(2, limit=Limit.KV_POOL), "kv_pool", Severity.BUSY),
        (Symptoms(2, limit=Limit.KV_POOL, kv_used_share=0.1), "forecast", Severity.BUSY),
        (Symptoms(2, limit=Limit.TIME_PER_TOKEN), "gpu", Severity.BUSY),
        (Symptoms(2, limit=Limit.KNEE, retractions_per_minute=4), "retractions", Severity.WARNING),
        (Symptoms(1, down=1, limit=Limit.KNEE), "replica_down", Severity.WARNING),
        (Symptoms(2, redis_degraded=True), "redis_degraded", Severity.WARNING),
        (Symptoms(2, waiting=3), "own_limit", Severity.BUSY),
        (Symptoms(2, engine_waiting=3), "engine_queue", Severity.WARNING),
    ],
)
def test_symptoms_lead_to_their_cause(symptoms, cause, severity):
    finding = diagnose(symptoms)
    assert (finding.cause, finding.severity) == (cause, severity)


def test_every_limit_has_its_own_sentence_with_a_remedy():
    limits = [limit for limit in Limit if limit is not Limit.NONE]
    sentences = {
        diagnose(Symptoms(1, limit=limit, shedding=shedding)).sentence
        for limit, shedding in product([Limit.NONE, *limits], [True, False])
    }
    assert len(sentences) == 2 * len(Limit)
    assert all(": " in sentence and sentence.count(".") == 1 for sentence in sentences)
