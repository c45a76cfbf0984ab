"""What a replica's time goes into, learned from how long stretches of its work take.

Time is a sum of six terms, each an amount of work times its cost. The costs are the state of an
extended Kalman filter, kept as logarithms: they stay positive, and no time scale is built in.
They drift mostly together, as when a GPU's clock drops, and only slowly apart.
"""

import math
from operator import mul
from typing import NamedTuple


class Work(NamedTuple):
    steps: float = 0.0
    decoded_tokens: float = 0.0
    read_tokens: float = 0.0  # KV tokens held, summed over the steps.
    prefill_tokens: float = 0.0
    attention_pairs: float = 0.0
    round_trips: float = 0.0


# Where to start, in steps. Only the proportions matter, and each may be off several-fold.
_GUESS = Work(1.0, 1 / 200, 1 / 100_000, 1 / 200, 1 / 4_000_000, 0.5)
_GUESS_VARIANCE = 1.0
_FARTHEST_FROM_GUESS = 7.0
_NOISE_VARIANCE = 0.05**2
_COMMON_DRIFT_VARIANCE = 0.01**2
_OWN_DRIFT_VARIANCE = 0.004**2
_TERMS = range(len(_GUESS))


class Costs:
    def __init__(self) -> None:
        self.samples = 0
        self.each_s = Work()  # All zero until the first sample.
        self._logs = [0.0 for _ in _TERMS]  # Of each cost over its guess.
        self._covariance = [[1 + _GUESS_VARIANCE * (i == j) for j in _TERMS] for i in _TERMS]

    def step_s(self, sequences: float, held_tokens: float) -> float:
        step_s, decoded_s, read_s, _, _, _ = self.each_s
        return step_s + (decoded_s * sequences + read_s * held_tokens)

    def own_step_s(self, sequences: float, held_tokens: float) -> float:
        """Return what some sequences add to a step that runs anyway."""
        return self.each_s.decoded_tokens * sequences + self.each_s.read_tokens * held_tokens

    def prefill_s(self, new_tokens: float, cached_tokens: float = 0) -> float:
        each_s = self.each_s
        context = cached_tokens + new_tokens / 2
        return new_tokens * (each_s.prefill_tokens + each_s.attention_pairs * context)

    def learn(self, work: Work, took_s: float) -> None:
        if took_s <= 0 or not any(work):
            return
        if not self.samples:
            self._set([math.log(took_s / sum(map(mul, work, _GUESS))) for _ in _TERMS])
        self.samples += 1

        terms_s = list(map(mul, work, self.each_s))
        expected_s = sum(terms_s)
        shares = [term_s / expected_s for term_s in terms_s]
        surprise = math.log(took_s / expected_s)
        leverage = [sum(map(mul, row, shares)) for row in self._covariance]
        variance = sum(map(mul, leverage, shares)) + _NOISE_VARIANCE
        # A hiccup counts as three deviations at most. A lasting change wins by repetition.
        variance *= max(1.0, abs(surprise) / (3 * math.sqrt(variance)))
        gains = [each / variance for each in leverage]
        self._set([log + gain * surprise for log, gain in zip(self._logs, gains, strict=True)])
        for i, gain in enumerate(gains):
            row = self._covariance[i] = [
                entry - gain * each + _COMMON_DRIFT_VARIANCE
                for entry, each in zip(self._covariance[i], leverage, strict=True)
            ]
            if row[i] < _GUESS_VARIANCE:
                row[i] += _OWN_DRIFT_VARIANCE

    def _set(self, logs: list[float]) -> None:
        floor = max(logs) - _FARTHEST_FROM_GUESS  # A cost near zero could never be seen to grow.
        self._logs = [max(floor, log) for log in logs]
        self.each_s = Work(*map(mul, _GUESS, map(math.exp, self._logs)))
