"""Which known name a misspelt one stands for."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

_ALIKE = 0.75
_SHORTEST_ABBREVIATION = 3


def meant(name: str, known: Iterable[str]) -> str | None:
    """Return the name that differs only in spelling, word for word.

    Names are never compared whole: `tokens_per_month` is much like `tokens_per_minute`, and
    whoever took that advice would get 43,200 times the budget.
    """
    words = re.findall(r"[a-z0-9]+", name.lower())
    for each in known:
        theirs = each.split("_")
        if "".join(words) == "".join(theirs):
            return each
        if len(words) == len(theirs) and all(map(_is_spelling_of, words, theirs)):
            return each
    return None


def _is_spelling_of(word: str, right: str) -> bool:
    return (
        sorted(word) == sorted(right)
        or (len(word) >= _SHORTEST_ABBREVIATION and right.startswith(word))
        or SequenceMatcher(None, word, right).ratio() >= _ALIKE
    )
