"""Watching an answer pass: its tokens, its usage, and whether it ended as it should."""

import re
from dataclasses import replace
from itertools import pairwise
from typing import Any

from gateway.proxy.routes import Route
from gateway.proxy.usage import parse, usage_at_end, usage_in
from policies.ticket import Usage

MAX_EVENT_BYTES = 64 * 2**20

_MAX_KEPT_BYTES = 2**20
_TAIL_BYTES = 8192
_NEWLINE = ord("\n")
_DONE = re.compile(rb"data: ?\[DONE\]")
_EVENT_END = re.compile(rb"\n\r?\n")
_DATA_LINE = re.compile(rb"^data:(.*)", re.MULTILINE)
_A_CHOICE = re.compile(rb'"choices": ?\[\s*\{')


class EventTooLarge(Exception):
    pass


class EventWatch:
    """Passes on whole server-sent events, and looks no further into one that carries output."""

    __slots__ = (
        "_counts",
        "_ending",
        "_find_content",
        "_hide_usage",
        "_last",
        "_last_output",
        "_partial",
        "failed",
    )

    def __init__(self, route: Route, hide_usage: bool) -> None:
        self.failed = False
        self._find_content = route.content.search
        self._ending = route.ending
        self._hide_usage = hide_usage
        self._partial: bytearray | None = None
        self._last = self._last_output = b""
        self._counts: tuple[bytes, ...] = ()  # The first and the latest event that held any.

    @property
    def finished(self) -> bool:
        return self._ending.search(self._last) is not None

    def feed(self, data: bytes, last: bool) -> tuple[bytes, int]:
        """Return the bytes for the caller, and how many events among them carry output."""
        is_one_event = self._partial is None and data[data.find(_NEWLINE) :] == b"\n\n"
        if is_one_event and self._find_content(data):
            self._last = self._last_output = data
            return data, 1
        passed, outputs = [], 0
        for event in self._whole_events(data, last):
            if self._find_content(event):
                self._last = self._last_output = event
                outputs += 1
            elif not self._note(event):
                continue
            passed.append(event)
        return b"".join(passed), outputs

    def document(self) -> Any:
        """Return the last event that held counts, which for a Response is all of it."""
        return _document(self._counts[-1]) if self._counts else None

    def usage(self) -> Usage | None:
        usage = usage_in(self.document()) or usage_in(_document(self._last_output))
        if usage and not usage.prompt_tokens and self._counts:
            opening = usage_in(_document(self._counts[0]))  # Anthropic counts the prompt there.
            return opening and replace(opening, output_tokens=usage.output_tokens)
        return usage

    def _note(self, event: bytes) -> bool:
        """Take note of an event without output, and return whether the caller should get it."""
        if not _DATA_LINE.search(event):
            return True
        self._last = event
        if (b'"error"' in event or b"response.failed" in event) and _is_error(_document(event)):
            self.failed = True
        elif b'_tokens":' in event or b'"timings"' in event:
            self._counts = (*self._counts[:1], event)
            return not (self._hide_usage and b'"usage"' in event and not _A_CHOICE.search(event))
        return True

    def _whole_events(self, data: bytes, last: bool) -> list[bytes]:
        """Keep back an unfinished event, so that it can be hidden, or an error put after it."""
        if (partial := self._partial) is not None:
            unsearched = max(0, len(partial) - 2)
            partial += data
            if len(partial) > MAX_EVENT_BYTES:
                raise EventTooLarge
            if not last and not _EVENT_END.search(partial, unsearched):
                return []
            data, self._partial = bytes(partial), None
        ends = [found.end() for found in _EVENT_END.finditer(data)]
        events = [data[start:end] for start, end in pairwise([0, *ends])]
        if rest := data[ends[-1] if ends else 0 :]:
            # Some servers leave out the blank line after their last event.
            if last and (rest.isspace() or _DONE.match(rest) or _document(rest) is not None):
                events.append(rest)
            else:
                self._partial = bytearray(rest)
        return events


class WholeWatch:
    """Passes on an answer that is not a stream, keeping enough to read its usage."""

    __slots__ = ("_kept", "size")

    failed = False
    finished = False  # Only HTTP can tell.

    def __init__(self) -> None:
        self._kept: list[bytes] = []
        self.size = 0

    def feed(self, data: bytes, last: bool) -> tuple[bytes, int]:
        self._kept.append(data)
        self.size += len(data)
        if self.size > _MAX_KEPT_BYTES:
            self._kept = [b"".join(self._kept)[-_TAIL_BYTES:]]
        return data, 0

    def document(self) -> Any:
        return parse(b"".join(self._kept))

    def usage(self) -> Usage | None:
        if self.size > _MAX_KEPT_BYTES:
            return usage_at_end(self._kept[0])
        return usage_in(self.document())


def _document(event: bytes) -> Any:
    return parse(b"\n".join(_DATA_LINE.findall(event)))


def _is_error(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    kinds = document.get("type"), document.get("object")
    return bool(document.get("error")) or "error" in kinds or "response.failed" in kinds
