"""Gives a request that got no answer the lengths that it lacks, from one like it that did.

It was part of the load, and without it an overload would read as a fleet that just coped.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from operator import attrgetter
from random import Random

from gateway.loadtest.inputs.logs.entry import Entry, Fate

_NEAR = 1.1


def fill_in(unanswered: list[Entry], answered: list[Entry]) -> None:
    peers, random = _Peers(answered), Random("unanswered")
    for entry in unanswered:
        entry.prompt_tokens = entry.prompt_tokens or entry.forecast_prompt_tokens
        measure = "prompt_tokens" if entry.prompt_tokens else "forecast_tokens"
        like = peers.draw(entry, measure, random)
        entry.model = entry.model or like.model
        if entry.fate is not Fate.COMPLETED or not entry.output_tokens:
            output_tokens = max(1, like.output_tokens // like.sequences)
            limit = entry.max_tokens or output_tokens
            entry.output_tokens = min(output_tokens, limit) * entry.sequences
        if not entry.prompt_tokens:
            entry.prompt_tokens = _prompt_tokens(entry, like)
            entry.cached_tokens = like.shared_tokens


def _prompt_tokens(entry: Entry, like: Entry) -> int:
    """Where only short prompts were answered, a long one must not be taken for one of them."""
    own, other = entry.forecast_tokens, like.forecast_tokens
    if not (own and other) or 1 / _NEAR <= own / other <= _NEAR:
        return like.prompt_tokens
    return max(1, like.prompt_tokens + own - other, like.prompt_tokens * own // other // 2)


class _Peers:
    """The answered requests of each principal and model, of each of those alone, and of all."""

    def __init__(self, answered: list[Entry]) -> None:
        self._groups: dict[tuple[str | None, str | None], list[Entry]] = defaultdict(list)
        self._sorted: dict[tuple[object, str], list[Entry]] = {}
        for entry in answered:
            for group in dict.fromkeys(_groups(entry)):
                self._groups[group].append(entry)

    def draw(self, entry: Entry, measure: str, random: Random) -> Entry:
        """Return one of those that are near the entry by this measure, or else the nearest."""
        group = next(group for group in _groups(entry) if group in self._groups)
        size_of = attrgetter(measure)
        if not (size := size_of(entry)):
            return random.choice(self._groups[group])
        if (group, measure) not in self._sorted:
            self._sorted[group, measure] = sorted(self._groups[group], key=size_of)
        peers = self._sorted[group, measure]
        first = bisect_left(peers, size / _NEAR, key=size_of)
        if first == (end := bisect_right(peers, size * _NEAR, key=size_of)):
            neighbours = map(size_of, peers[max(0, first - 1) : first + 1])
            size = min(neighbours, key=lambda other: abs(other - size))
            first, end = (find(peers, size, key=size_of) for find in (bisect_left, bisect_right))
        return peers[random.randrange(first, end)]


def _groups(entry: Entry) -> list[tuple[str | None, str | None]]:
    principal, model = entry.principal, entry.model
    return [(principal, model), (None, model), (principal, None), (None, None)]
