"""The metrics of each principal that has called, written straight as text.

Ten thousand principals make 100,000 samples, on which prometheus-client spends half a second.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from operator import attrgetter

from gateway.admin.parts import Parts
from gateway.admin.recorder import Caller

_LINES_AT_ONCE = 2000
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
_COUNTERS = {
    "admitted_total": ("Requests admitted.", "admitted"),
    "good_requests_total": ("Requests completed within the targets.", "good"),
    "failed_total": ("Requests that ended in an error of the engine's.", "failed"),
    "queue_time_seconds_total": ("Time that admitted requests waited.", "queue_time_s"),
    "prompt_tokens_total": ("Prompt tokens charged.", "prompt_tokens"),
    "output_tokens_total": ("Output tokens charged.", "output_tokens"),
    "asked_tokens_total": ("Clipped output limits of completed requests.", "asked_tokens"),
    "unused_tokens_total": ("The part of those limits that went unused.", "unused_tokens"),
}


def principal_metrics(parts: Parts) -> Iterator[str]:
    """Yield the text in pieces that are each quick to make."""
    records = parts.recorder.callers
    for suffix, (meaning, attribute) in _COUNTERS.items():
        name, read = f"kneegate_principal_{suffix}", attrgetter(attribute)
        yield _header(name, meaning)
        for callers in _pieces(list(records)):
            yield "".join(
                [f"{name}{{{_labels(each)}}} {read(records[each])}\n" for each in callers]
            )

    name = "kneegate_principal_rejections_total"
    yield _header(name, "Requests refused.")
    for callers in _pieces(list(records)):
        yield "".join(
            f'{name}{{{_labels(caller)},reason="{reason}"}} {count}\n'
            for caller in callers
            for reason, count in records[caller].rejections.items()
        )

    for name, meaning, count_by_caller in (
        ("kneegate_principal_waiting", "Requests waiting here.", parts.waiting_by_caller),
        ("kneegate_principal_running", "Requests running from here.", parts.running_by_caller),
    ):
        yield _header(name, meaning)
        counts = count_by_caller()
        for callers in _pieces(list(records | counts)):
            yield "".join(
                [f"{name}{{{_labels(each)}}} {counts.get(each, 0)}\n" for each in callers]
            )


def _header(name: str, meaning: str) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"


@cache
def _labels(caller: Caller) -> str:
    name, service_class = caller
    return f'class="{service_class}",principal="{name.translate(_ESCAPES)}"'


def _pieces(callers: Sequence[Caller]) -> Iterator[Sequence[Caller]]:
    for start in range(0, len(callers), _LINES_AT_ONCE):
        yield callers[start : start + _LINES_AT_ONCE]
