"""The most KV tokens that a batch will hold at once."""

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from policies.kv.prefix import known_blocks
from policies.ticket import Ticket

_FEWEST_SHARED_TOKENS = 1024  # Less is not worth the risk of being wrong.


class Footprint(NamedTuple):
    remaining_tokens: int
    held_tokens: int
    sequences: int = 1


def peak_kv_tokens(batch: Iterable[Footprint]) -> int:
    """Return the batch's future peak.

    Each sequence grows by a token a step and frees everything when it ends, so use can only
    peak as one ends, with the longer ones still running.
    """
    held_total = growing = peak = 0
    for remaining_tokens, held_tokens, sequences in sorted(batch, reverse=True):
        held_total += held_tokens
        growing += sequences
        peak = max(peak, held_total + growing * remaining_tokens)
    return peak


def forecast_kv_tokens(
    running: Iterable[Ticket], quantile: float, block_tokens: int, sharing: bool
) -> int:
    """Return the future peak of running requests. With `sharing`, a common prefix counts once."""
    unseen_tokens = 0
    growing = []
    for ticket in running:
        sequences, generated = ticket.size.sequences, int(ticket.generated_tokens)
        length = ticket.size.lengths.expect(quantile, generated // sequences)
        held = ticket.size.prompt_tokens * ticket.request.demand.choices + sequences * (
            block_tokens - 1
        )
        if generated:
            growing.append((max(0, length - generated // sequences), held + generated, ticket))
        else:
            # Progress counts only where it is seen. This one may be at any point.
            unseen_tokens += held + sequences * length
    return unseen_tokens + peak_kv_tokens(_footprints(growing, sharing))


def held_kv_tokens(running: Iterable[Ticket], block_tokens: int) -> tuple[float, float]:
    """Return the least and the most that running requests hold now, as far as can be seen."""
    least = most = 0.0
    for ticket in running:
        generated = ticket.generated_tokens
        if generated:  # A prefix that was cached may be shared.
            least += ticket.size.prompt_tokens - ticket.expected_cached_tokens + ticket.events
        unseen = 0 if generated else ticket.size.sequences * ticket.size.output_tokens
        most += ticket.size.prompt_tokens * ticket.request.demand.choices + generated + unseen
        most += ticket.size.sequences * (block_tokens - 1)
    return least, most


def _footprints(growing: list[tuple[int, int, Ticket]], sharing: bool) -> Iterator[Footprint]:
    blocks: set[int] = set()
    # A shared prefix is held until the last of its requests ends, so that one is charged for it.
    for remaining, held, ticket in sorted(growing, key=itemgetter(0), reverse=True):
        if sharing and ticket.size.prompt_tokens > _FEWEST_SHARED_TOKENS:
            if (
                shared := int(ticket.tokens_in(known_blocks(ticket.request.demand.prefix, blocks)))
            ) >= _FEWEST_SHARED_TOKENS:
                held -= shared
            blocks.update(ticket.request.demand.prefix)
        yield Footprint(remaining, held, ticket.size.sequences)
