"""Records of what a server was asked, among which are requests that it never answered."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from gateway.errors import UsageError
from gateway.loadtest.columns import LENGTHS, Reading
from gateway.loadtest.rows import Row

Tell = Callable[[str], object]

_KEPT_OF_GATEWAY_LOG = (*LENGTHS, "id", "time", "total_ms", "principal", "class", "cached_tokens")
_SOUND_BUT_UNSERVED = (408, 429)


def is_gateway_log(columns: set[str]) -> bool:
    return columns >= {"time", "total_ms"} and not columns.isdisjoint({"route", "outcome"})


def gateway_log(rows: list[Row], reading: Reading, tell: Tell) -> list[Row]:
    """Keep the requests for text that a fleet with room would have answered."""
    has_routes = any("route" in row.cells for row in rows)
    kept = [row for row in rows if _asks_for_text(row, has_routes)]
    if len(kept) < len(rows):
        tell(f"left out as invalid, or as asking for no text: {len(rows) - len(kept):,}")
    if lost := sum(row.tokens("lines_dropped") for row in rows):
        tell(f"lines that the gateway could not write, and that are missing: {lost:,}")
    for row in kept:
        if row.text("outcome") in ("failed", "refused"):
            row.cells.pop("output_tokens", None)
    return [
        replace(row, cells={k: v for k, v in row.cells.items() if k in _KEPT_OF_GATEWAY_LOG})
        for row in with_unanswered(kept, reading, tell)
    ]


def _asks_for_text(row: Row, has_routes: bool) -> bool:
    route, status = row.text("route"), row.tokens("status")
    if (has_routes and route is None) or (route or "").endswith("embeddings"):
        return False
    if 400 <= status < 500:
        return status in _SOUND_BUT_UNSERVED
    return row.text("outcome") != "completed" or row.tokens("output_tokens") > 0


def is_bench_result(document: dict[str, Any]) -> bool:
    return "input_lens" in document or document.keys() >= {"total_input_tokens", "completed"}


def bench_result(path: Path, document: dict[str, Any]) -> list[Row]:
    """Return the requests of `vllm bench serve`, whose times are seconds on its own clock."""
    if "input_lens" not in document:
        raise UsageError(f"{path}: this result has only totals; run again with --save-detailed")
    keys = {"prompt_tokens": "input_lens", "output_tokens": "output_lens"}
    keys |= {"arrival": "start_times", "error": "errors"}
    lists = {name: document[key] for name, key in keys.items() if key in document}
    for name, values in lists.items():
        if not isinstance(values, list) or len(values) != len(lists["prompt_tokens"]):
            raise UsageError(f"{path}: {keys[name]} must list a value for each request")
    rows = []
    for number, values in enumerate(zip(*lists.values(), strict=True), start=1):
        cells = dict(zip(lists, values, strict=True))
        if cells.pop("error", None):
            cells["output_tokens"] = 0
        if cells.get("arrival") != 0 or cells.get("output_tokens"):  # Else it was never sent.
            rows.append(Row(path, number, cells, "request"))
    return rows


def with_unanswered(rows: list[Row], reading: Reading, tell: Tell) -> list[Row]:
    """Give a request that got no answer the lengths that it lacks, from one like it that did.

    It was part of the load, and without it an overload would read as a fleet that just coped.
    """
    answered = [row for row in rows if _is_answered(row)]
    if not (unanswered := len(rows) - len(answered)):
        return rows
    if not answered:
        raise UsageError(f"{rows[0].path}: no request was answered, so no lengths are known")
    if reading.answered_only:
        tell(f"left out as unanswered: {unanswered:,}")
        return answered
    tell(f"unanswered, and given the lengths of similar requests: {unanswered:,}")
    answered.sort(key=_forecast_tokens)
    by_principal: dict[str | None, list[Row]] = defaultdict(list)
    for row in answered:
        by_principal[row.text("principal")].append(row)
    random = Random("unanswered")
    for row in rows:
        if not _is_answered(row):
            like = random.choice(_nearest(by_principal.get(row.text("principal"), answered), row))
            row.cells["output_tokens"] = like.cells["output_tokens"]
            row.cells.pop("total_tokens", None)
            if not row.tokens("prompt_tokens"):
                row.cells["prompt_tokens"] = like.cells["prompt_tokens"]
                row.cells["cached_tokens"] = like.cells.get("cached_tokens", 0)
    return rows


def _nearest(rows: list[Row], row: Row) -> list[Row]:
    """Return a few of `rows` whose forecast, by which they are sorted, is near that of `row`."""
    if not (tokens := _forecast_tokens(row)):
        return rows
    first = bisect_left(rows, tokens, key=_forecast_tokens)
    end = bisect_right(rows, tokens, key=_forecast_tokens)
    if first < end:
        return rows[first : min(end, first + 1000)]
    neighbours = rows[max(0, first - 1) : first + 1]
    return [min(neighbours, key=lambda other: abs(_forecast_tokens(other) - tokens))]


def _is_answered(row: Row) -> bool:
    return all(row.tokens(name) for name in LENGTHS)


def _forecast_tokens(row: Row) -> float:
    return row.number("forecast_tokens") if "forecast_tokens" in row.cells else 0
