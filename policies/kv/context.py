"""A prompt and its answer, as they lie in a replica's prefix cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from policies.kv.prefix import BLOCK_ENDS


@dataclass(slots=True, eq=False)
class Context:
    """Later prompts take over its beginning, as far as they share it. Eviction takes its end."""

    prefix: Sequence[int]
    tokens_per_byte: float
    prompt_tokens: int
    end_tokens: float  # It is cached up to here.
    tokens: float = 0.0  # Those of them that no later prompt has taken over.
    first_block: int = 0  # The first that none has.
    is_running: bool = False
    worth: float = 0.0  # For each token: the seconds of reading that a second in the cache saves.
    evicted_after: float | None = None  # The tokens that the cache had evicted before any of it.

    @property
    def cached_bytes(self) -> float:
        """Of its prompt, which ends past its last whole block."""
        return min(self.prompt_tokens, self.end_tokens) / self.tokens_per_byte

    def tokens_in(self, blocks: int) -> float:
        return BLOCK_ENDS[blocks - 1] * self.tokens_per_byte if blocks else 0.0

    def set_span(self, first_block: int, end_tokens: float) -> float:
        """Return the tokens that it gains."""
        self.first_block, self.end_tokens = first_block, end_tokens
        tokens = end_tokens - self.tokens_in(first_block) if first_block else end_tokens
        before, self.tokens = self.tokens, tokens if tokens > 0 else 0.0
        return self.tokens - before
