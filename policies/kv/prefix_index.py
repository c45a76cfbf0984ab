"""A guess at what a replica's prefix cache holds, from the prompts that were sent to it."""

from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice

from policies.kv.context import Context
from policies.kv.prefix import BLOCK_ENDS, known_blocks

_MOST_ENTRIES = 2**16  # Blocks and contexts. It is some 400 prompts of 100,000 tokens.
_MOST_WALKED = 256
_LONG_BLOCKS = 16


class PrefixIndex:
    """Evicts as engines do: the prompt that ended longest ago first, from its end."""

    def __init__(self) -> None:
        self.idle: OrderedDict[Context, None] = OrderedDict()  # The next to be evicted first.
        self.blocks: dict[int, Context] = {}  # Each with the last context that used it.
        self.tokens = self.evicted_tokens = 0.0

    def add(self, context: Context, earlier: Context | None = None) -> None:
        """Take a prompt that begins to run. It may carry on from an earlier one."""
        self._take_over(context, context.prefix)
        context.is_running = True
        if earlier and earlier in self.idle and earlier.first_block == len(earlier.prefix):
            self._cut(earlier, 0)

    def release(self, context: Context, end_tokens: float) -> None:
        """Take a prompt that has ended, with so many tokens cached. Its age counts from now."""
        context.is_running, self.idle[context] = False, None
        if shared := context.prefix[: context.first_block]:
            user = self.blocks.get(shared[-1])
            if not (user and user.is_running):  # One that is will be the last to use them.
                self._take_over(context, shared)
        if end_tokens > context.prompt_tokens:
            self.tokens += context.set_span(context.first_block, end_tokens)
        else:
            self._cut(context, end_tokens)

    def evict(self, capacity: float) -> None:
        idle = self.idle
        while idle and (self.tokens > capacity or len(idle) + len(self.blocks) > _MOST_ENTRIES):
            oldest, before = next(iter(idle)), self.tokens
            if oldest.evicted_after is None:
                oldest.evicted_after = self.evicted_tokens
            self._cut(oldest, oldest.end_tokens - (before - capacity) if before > capacity else 0)
            self.evicted_tokens += before - self.tokens
            if oldest in idle:
                break

    def depth(self, context: Context) -> float | None:
        """Return the smallest cache that would still hold all of an idle context, if known."""
        if context.evicted_after is not None:
            return self.tokens + self.evicted_tokens - context.evicted_after
        tokens = self.tokens
        for older in islice(self.idle, _MOST_WALKED):
            if older is context:
                return tokens
            tokens -= older.tokens
        return None

    def _take_over(self, context: Context, prefix: Sequence[int]) -> None:
        """Make a context the last user of these, its first blocks."""
        blocks = self.blocks
        shared = known_blocks(prefix, blocks)
        while shared:
            earlier = blocks[prefix[shared - 1]]
            first_block = earlier.first_block
            self.tokens += earlier.set_span(min(shared, len(earlier.prefix)), earlier.end_tokens)
            shared = first_block if first_block < shared else shared - 1
        for block in prefix:
            blocks[block] = context
        self.tokens += context.set_span(0, context.end_tokens)

    def _cut(self, context: Context, end_tokens: float) -> None:
        self.tokens += context.set_span(context.first_block, end_tokens)
        blocks, kept = self.blocks, context.first_block
        if context.tokens:
            kept = bisect_right(BLOCK_ENDS, (end_tokens + 1) / (context.tokens_per_byte or 1), kept)
        for block in context.prefix[kept:]:
            if blocks.get(block) is context:
                del blocks[block]
        if not context.tokens:
            del self.idle[context]
            if len(context.prefix) > _LONG_BLOCKS:  # Its session may keep it for long.
                context.prefix = array("I", context.prefix)
