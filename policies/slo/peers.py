"""What gateways tell each other of a replica. Each figure is a sum over the gateways."""

from bisect import bisect_left

from policies.claims import Counters, Hold
from policies.slo.batch import Batch
from policies.slo.prefills import Prefill

_PROMPT_TOKENS = (0, 250, 1000, 4000, 16_000)  # The sizes whose harm is told.
_MICRO = 1_000_000


class Peers:
    def __init__(self, replica: str, counters: Counters, batch: Batch) -> None:
        harms = [f"harm-{tokens}" for tokens in _PROMPT_TOKENS[1:]]
        self.counters = [f"{name}:{replica}" for name in ("prefilled", "held", "load", *harms)]
        self.prefilled_tokens = 0  # By this gateway, since it last had nothing in flight.
        self._ledger, self._batch = counters, batch
        self._told = [0] * len(self.counters)
        self._heard = self._told.copy()
        self._are_present = False

    def harm(self, stall_s: float) -> float:
        """Return how many of the others' streams a stall would make miss."""
        if not self._are_present:
            return 0.0
        harms = [0, *self._heard[3:]]
        tokens = stall_s / self._batch.meter.token_costs.prefill_tokens
        above = min(max(1, bisect_left(_PROMPT_TOKENS, tokens)), len(harms) - 1)
        low, high = _PROMPT_TOKENS[above - 1 : above + 1]
        rise = (harms[above] - harms[above - 1]) * (tokens - low) / (high - low)
        return (harms[above - 1] + rise) / _MICRO

    def tell(self, now: float) -> None:
        batch = self._batch
        if not batch.streams:
            self.prefilled_tokens = 0
        figures = [self.prefilled_tokens, round(batch.held_tokens), round(batch.load_s * _MICRO)]
        costs = batch.meter.token_costs
        for tokens in _PROMPT_TOKENS[1:]:
            stall_s, slower_s = tokens * costs.prefill_tokens, costs.own_step_s(1, tokens)
            figures.append(round(_MICRO * batch.harm(stall_s, slower_s, 4.0, now)))
        if figures != self._told:
            self._told, lease = figures, self.counters[0]
            self._ledger.resize(
                lease, [Hold(*each) for each in zip(self.counters, figures, strict=True)], now
            )
            if not any(figures):
                self._ledger.release(lease)

    def hear(self, sequences: int, now: float) -> bool:
        """Take in the others' figures, and say whether they have sent a prompt."""
        heard = [
            self._ledger.held(name) - own
            for name, own in zip(self.counters, self._told, strict=True)
        ]
        meter = self._batch.meter
        meter.advance(now)
        if (tokens := heard[0] - self._heard[0]) > 0:
            prefill = Prefill(None, tokens, 0, meter.token_costs.prefill_s(tokens), now)
            meter.prefills.unread.append(prefill)
        self._heard, self._are_present = heard, sequences > 0
        before, self._batch.others = self._batch.others, (sequences, heard[1], heard[2] / _MICRO)
        meter.sequences += sequences - before[0]
        meter.held_tokens += heard[1] - before[1]
        return tokens > 0
