"""Replays one schedule on more replicas, and at more load, to find what is enough."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from gateway.loadtest.fronts import Front
from gateway.loadtest.records import Record, Targets
from gateway.loadtest.replay import replay
from gateway.loadtest.schedule import Request
from gateway.loadtest.sizing.search import capacity, last_true, last_true_near
from gateway.loadtest.trial import Terms
from gateway.simulator.profile import Profile

CLIFF_SHARE = 0.5
MOST_REPLICAS = 1024
MOST_LOAD = 32

SAMPLE_REQUESTS = 1500
LONG_REQUESTS = 3 * SAMPLE_REQUESTS

_STRETCHES = 5


@dataclass(frozen=True, slots=True)
class Trial:
    good_share: float
    most_open: int


@dataclass(slots=True)
class Planner:
    """A load is a multiple of the schedule's own."""

    requests: Sequence[Request]
    profile: Profile
    front: Front
    targets: Targets
    share: float
    on_trial: Callable[["Planner", int, float, Trial], object] = lambda *_: None
    guide: "Planner | None" = None
    """A planner for a similar profile or schedule. Each search starts from its answer."""
    close: float = 1.03
    """Loads within this ratio are interpolated between, or for the cliff within its square."""
    trials: dict[tuple[int, float], Trial] = field(default_factory=dict, init=False)
    """By replicas and load."""
    _limits: dict[tuple[int, float], float] = field(default_factory=dict, init=False)

    def trial(self, replicas: int, load: float = 1) -> Trial:
        if (replicas, load) not in self.trials:
            requests = self.requests
            if load != 1:
                requests = [replace(r, offset_s=r.offset_s / load) for r in requests]
            cutoff_s = last_chance_s(requests, self.targets)
            terms = Terms(self.targets, cutoff_s, sample_every_s=math.inf)
            run = replay(requests, [self.profile] * replicas, self.front, terms, count_gaps=False)
            good = sum(record.is_good(self.targets) for record in run.records)
            trial = Trial(good / len(requests), _most_open(run.records))
            self.trials[replicas, load] = trial
            self.on_trial(self, replicas, load, trial)
        return self.trials[replicas, load]

    def replicas_needed(self) -> int | None:
        """None if the share is missed even where every request has a replica to itself."""

        def too_few(replicas: int) -> bool:
            trial = self.trial(replicas)
            return trial.good_share < self.share and trial.most_open > replicas

        # Shares are noisy, so never look past a count that is already known to be enough.
        enough = [
            n for (n, load), t in self.trials.items() if load == 1 and t.good_share >= self.share
        ]
        most = min(enough, default=MOST_REPLICAS) - 1
        guess = self.guide and self.guide.replicas_needed()
        if guess and most:
            replicas = last_true_near(too_few, most, guess - 1) + 1
        else:
            replicas = last_true(too_few, most) + 1
        return replicas if self.trial(replicas).good_share >= self.share else None

    def most_load(self, replicas: int, share: float) -> float:
        """Return the highest load, up to `MOST_LOAD`, at which so many are on target."""

        def measure(load: float) -> float:
            return self.trial(replicas, load).good_share

        if (replicas, share) not in self._limits:
            start = self._start(replicas, share)
            close = self.close if share >= self.share else self.close**2
            stride = close if self.guide else 1.5
            bounds = (1 / MOST_LOAD, MOST_LOAD)
            load = capacity({start: measure(start)}, share, bounds, measure, stride, close)
            if (replicas, 1) in self.trials and measure(1) >= share:
                load = max(load, 1)
            self._limits[replicas, share] = load
        return self._limits[replicas, share]

    def curve(self, replicas: int) -> list[tuple[float, float]]:
        """Return the share on target at each load that was tried on so many replicas."""
        trials = self.trials.items()
        return sorted((load, trial.good_share) for (n, load), trial in trials if n == replicas)

    def _start(self, replicas: int, share: float) -> float:
        guide = self.guide
        if share >= self.share:
            guess = guide.most_load(replicas, share) if guide else 1
            return guess if guess > self.close else 1
        start = self.most_load(replicas, self.share)
        if guide and (guides := guide.most_load(replicas, self.share)):
            start *= guide.most_load(replicas, share) / guides
        return min(start or 1, MOST_LOAD)


def sample(requests: Sequence[Request]) -> list[Request]:
    """Return evenly spaced stretches of a schedule, joined end to end."""
    kept: dict[str, Request] = {}
    length, joined_s = SAMPLE_REQUESTS // _STRETCHES, 0.0
    for number in range(_STRETCHES):
        start = (2 * number + 1) * len(requests) // (2 * _STRETCHES) - length // 2
        shift_s = joined_s - requests[start].offset_s
        for request in requests[start : start + length]:
            if all(earlier in kept for earlier in request.awaited):
                kept[request.id] = replace(request, offset_s=request.offset_s + shift_s)
        joined_s = requests[start + length].offset_s + shift_s
    return list(kept.values()) if joined_s else []


def last_chance_s(requests: Sequence[Request], targets: Targets) -> float | None:
    """Return when nothing can be on target any more, so a backlog need not be played out.

    There is no such time for a later turn, nor for batch work, which may wait.
    """
    if any(request.after is not None or request.is_batch for request in requests):
        return None
    return max(r.offset_s + targets.ttft_s + r.output_tokens * targets.tpot_s for r in requests)


def _most_open(records: Sequence[Record]) -> int:
    changes = [(r.dispatched_s, 1) for r in records if r.dispatched_s is not None]
    changes += [(r.ended_s, -1) for r in records if r.ended_s is not None]
    return max(accumulate(change for _, change in sorted(changes)))
