"""Durations as people type them."""

import re

_UNIT_S = {"": 1.0, "ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ms|s|m|min|h|)")


def duration(text: str) -> float:
    """Return the seconds in `0.5`, `500ms`, `2s`, `5m` or `1h`."""
    match = _DURATION.fullmatch(text.strip().lower())
    if match is None:
        raise ValueError("give seconds (0.5) or a number with a unit (500ms, 2s, 5m, 1h)")
    return float(match[1]) * _UNIT_S[match[2]]
