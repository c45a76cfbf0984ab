"""The last two minutes, sampled once a second: what rates and the diagnosis are made from."""

from collections import Counter, deque
from dataclasses import dataclass
from itertools import chain
from operator import sub
from statistics import fmean

from gateway.admin.histogram import quantile
from gateway.admin.parts import Parts, waiting_for
from gateway.admin.recorder import GAP_BOUNDS_S, WAIT_BOUNDS_S, ModelRecord
from policies.diagnosis import Symptoms
from policies.limit import Limit
from policies.model import Model
from policies.principal import ServiceClass
from policies.refusal import Reason
from policies.ticket import Outcome

INTERVAL_S = 1.0
_KEPT = 131  # Two minutes, and the seconds over which the first rate is taken.
_MINUTE = 60
_MOMENT = 5  # A limit comes and goes with each request, so the diagnosis looks this far back.
_SHED = (Reason.QUEUE_FULL, Reason.QUEUE_TIMEOUT, Reason.OVERLOADED)


@dataclass(frozen=True, slots=True)
class ModelSample:
    waiting: int
    waiting_classes: set[ServiceClass]
    limits: Counter[Limit]
    engine_waiting: int
    outcomes: dict[Outcome, int]
    good: int
    output_tokens: int
    counts: dict[str, list[int]]


@dataclass(frozen=True, slots=True)
class Sample:
    at: float
    running: int
    models: dict[str, ModelSample]
    retractions: dict[str, int]
    rejections: Counter[str]

    @property
    def waiting(self) -> int:
        return sum(model.waiting for model in self.models.values())


class Recent:
    def __init__(self, parts: Parts) -> None:
        self.samples: deque[Sample] = deque(maxlen=_KEPT)
        self._parts = parts

    def sample(self, now: float) -> None:
        parts = self._parts
        records = parts.recorder.models
        self.samples.append(
            Sample(
                now,
                sum(len(replica.running) for replica in parts.replicas),
                {model.name: _sample(model, records[model.name]) for model in parts.models},
                {each.name: each.retractions for each in parts.replicas if each.retractions},
                parts.recorder.rejections.copy(),
            )
        )

    def rejections(self, samples: int = _MINUTE) -> Counter[str]:
        return self.samples[-1].rejections - self._ago(samples).rejections

    def retractions(self, replica: str) -> int:
        """Return how many there were in the last minute."""
        now, then = (
            each.retractions.get(replica, 0) for each in (self._ago(0), self._ago(_MINUTE))
        )
        return max(0, now - then)

    def service(self, model: str) -> dict[str, float | None]:
        """Return a model's rates and latencies over the last minute. Waits leave out batch."""
        window = [each for each in list(self.samples)[-_MINUTE - 1 :] if model in each.models]
        first, last = window[0].models[model], window[-1].models[model]
        span_s = window[-1].at - window[0].at
        counted = {f"{each}_per_s": last.outcomes[each] - first.outcomes[each] for each in Outcome}
        counted["good_per_s"] = last.good - first.good
        counted["output_tokens_per_s"] = last.output_tokens - first.output_tokens
        service = {name: count / span_s if span_s else None for name, count in counted.items()}
        for name, counts in last.counts.items():
            bounds = GAP_BOUNDS_S if name == "token_gap" else WAIT_BOUNDS_S
            new_counts = list(map(sub, counts, first.counts[name]))
            service[f"{name}_p50_s"] = quantile(bounds, new_counts, 0.5)
            service[f"{name}_p99_s"] = quantile(bounds, new_counts, 0.99)
        return service

    def symptoms(self, model: Model) -> Symptoms:
        parts = self._parts
        moment = [each.models.get(model.name) for each in list(self.samples)[-_MOMENT:]]
        seen = [each for each in moment if each]
        limits = sum((each.limits for each in seen), _limits(model))
        classes = Counter(chain(_waiting_classes(model), *(each.waiting_classes for each in seen)))
        refused = seen[-1].outcomes[Outcome.REFUSED] - seen[0].outcomes[Outcome.REFUSED]
        shares = [each.reading.kv_used_share for each in model.serving]
        known_shares = [share for share in shares if share is not None]
        return Symptoms(
            serving=len(model.serving),
            down=sum(not (each.facts.healthy or each.facts.draining) for each in model.replicas),
            waiting=len(model.queue),
            # An interactive request that is caught passing through a batch queue does not count.
            only_batch_waits=classes[ServiceClass.BATCH] > 2 * classes[ServiceClass.INTERACTIVE],
            limit=max(limits, key=limits.__getitem__, default=Limit.NONE),
            shedding=refused > 0 and any(each in self.rejections(_MOMENT) for each in _SHED),
            retractions_per_minute=sum(self.retractions(each.name) for each in model.replicas),
            engine_waiting=min(each.engine_waiting for each in seen),
            kv_used_share=fmean(known_shares) if known_shares else None,
            targets_set=parts.gate.admission.rules.learning,
            redis_degraded=parts.gate.ledger.degraded,
        )

    def _ago(self, samples: int) -> Sample:
        return self.samples[max(0, len(self.samples) - 1 - samples)]


def _waiting_classes(model: Model) -> set[ServiceClass]:
    return {ticket.service_class for ticket in waiting_for(model)}


def _limits(model: Model) -> Counter[Limit]:
    return Counter(each.limit for each in model.serving if each.limit is not Limit.NONE)


def _sample(model: Model, record: ModelRecord) -> ModelSample:
    return ModelSample(
        len(model.queue),
        _waiting_classes(model),
        _limits(model),
        sum(replica.reading.waiting or 0 for replica in model.serving),
        record.outcomes.copy(),
        record.good,
        record.output_tokens,
        {
            "queue_time": record.queue_times[ServiceClass.INTERACTIVE].counts.copy(),
            "first_token": record.first_tokens[ServiceClass.INTERACTIVE].counts.copy(),
            "token_gap": record.gaps.counts.copy(),
        },
    )
