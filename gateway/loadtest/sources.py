"""Tells what kind of file a trace is, and brings it to rows of one request each."""

import json
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from gateway.errors import UsageError
from gateway.loadtest import logs, weka
from gateway.loadtest.columns import COLUMNS, LENGTHS, OFFSETS_S, Reading
from gateway.loadtest.logs import Tell
from gateway.loadtest.rows import Row, columns_of, parse_rows, past_comments, read_text
from gateway.loadtest.schedule import MAX_REQUESTS, MAX_TOKENS

_MODELS_NAMED = 5


def read_source(path: Path, reading: Reading, tell: Tell) -> tuple[list[Row], Reading]:
    """Return the rows, and `reading` with what the kind of file settles."""
    if path.is_dir():
        rows = weka.recordings((file, _recording(file)) for file in sorted(path.glob("*.json")))
        return _some(path, rows), reading
    text = read_text(path)
    document = _document(path, text)
    if weka.is_recording(document):
        return _some(path, weka.recordings([(path, document)])), reading
    if logs.is_bench_result(document):
        rows = logs.with_unanswered(logs.bench_result(path, document), reading, tell)
        return _some(path, rows), replace(reading, time_unit="s")
    rows = _some(path, list(islice(parse_rows(path, text, COLUMNS, LENGTHS), MAX_REQUESTS + 1)))
    if _ends_in_totals(rows):
        rows.pop()
    columns = columns_of(rows)
    if not columns.isdisjoint(OFFSETS_S):
        return _of_model(rows, reading.model, tell) if reading.model else rows, reading
    rows = _of_model(rows, reading.model, tell)
    if logs.is_gateway_log(columns):
        rows, reading = logs.gateway_log(rows, reading, tell), replace(reading, time_marks="end")
    elif "log_type" in columns:  # BurstGPT, in which a request that failed has no output.
        rows = logs.with_unanswered(rows, reading, tell)
        unit = reading.time_unit or "s"
        reading = replace(reading, time_unit=unit, time_marks="arrival", prompts="whole")
    return _some(path, rows), reading


def _some(path: Path, rows: list[Row]) -> list[Row]:
    if not rows:
        raise UsageError(f"{path}: there are no requests in it")
    if len(rows) > MAX_REQUESTS:
        raise UsageError(f"{path}: more than {MAX_REQUESTS:,} requests; split the file")
    return rows


def _document(path: Path, text: str) -> dict[str, Any]:
    """Return the recording or result that the text is, or else an empty object."""
    start = past_comments(text)
    try:
        # Not orjson, which refuses the Infinity that Python writes into a result.
        document, end = json.JSONDecoder().raw_decode(text, start)
    except json.JSONDecodeError as error:
        if text.startswith("{\n", start):
            raise UsageError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from None
        return {}
    except (ValueError, RecursionError):
        return {}
    if not isinstance(document, dict):
        return {}
    if not (weka.is_recording(document) or logs.is_bench_result(document)):
        return {}
    if past_comments(text, end) < len(text):
        raise UsageError(f"{path}: more follows the first result or session; give one in a file")
    return document


def _recording(path: Path) -> dict[str, Any]:
    if not weka.is_recording(document := _document(path, read_text(path))):
        raise UsageError(f"{path}: not a whole JSON object with block_size and requests")
    return document


def _ends_in_totals(rows: list[Row]) -> bool:
    labels = {str(cell).lower().strip(":") for cell in rows[-1].cells.values()}
    if len(rows) < 2 or labels.isdisjoint({"total", "totals", "grand total", "sum"}):
        return False
    *prompts, last = (row.tokens("prompt_tokens", MAX_TOKENS * MAX_REQUESTS) for row in rows)
    return last == sum(prompts)


def _of_model(rows: list[Row], model: str | None, tell: Tell) -> list[Row]:
    models = sorted({str(row.cells["model"]) for row in rows if "model" in row.cells})
    names = ", ".join(f"{name!r:.60}" for name in models[:_MODELS_NAMED])
    if model is None:
        if len(models) > 1:
            tell(f"requests to {len(models)} models are taken as one's (see --model): {names}")
        return rows
    if model not in models:
        raise UsageError(f"{rows[0].path}: no request is for {model!r}; it has {names or 'none'}")
    return [row for row in rows if str(row.cells.get("model")) == model]
