"""Estimating a prompt's tokens from its bytes, corrected by the usage that engines report."""

from policies.ticket import Demand

_TOKENS_PER_MESSAGE = 5
_MEMORY = 0.95


class PromptEstimator:
    """One model's tokens per byte of text, and per image or sound."""

    def __init__(self) -> None:
        # Decaying sums, so that long prompts, whose errors cost most, weigh most.
        self._tokens = 256.0
        self._bytes = 1024.0
        self._tokens_per_media_item = 512.0

    def estimate(self, demand: Demand) -> int:
        media_tokens = demand.media_items * self._tokens_per_media_item
        return max(1, round(self._text_tokens(demand) + media_tokens))

    def learn(self, demand: Demand, reported_tokens: int) -> None:
        if demand.hidden_context or not reported_tokens:
            return
        if demand.media_items:
            each = max(0.0, reported_tokens - self._text_tokens(demand)) / demand.media_items
            self._tokens_per_media_item += (1 - _MEMORY) * (each - self._tokens_per_media_item)
        elif demand.text_bytes:
            text_tokens = max(0, reported_tokens - _framing_tokens(demand))
            # No text has more tokens than bytes: the excess is template, which does not scale.
            self._tokens = _MEMORY * self._tokens + min(text_tokens, demand.text_bytes)
            self._bytes = _MEMORY * self._bytes + demand.text_bytes

    def _text_tokens(self, demand: Demand) -> float:
        return _framing_tokens(demand) + demand.text_bytes * self._tokens / self._bytes


def _framing_tokens(demand: Demand) -> int:
    return demand.counted_tokens + demand.messages * _TOKENS_PER_MESSAGE
