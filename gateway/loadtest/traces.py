"""Reads a schedule, or a trace that can stand for one: Azure, Mooncake, serQ or a user's own."""

from collections import defaultdict
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from unicodedata import normalize

import orjson

from gateway.errors import UsageError
from gateway.loadtest import timestamps
from gateway.loadtest.rows import Row, numbers, read_rows
from gateway.loadtest.schedule import (
    DEFAULT_CLASS,
    DEFAULT_PRINCIPAL,
    MAX_REQUESTS,
    MAX_TOKENS,
    Prefix,
    Request,
)

HASHED_BLOCK_TOKENS = 512

_HEADINGS = {
    "id": "id requestid",
    "offset_s": "offsets offset arrivals times",
    "offset_ms": "offsetms arrivalms timems",
    "timestamp": "timestamp time arrival arrivaltime datetime",
    "prompt_tokens": "prompttokens inputtokens inputlength inputtoks contexttokens new",
    "output_tokens": "outputtokens completiontokens outputlength outputtoks generatedtokens out",
    "max_tokens": "maxtokens",
    "principal": "principal tenant",
    "class": "class",
    "after": "after",
    "think_s": "thinks",
    "prefix": "prefix",
    "hash_ids": "hashids",
    "session": "session conversation sessionid conversationid",
    "turn": "turn",
    "think": "think",
}
_COLUMNS = {heading: name for name, headings in _HEADINGS.items() for heading in headings.split()}


def read_schedule(
    path: Path, *, time_unit: str | None = None, spacing_s: float | None = None
) -> list[Request]:
    """Return a file's requests in order of offset.

    `spacing_s` starts each session, or each request, that long after the last, whatever times
    the file has. `time_unit` is that of a numeric `timestamp` column.
    """
    source = read_rows(path, _COLUMNS, required=("prompt_tokens", "output_tokens"))
    rows = list(islice(source, MAX_REQUESTS + 1))
    if not rows:
        raise UsageError(f"{path}: there are no requests under the header")
    if len(rows) > MAX_REQUESTS:
        raise UsageError(f"{path}: more than {MAX_REQUESTS:,} requests; split the file")
    if _ends_in_totals(rows):
        rows.pop()
    _check_spellings(rows)
    sessions = _sessions(rows)
    if spacing_s is None:
        offsets_s = _offsets_s(rows, time_unit)
    else:
        offsets_s = [0.0] * len(rows)
        for number, session in enumerate(sessions):
            for index in session:
                offsets_s[index] = round(number * spacing_s, 6)
    blocks = _BlockTree()
    thinks_s = _optional_numbers(rows, "think_s")
    requests = [
        _request(row, index, offsets_s[index], thinks_s[index], blocks)
        for index, row in enumerate(rows)
    ]
    _link_turns(requests, rows, sessions)
    _check_links(requests, rows)
    return sorted(requests, key=lambda request: request.offset_s)


def _ends_in_totals(rows: list[Row]) -> bool:
    labels = {str(cell).lower().strip(":") for cell in rows[-1].cells.values()}
    if len(rows) < 2 or labels.isdisjoint({"total", "totals", "grand total", "sum"}):
        return False
    *prompts, last = (row.count("prompt_tokens", MAX_TOKENS * MAX_REQUESTS) for row in rows)
    return last == sum(prompts)


def _check_spellings(rows: list[Row]) -> None:
    for column in ("principal", "class"):
        spellings: dict[str, str] = {}
        for row in rows:
            name = row.text(column) or ""
            if (first := spellings.setdefault(normalize("NFKC", name).casefold(), name)) != name:
                raise row.error(f"{column} {name!r:.40} is {first!r:.40} above: spell it one way")


def _offsets_s(rows: list[Row], time_unit: str | None) -> list[float]:
    present = {name for row in rows for name in row.cells}
    if "offset_s" in present:
        return numbers(rows, "offset_s")
    if "offset_ms" in present:
        return [offset_ms / 1000 for offset_ms in numbers(rows, "offset_ms")]
    if "timestamp" in present:
        mooncake_unit = "ms" if "hash_ids" in present else None
        return timestamps.offsets_s(rows, "timestamp", time_unit or mooncake_unit)
    raise rows[0].error(
        "offset_s is missing: add it or a timestamp, or use `kneegate schedule import --spacing`"
    )


def _optional_numbers(rows: list[Row], name: str) -> list[float]:
    given = iter(numbers([row for row in rows if name in row.cells], name))
    return [next(given) if name in row.cells else 0.0 for row in rows]


def _request(
    row: Row, index: int, offset_s: float, think_s: float, blocks: "_BlockTree"
) -> Request:
    prompt_tokens = row.count("prompt_tokens", MAX_TOKENS)
    output_tokens = row.count("output_tokens", MAX_TOKENS)
    if not prompt_tokens or not output_tokens:
        raise row.error("prompt_tokens and output_tokens must be at least 1")
    max_tokens = row.count("max_tokens", MAX_TOKENS) if "max_tokens" in row.cells else None
    if max_tokens is not None and max_tokens < 1:
        raise row.error("max_tokens must be at least 1")
    return Request(
        id=row.text("id") or f"r{index}",
        offset_s=offset_s,
        prompt_tokens=prompt_tokens,
        output_tokens=min(output_tokens, max_tokens or output_tokens),
        principal=row.text("principal") or DEFAULT_PRINCIPAL,
        class_name=row.text("class") or DEFAULT_CLASS,
        max_tokens=max_tokens,
        after=row.text("after"),
        think_s=think_s,
        prefix=blocks.prefix(row, prompt_tokens)
        if "hash_ids" in row.cells
        else _prefix(row, prompt_tokens),
    )


def _list(row: Row, name: str) -> list[object]:
    value = row.cells.get(name, [])
    try:
        value = orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        value = None
    if not isinstance(value, list):
        raise row.error(f"{name} must be a JSON list")
    return value


def _prefix(row: Row, prompt_tokens: int) -> Prefix:
    runs = []
    for run in _list(row, "prefix"):
        match run:
            case [str(text), int(tokens)] if tokens > 0:
                runs.append((text, tokens))
            case _:
                raise row.error('prefix must list names and lengths, like [["system", 200]]')
    if sum(tokens for _, tokens in runs) > prompt_tokens:
        raise row.error("prefix is longer than prompt_tokens")
    return tuple(runs)


class _BlockTree:
    """Names each block after the request that first sent it, so a prompt is a few long runs."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, object], tuple[int, str]] = {}

    def prefix(self, row: Row, prompt_tokens: int) -> Prefix:
        runs: dict[str, int] = {}
        node, own_text = 0, f"b{len(self._nodes)}"
        for start, hash_id in zip(
            range(0, prompt_tokens, HASHED_BLOCK_TOKENS), _list(row, "hash_ids"), strict=False
        ):
            if not isinstance(hash_id, int | float | str):
                raise row.error("hash_ids must be a list of numbers")
            node, text = self._nodes.setdefault((node, hash_id), (len(self._nodes) + 1, own_text))
            runs[text] = runs.get(text, 0) + min(HASHED_BLOCK_TOKENS, prompt_tokens - start)
        return tuple(runs.items())


def _sessions(rows: list[Row]) -> list[list[int]]:
    """Group the rows' indices by session, in order of turn. A row without one stands alone."""
    sessions: dict[str | int, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        sessions[row.text("session") or index].append(index)
    for session in sessions.values():
        if any("turn" in rows[index].cells for index in session):
            session.sort(key=lambda index: rows[index].number("turn"))
    return list(sessions.values())


def _link_turns(requests: list[Request], rows: list[Row], sessions: list[list[int]]) -> None:
    thinks_s = _optional_numbers(rows, "think")
    for session in sessions:
        if (name := rows[session[0]].text("session")) is None:
            continue
        for index in session:
            turn = requests[index]
            prefix = turn.prefix or ((f"session {name}", turn.prompt_tokens),)
            requests[index] = replace(turn, prefix=prefix)
        for earlier, later in pairwise(session):
            think_s = requests[later].think_s or thinks_s[earlier]
            requests[later] = replace(requests[later], after=requests[earlier].id, think_s=think_s)


def _check_links(requests: list[Request], rows: list[Row]) -> None:
    by_id: dict[str, int] = {}
    for index, request in enumerate(requests):
        if (first := by_id.setdefault(request.id, index)) != index:
            raise rows[index].error(f"the id {request.id!r:.40} is also on line {rows[first].line}")
    reached_from: dict[int, int] = {}
    for start in range(len(requests)):
        index = start
        while (after := requests[index].after) is not None and index not in reached_from:
            reached_from[index] = start
            if after not in by_id:
                raise rows[index].error(f"after names {after!r:.40}, which is no request's id")
            index = by_id[after]
            if reached_from.get(index) == start:
                raise rows[index].error("this request waits for itself, by way of after")
