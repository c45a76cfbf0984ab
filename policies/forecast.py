"""The most KV tokens that a batch will hold at once."""

from collections.abc import Iterable
from typing import NamedTuple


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
