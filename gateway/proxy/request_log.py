"""One line of JSON for each request. It never holds a key, a prompt or an answer."""

import os
import threading
import time
from collections import deque
from typing import Any

import orjson

from gateway.proxy.call import Call
from gateway.proxy.errors import Fault
from policies.limit import Limit
from policies.ticket import Ticket

_FLUSH_S = 0.1
_MAX_BACKLOG = 50_000
_LONGEST_TEXT = 128
_MOST_TOKENS = 2**31 - 1
_RETRY_COUNTS: dict[str | None, int] = {str(count): count for count in range(1000)}


class RequestLog:
    """A thread writes the lines in batches, so that a reader who stalls stalls no stream."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lines: deque[bytes] = deque()
        self._dropped = 0
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write_until_closed, daemon=True)
        self._writer.start()

    def add(self, call: Call, now: float) -> None:
        if len(self._lines) >= _MAX_BACKLOG:
            self._dropped += 1
            return
        line = _describe(call, now)
        if self._dropped:
            line["lines_dropped"], self._dropped = self._dropped, 0
        self._lines.append(orjson.dumps(line))

    def close(self) -> None:
        self._closing.set()
        self._writer.join(timeout=1)

    def _write_until_closed(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_FLUSH_S)
            lines = [self._lines.popleft() for _ in range(len(self._lines))]
            unwritten = memoryview(b"\n".join([*lines, b""]))
            try:
                while unwritten:
                    unwritten = unwritten[os.write(self._descriptor, unwritten) :]
            except OSError:
                continue  # A full disk or a closed pipe is no reason to stop serving.


def _describe(call: Call, now: float) -> dict[str, Any]:
    line: dict[str, Any] = {
        "time": time.time_ns() // 1_000_000 / 1000,
        "id": call.id,
        "route": call.route and call.route.path,
        "principal": call.principal and call.principal.name,
        "status": call.status,
        "reason": call.reason,
        "total_ms": int((now - call.began_at) * 1000 + 0.5),
    }
    if call.reason is Fault.UNKNOWN_ROUTE or not call.route:
        line["asked_route"] = _bounded(f"{call.request.method} {call.request.path}")
    headers = call.request.headers
    if ticket := call.ticket:
        line["replica"] = call.replica
        line["queue_ms"] = int(((ticket.admitted_at or now) - ticket.arrived_at) * 1000 + 0.5)
        if ticket.first_token_at is not None:
            line["first_token_ms"] = int((ticket.first_token_at - call.began_at) * 1000 + 0.5)
        _add_demand(line, ticket)
        _add_outcome(line, ticket)
    if theirs := headers.get("X-Request-Id"):
        line["caller_id"] = _bounded(theirs)
    if parent := headers.get("traceparent"):
        line["trace_id"] = _bounded(parent[3:35])
    if retry := _RETRY_COUNTS.get(headers.get("x-stainless-retry-count")):
        line["retry"] = retry
    return line


def _add_demand(line: dict[str, Any], ticket: Ticket) -> None:
    """Enough to play the request again. Even a hash of its prompt would confirm a guess at it."""
    request = ticket.request
    demand = request.demand
    line["model"] = ticket.model or None
    line["class"] = request.service_class
    line["streamed"] = demand.streamed
    line["body_bytes"] = demand.body_bytes
    line["forecast_tokens"] = ticket.size.kv_tokens
    if demand.model != ticket.model and demand.model:
        line["asked_model"] = _bounded(demand.model)
    if ticket.passed_over:
        line["fallback_from"] = ticket.passed_over[0]
    if demand.max_new_tokens is not None:
        line["max_tokens"] = min(demand.max_new_tokens, _MOST_TOKENS)
    if ticket.size.sequences > 1:
        line["prompts"], line["sequences"] = demand.prompts, ticket.size.sequences
    if request.session_name:
        line["session"] = request.session_name


def _add_outcome(line: dict[str, Any], ticket: Ticket) -> None:
    line["outcome"] = ticket.outcome
    if ticket.held_by is not Limit.NONE:
        line["held_by"] = ticket.held_by
    if charged := ticket.charged:
        line["prompt_tokens"] = charged.prompt_tokens
        line["output_tokens"] = charged.output_tokens
        line["cached_tokens"] = charged.cached_tokens
    if not (charged and charged.prompt_tokens):
        line["forecast_prompt_tokens"] = ticket.size.prompt_tokens
    if ticket.expected_cached_tokens:
        line["expected_cached_tokens"] = ticket.expected_cached_tokens
    if verdict := ticket.verdict:
        if verdict.held_by is not Limit.NONE:
            line["would_wait_for"] = verdict.held_by
            line["would_wait_ms"] = int(verdict.waited_s * 1000 + 0.5)
        if verdict.refusal:
            line["would_refuse"] = verdict.refusal


def _bounded(text: str) -> str:
    """Cut a caller's text short, and make it UTF-8. JSON then escapes what could end a line."""
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()
