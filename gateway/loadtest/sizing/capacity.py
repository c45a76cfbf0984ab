"""Replays one schedule on more replicas, and at more load, to find what is enough."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from gateway.loadtest.fronts import Front
from gateway.loadtest.records import Record, Targets
from gateway.loadtest.replay import replay
from gateway.loadtest.schedule import Request
from gateway.loadtest.sizing.search import last_true, last_true_near
from gateway.loadtest.trial import Terms
from gateway.simulator.profile import Profile

CLIFF_SHARE = 0.5
MOST_REPLICAS = 1024
MOST_LOAD = 32

_LOAD_STEP = 1.02
_MOST_STEPS = math.ceil(math.log(MOST_LOAD, _LOAD_STEP))


@dataclass(frozen=True, slots=True)
class Trial:
    good_share: float
    most_open: int


@dataclass(frozen=True, slots=True)
class Margins:
    """Multiples of the schedule's load. The search runs from one to `MOST_LOAD`."""

    on_target_to: float
    cliff_at: float


@dataclass(slots=True)
class Planner:
    requests: Sequence[Request]
    profile: Profile
    front: Front
    targets: Targets
    share: float
    on_trial: Callable[[Profile, int, float, Trial], object] = lambda *_: None
    guide: "Planner | None" = None
    """A planner for a similar profile. Each search starts from its answer."""
    trials: dict[tuple[int, int], Trial] = field(default_factory=dict, init=False)
    """By replicas, and by steps of load above the schedule's."""

    def trial(self, replicas: int, steps: int = 0) -> Trial:
        if (replicas, steps) not in self.trials:
            load = _LOAD_STEP**steps
            requests = [replace(r, offset_s=r.offset_s / load) for r in self.requests]
            terms = Terms(self.targets, cutoff_s=_last_chance_s(requests, self.targets))
            run = replay(requests, [self.profile] * replicas, self.front, terms)
            good = sum(record.is_good(self.targets) for record in run.records)
            trial = Trial(good / len(requests), _most_open(run.records))
            self.trials[replicas, steps] = trial
            self.on_trial(self.profile, replicas, load, trial)
        return self.trials[replicas, steps]

    def replicas_needed(self) -> int | None:
        """None if the share is missed even where every request has a replica to itself."""

        def too_few(replicas: int) -> bool:
            trial = self.trial(replicas)
            return trial.good_share < self.share and trial.most_open > replicas

        # Shares are noisy, so never look past a count that is already known to be enough.
        enough = [
            n for (n, steps), t in self.trials.items() if not steps and t.good_share >= self.share
        ]
        most = min(enough, default=MOST_REPLICAS) - 1
        guess = self.guide and self.guide.replicas_needed()
        if guess and most:
            replicas = last_true_near(too_few, most, guess - 1) + 1
        else:
            replicas = last_true(too_few, most) + 1
        return replicas if self.trial(replicas).good_share >= self.share else None

    def margins(self, replicas: int) -> Margins:
        on_target = self._last_step(replicas, self.share)
        standing = self._last_step(replicas, CLIFF_SHARE)
        return Margins(_LOAD_STEP**on_target, _LOAD_STEP ** (standing + 1))

    def curve(self, replicas: int) -> list[tuple[float, float]]:
        """Return the share on target at each load that was tried on so many replicas."""
        return sorted(
            (_LOAD_STEP**steps, trial.good_share)
            for (count, steps), trial in self.trials.items()
            if count == replicas
        )

    def _last_step(self, replicas: int, share: float) -> int:
        """Return the last step of load at which the share holds, or -1."""
        start = max(0, self._last_step(replicas, self.share)) if share < self.share else 0

        def holds(steps: int) -> bool:
            return self.trial(replicas, start + steps).good_share >= share

        if not holds(0):
            return -1
        if self.guide and start < _MOST_STEPS:
            guess = self.guide._last_step(replicas, share) - start
            return start + last_true_near(holds, _MOST_STEPS - start, guess)
        return start + last_true(holds, _MOST_STEPS - start, first=8)


def _last_chance_s(requests: Sequence[Request], targets: Targets) -> float | None:
    """Return when nothing can be on target any more, so a backlog need not be played out."""
    if any(request.after is not None for request in requests):
        return None
    return max(r.offset_s + targets.ttft_s + r.output_tokens * targets.tpot_s for r in requests)


def _most_open(records: Sequence[Record]) -> int:
    changes = [(r.dispatched_s, 1) for r in records if r.dispatched_s is not None]
    changes += [(r.ended_s, -1) for r in records if r.ended_s is not None]
    return max(accumulate(change for _, change in sorted(changes)))
