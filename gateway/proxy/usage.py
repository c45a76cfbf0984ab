"""The token counts in an engine's answer, in any of its spellings."""

import json
from typing import Any

import orjson

from policies.ticket import Usage

_MOST_TOKENS = 2**40


def parse(text: bytes | bytearray) -> Any:
    """Return None for what is not JSON: the answer is the caller's to judge."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return None


def usage_in(document: Any) -> Usage | None:
    """Return the usage in an answer or an event, or the sum over a batch of SGLang's answers."""
    if isinstance(document, list):
        usages = [_counts(each.get("meta_info")) for each in document if isinstance(each, dict)]
        known = [usage for usage in usages if usage]
        if not known:
            return None
        return Usage(
            sum(usage.prompt_tokens for usage in known),
            sum(usage.output_tokens for usage in known),
            sum(usage.cached_tokens or 0 for usage in known),
        )
    if not isinstance(document, dict):
        return None
    if usage := _counts(document.get("usage") or document.get("meta_info") or document.get("meta")):
        return usage
    inner = document.get("response") or document.get("message") or document.get("delta")
    holder = inner if isinstance(inner, dict) else document
    return _counts(holder.get("usage")) or _timings(holder.get("timings"))


def usage_at_end(tail: bytes) -> Usage | None:
    """Return the usage from the last bytes of an answer that was too large to keep."""
    _, found, rest = tail.rpartition(b'"usage":')
    try:
        counts, _ = json.JSONDecoder().raw_decode(rest.decode(errors="replace").lstrip())
    except (ValueError, RecursionError):
        return None
    return _counts(counts) if found else None


def _counts(counts: Any) -> Usage | None:
    if not isinstance(counts, dict):
        return None
    prompt = _count(counts.get("prompt_tokens") or counts.get("input_tokens"))
    output = _count(counts.get("completion_tokens") or counts.get("output_tokens"))
    details = counts.get("prompt_tokens_details") or counts.get("input_tokens_details")
    cached = (details if isinstance(details, dict) else counts).get("cached_tokens")
    if "cache_read_input_tokens" in counts:  # Anthropic leaves these out of `input_tokens`.
        cached = counts["cache_read_input_tokens"]
        prompt += _count(cached) + _count(counts.get("cache_creation_input_tokens"))
    if not prompt and not output:
        return _counts(counts.get("tokens") or counts.get("billed_units"))  # Cohere's.
    return Usage(prompt, output, None if cached is None else _count(cached))


def _timings(timings: Any) -> Usage | None:
    """llama.cpp ends every stream with these."""
    if not isinstance(timings, dict):
        return None
    cached = _count(timings.get("cache_n"))
    return Usage(
        _count(timings.get("prompt_n")) + cached, _count(timings.get("predicted_n")), cached
    )


def _count(value: Any) -> int:
    return int(value) if type(value) in (int, float) and 0 < value < _MOST_TOKENS else 0
