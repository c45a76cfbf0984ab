"""Estimating a prompt's tokens from its bytes, corrected by the usage that engines report."""

from policies.ticket import Demand

_TOKENS_PER_MESSAGE = 5
_MEMORY = 0.95
_USUAL_TEMPLATE_TOKENS = 64


class PromptEstimator:
    """One model's tokens per byte of text, and per image or sound."""

    def __init__(self) -> None:
        # Decaying sums, so that long prompts, whose errors cost most, weigh most.
        self._tokens = 256.0
        self._bytes = 1024.0
        self._tokens_per_media_item = 512.0
        self._template_tokens = 0.0  # What a chat gains, such as a default system prompt.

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
            if demand.messages:  # A short chat says most about the template.
                most = max(_USUAL_TEMPLATE_TOKENS, self._template_tokens)
                error = min(most, reported_tokens - self._text_tokens(demand))
                weight = 0.3 / (1 + (demand.text_bytes / 256) ** 2)
                self._template_tokens = max(0.0, self._template_tokens + weight * error)
            text_tokens = max(0.0, reported_tokens - self._framing_tokens(demand))
            # No text has more tokens than bytes, whatever a replica reports.
            text_tokens = min(text_tokens, demand.text_bytes)
            share = min(1.0, self._bytes / 2 / demand.text_bytes)  # No one prompt outweighs all.
            self._tokens = _MEMORY * self._tokens + share * text_tokens
            self._bytes = _MEMORY * self._bytes + share * demand.text_bytes

    def _text_tokens(self, demand: Demand) -> float:
        return self._framing_tokens(demand) + demand.text_bytes * self._tokens / self._bytes

    def _framing_tokens(self, demand: Demand) -> float:
        template = demand.messages and self._template_tokens + demand.messages * _TOKENS_PER_MESSAGE
        return demand.counted_tokens + template
