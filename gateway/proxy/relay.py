"""One attempt on one replica: its answer goes to the caller from the socket's own callback."""

import asyncio
from contextlib import suppress
from enum import Enum, auto

from gateway.admin.recorder import Recorder
from gateway.gate import Gate
from gateway.proxy.call import Call
from gateway.proxy.headers import to_caller
from gateway.proxy.outbound import Outbound
from gateway.proxy.upstream import Connection
from gateway.proxy.watching import EventTooLarge, EventWatch, WholeWatch
from policies.placement import eligible

_MAX_UNREAD_BYTES = 65536  # Where the transport pauses its writer.


class End(Enum):
    ANSWERED = auto()  # Whole, whatever its status.
    BUSY = auto()  # A 503 that the caller has not seen, since another replica may do.
    BROKEN = auto()
    SILENT = auto()
    STALLED = auto()  # The caller stopped reading.
    CUT_SHORT = auto()  # The gateway is shutting down.


class Relay:
    __slots__ = (
        "_call",
        "_connection",
        "_draining",
        "_gate",
        "_loop",
        "_observe_gap",
        "_outbound",
        "_recorder",
        "_ticket",
        "ended",
        "heard_at",
        "status",
        "watch",
    )

    def __init__(
        self,
        call: Call,
        outbound: Outbound,
        connection: Connection,
        gate: Gate,
        recorder: Recorder,
    ) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[End] = loop.create_future()
        self.heard_at = loop.time()
        self.status = 0  # Until the head arrives.
        self.watch: EventWatch | WholeWatch = WholeWatch()
        self._call = call
        self._outbound = outbound
        self._ticket = outbound.ticket
        self._connection = connection
        self._gate = gate
        self._recorder = recorder
        self._draining: asyncio.Task[None] | None = None

    def on_head(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        if status == 503 and self._has_alternative():
            self.stop(End.BUSY)
            return
        self.status = status
        self._outbound.body.forget()  # There will be no other attempt.
        named = dict(headers)
        length = named.get(b"content-length", b"0" if status in (204, 304) else None)
        streams = named.get(b"content-type", b"").lower().startswith(b"text/event-stream")
        passed = to_caller(headers)
        if streams and status == 200 and b"content-encoding" not in named:
            self.watch = EventWatch(self._outbound.route, self._outbound.hide_usage)
            self._observe_gap = self._recorder.gaps(self._ticket).observe
            length = None
            if b"x-accel-buffering" not in named:
                passed += b"x-accel-buffering: no\r\n"
            if b"cache-control" not in named:
                passed += b"cache-control: no-cache\r\n"
        self._call.begin(status, passed, None if length is None else int(length))

    def on_body(self, data: bytes, last: bool) -> None:
        watch = self.watch
        try:
            data, tokens = watch.feed(data, last)
        except EventTooLarge:
            self.stop(End.BROKEN)
            return
        whole = last and (isinstance(watch, WholeWatch) or watch.finished or watch.failed)
        unread_bytes = self._call.send(data, whole)
        self.heard_at = now = self._loop.time()
        if tokens:
            ticket = self._ticket
            first, gap_s = ticket.first_token_at is None, now - ticket.last_token_at
            self._gate.progress(ticket, tokens, now)
            if first:
                self._recorder.first_token(ticket)
            elif ticket.sequences == 1:
                self._observe_gap(gap_s)
        if last:
            self._end(End.ANSWERED if whole else End.BROKEN)
        elif unread_bytes > _MAX_UNREAD_BYTES and not self._draining:
            self._connection.transport.pause_reading()
            self._draining = self._loop.create_task(self._resume_when_drained())

    def on_break(self) -> None:
        self._end(End.BROKEN)

    def stop(self, end: End) -> None:
        self._connection.close()
        self._end(end)

    async def outlast_caller(self) -> None:
        """Wait for the end of work that hanging up would not stop. `ended` was cancelled."""
        if self._connection.awaits_answer:
            self.ended = self._loop.create_future()
            await self.ended

    def check(self, now: float, stall_timeout_s: float, replica_timeout_s: float) -> None:
        if self._draining and now - self.heard_at > stall_timeout_s:
            self.stop(End.STALLED)
        elif not self._draining and now - self.heard_at > replica_timeout_s:
            self.stop(End.SILENT)

    def _end(self, end: End) -> None:
        if not self.ended.done():
            self.ended.set_result(end)

    def _has_alternative(self) -> bool:
        ticket = self._ticket
        others = eligible(ticket, self._gate.fleet.models[ticket.model].serving)
        return any(replica is not ticket.replica for replica in others)

    async def _resume_when_drained(self) -> None:
        with suppress(ConnectionError):
            await self._call.request.writer.drain()
        self._draining = None
        self.heard_at = self._loop.time()
        if not self._connection.transport.is_closing():
            self._connection.transport.resume_reading()
