"""The columns that a trace may have, and what a user can say of their meaning."""

from dataclasses import dataclass
from typing import Literal

LENGTHS = ("prompt_tokens", "output_tokens")
OFFSETS_S = {"offset_s": 1, "time_s": 1, "offset_ms": 1000, "time_ms": 1000}
"""Columns of time from the start, and how many of their units make a second."""
STAMPS = ("arrival", "timestamp", "datetime", "time")
DURATIONS_S = {
    f"{word}{suffix}": per_second
    for word in ("total", "latency", "duration", "elapsed", "elapsed_time", "e2e", "response_time")
    for suffix, per_second in (("_ms", 1000), ("_s", 1), ("", None))
    if f"{word}{suffix}" not in ("total", "total_s")
}
COUNTS = ("count", "requests", "num_requests", "request_count", "num_model_requests")
CACHE_PARTS = ("cache_read_input_tokens", "cache_creation_input_tokens")

_OTHER_HEADINGS = {
    "id": "requestid",
    "offset_s": "offset arrivals",
    "offset_ms": "arrivalms",
    "arrival": "arrivaltime",
    "prompt_tokens": "inputtokens inputlength inputtoks contexttokens requesttokens new",
    "output_tokens": "completiontokens outputlength outputtoks generatedtokens responsetokens out",
    "principal": "tenant",
    "session": "conversation sessionid conversationid",
}
_NAMES = (
    *(*LENGTHS, *OFFSETS_S, *STAMPS, *DURATIONS_S, *COUNTS, *CACHE_PARTS),
    *("id", "max_tokens", "principal", "class", "prefix", "hash_ids"),
    *("after", "also_after", "regardless", "think_s", "think", "session", "turn"),
    *("stop", "hidden_tokens", "held_tokens", "event_tokens", "streamed"),
    *("builds_on", "reused_tokens", "shared_tokens", "cached_tokens", "total_tokens"),
    *("model", "route", "status", "outcome", "forecast_tokens", "lines_dropped", "log_type"),
)
COLUMNS = {name.replace("_", ""): name for name in _NAMES} | {
    heading: name for name, headings in _OTHER_HEADINGS.items() for heading in headings.split()
}


@dataclass(frozen=True, slots=True)
class Reading:
    """What a file does not say of itself. Each field is a flag of `schedule import`.

    `spacing_s` starts each session, or each request, that long after the last, whatever times
    the file has. `time_unit` is that of a column of stamps that are plain numbers.
    """

    time_unit: str | None = None
    spacing_s: float | None = None
    time_marks: Literal["arrival", "end"] | None = None
    block_tokens: int | None = None
    prompts: Literal["whole", "added"] | None = None
    model: str | None = None
    answered_only: bool = False
