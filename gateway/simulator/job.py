"""One sequence to generate, and how far the engine has come with it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

Span = tuple[Hashable, int]
"""A name for a stretch of text, and its length in tokens.

Two jobs share a prefix as far as their spans agree. Equal names of unequal length share the
shorter, so one span can stand for a conversation that grows.
"""


@dataclass(eq=False, slots=True)
class Job:
    prompt_tokens: int
    output_tokens: int
    """Where the model would stop by itself."""
    max_tokens: int | None = None
    ignore_eos: bool = False
    prefix: Sequence[Span] = ()
    """Tokens past these spans are the job's own. Spans past the prompt name its output."""
    on_token: Callable[[], object] | None = None
    on_finish: Callable[[], object] | None = None
    """Called after the last token, with the memory already free. An abort calls nothing."""

    generated: int = field(default=0, init=False)
    cached_tokens: int = field(default=0, init=False)
    """The prefix hit when first admitted."""
    preemptions: int = field(default=0, init=False)
    done: bool = field(default=False, init=False)

    queued_at: float = field(default=0.0, init=False)
    paced_s: float = field(default=0.0, init=False)
    """How long its prompt has been held back in favour of running streams."""
    limit: int = field(default=0, init=False)
    """The most tokens it may generate, which is all that a scheduler knows of its end."""
    stop_at: int = field(default=0, init=False)
    computed: int = field(default=0, init=False)
    """Tokens that have KV memory."""
    decoding: bool = field(default=False, init=False)
    path: Sequence[tuple[int, int, int]] = field(default=(), init=False)
    shared_blocks: int = field(default=0, init=False)
    """Leading blocks that the prefix cache knows."""

    @property
    def known_tokens(self) -> int:
        return self.prompt_tokens + self.generated

    @property
    def uncomputed(self) -> int:
        return self.prompt_tokens + self.generated - self.computed

    @property
    def finish_reason(self) -> str:
        return "length" if self.generated == self.limit else "stop"
