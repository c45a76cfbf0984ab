"""Watching an answer pass: its tokens, its usage, and whether it ended as it should."""

import re
from typing import Any

from gateway.proxy.routes import Route
from gateway.proxy.usage import parse, usage_at_end, usage_in
from policies.ticket import Usage

MAX_EVENT_BYTES = 64 * 2**20

_MAX_KEPT_BYTES = 2**20
_TAIL_BYTES = 8192
_EVENT_END = re.compile(rb"\n\r?\n")
_DATA_LINE = re.compile(rb"^data:(.*)", re.MULTILINE)
_NO_CHOICES = re.compile(rb'"choices": ?\[\]')


class EventTooLarge(Exception):
    pass


class EventWatch:
    """Passes on whole server-sent events, and parses none that carries only a token."""

    __slots__ = (
        "_first_counts",
        "_hide_usage",
        "_last",
        "_last_counts",
        "_partial",
        "_route",
        "failed",
    )

    def __init__(self, route: Route, hide_usage: bool) -> None:
        self.failed = False
        self._route = route
        self._hide_usage = hide_usage
        self._partial = bytearray()
        self._first_counts = self._last_counts = self._last = b""

    @property
    def finished(self) -> bool:
        return self._route.ending.search(self._last) is not None

    def feed(self, data: bytes, last: bool) -> tuple[bytes, int]:
        """Return the bytes for the caller, and how many events among them carry output."""
        if partial := self._partial:
            unsearched = max(0, len(partial) - 2)
            partial += data
            if not last and not _EVENT_END.search(partial, unsearched):
                if len(partial) > MAX_EVENT_BYTES:
                    raise EventTooLarge
                return b"", 0
            data = bytes(partial)
            partial.clear()
        passed = []
        start = tokens = 0
        while start < len(data):
            if found := _EVENT_END.search(data, start):
                event = data[start : found.end()]
            elif last and self._is_whole(data[start:]):
                event = data[start:]
            else:
                partial += data[start:]
                break
            start += len(event)
            if self._route.content.search(event):
                tokens += 1
            elif event.startswith(b":") or event.isspace():
                passed.append(event)
                continue
            self._last = event
            if b'"error"' in event and _is_error(_document(event)):
                self.failed = True
            elif b'_tokens":' in event:
                self._first_counts, self._last_counts = self._first_counts or event, event
                if self._hide_usage and _NO_CHOICES.search(event) and b'"usage"' in event:
                    continue
            passed.append(event)
        return b"".join(passed), tokens

    def document(self) -> Any:
        """Return the last event that held counts, which for a Response is all of it."""
        return _document(self._last_counts)

    def usage(self) -> Usage | None:
        usage = usage_in(self.document())
        if usage and not usage.prompt_tokens:  # Anthropic gives the prompt's at the start.
            opening = usage_in(_document(self._first_counts))
            return opening and Usage(
                opening.prompt_tokens, usage.output_tokens, opening.cached_tokens
            )
        return usage

    def _is_whole(self, rest: bytes) -> bool:
        """Some servers leave out the blank line after their last event."""
        return rest.isspace() or rest.rstrip().endswith(b"[DONE]") or _document(rest) is not None


class WholeWatch:
    """Passes on an answer that is not a stream, keeping enough to read its usage."""

    __slots__ = ("_kept", "_size")

    failed = False
    finished = False  # Only HTTP can tell.

    def __init__(self) -> None:
        self._kept: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes, last: bool) -> tuple[bytes, int]:
        self._kept.append(data)
        self._size += len(data)
        if self._size > _MAX_KEPT_BYTES:
            self._kept = [b"".join(self._kept)[-_TAIL_BYTES:]]
        return data, 0

    def document(self) -> Any:
        return parse(b"".join(self._kept))

    def usage(self) -> Usage | None:
        if self._size > _MAX_KEPT_BYTES:
            return usage_at_end(self._kept[0])
        return usage_in(self.document())


def _document(event: bytes) -> Any:
    return parse(b"\n".join(_DATA_LINE.findall(event)))


def _is_error(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    kinds = document.get("type"), document.get("object")
    return bool(document.get("error")) or "error" in kinds or "response.failed" in kinds
