"""A guess at what a replica's prefix cache holds, from the prompts that were sent to it."""

from collections import OrderedDict

from policies.kv.prefix import BLOCK_ENDS, known_tokens, tokens_per_byte
from policies.ticket import Ticket

_MOST_BLOCKS = 4096
_ASSUMED_POOL_TOKENS = 2**17
_BLOCK_BYTES = [end - start for start, end in zip([0, *BLOCK_ENDS], BLOCK_ENDS, strict=False)]
_MEMORY = 0.97  # From one reading to the next.
_EVIDENCE_TOKENS = 4096


class PrefixIndex:
    """Evicts as engines do: the least recently used prompt first, from its end."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, float] = OrderedDict()  # Hash to tokens.
        self.believed = True
        self._added_before: dict[Ticket, float] = {}  # For each prompt in flight.
        self._asked: Ticket | None = None  # SLO admission and placement ask the same in turn.
        self._answer = 0
        self._tokens = self._added_tokens = 0.0
        self._expected_hits = self._reported_hits = 0.0

    def cached_tokens(self, ticket: Ticket) -> int:
        if ticket is not self._asked:
            self._asked, self._answer = ticket, known_tokens(ticket, self._blocks)
        return self._answer if self.believed else 0

    def send(self, ticket: Ticket, pool_tokens: int | None) -> None:
        self._expected_hits += ticket.expected_cached_tokens or known_tokens(ticket, self._blocks)
        self._touch(ticket, pool_tokens)
        self._added_before[ticket] = self._added_tokens

    def release(self, ticket: Ticket, pool_tokens: int | None, was_read: bool) -> None:
        """An engine keeps a prompt for as long as it runs, so its age counts from its end."""
        added_tokens = self._added_tokens - self._added_before.pop(ticket)
        if not was_read:
            self._take_back(ticket)
        elif 4 * added_tokens > self._tokens:
            self._touch(ticket, pool_tokens)

    def _take_back(self, ticket: Ticket) -> None:
        for end, block in zip(BLOCK_ENDS, ticket.request.demand.prefix, strict=False):
            if end * tokens_per_byte(ticket) > ticket.expected_cached_tokens + 1:
                self._tokens -= self._blocks.pop(block, 0.0)

    def check(self, hit_tokens: int) -> None:
        """Compare with the hits reported since the last reading: the cache may be turned off."""
        self._reported_hits = _MEMORY * self._reported_hits + hit_tokens
        self._expected_hits *= _MEMORY
        self.believed = 4 * self._reported_hits + _EVIDENCE_TOKENS > self._expected_hits

    def _touch(self, ticket: Ticket, pool_tokens: int | None) -> None:
        """Note that the replica holds a request's prompt, and room for its answer."""
        self._asked = None
        prefix, blocks = ticket.request.demand.prefix, self._blocks
        per_byte = tokens_per_byte(ticket) if prefix else 0.0
        # What no later prompt can share still pushes others out. No hash is negative.
        unshared = max(0.0, ticket.size.kv_tokens - BLOCK_ENDS[len(prefix) - 1] * per_byte)
        total = self._tokens + unshared - blocks.pop(~ticket.number, 0.0)
        blocks[~ticket.number] = unshared
        for index in reversed(range(len(prefix))):
            if (block := prefix[index]) in blocks:
                blocks.move_to_end(block)
            else:
                tokens = blocks[block] = _BLOCK_BYTES[index] * per_byte
                total += tokens
        self._added_tokens += total - self._tokens
        capacity = pool_tokens or _ASSUMED_POOL_TOKENS
        while total > capacity or len(blocks) > _MOST_BLOCKS:
            total -= blocks.popitem(last=False)[1]
        self._tokens = total
