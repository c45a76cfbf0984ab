"""A caller's connection. It serves one request at a time, and reads only what there is room for.

Whatever else the caller has sent stays in the kernel, where TCP holds the sender back.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import cast

from gateway.proxy.body import Bytes
from gateway.proxy.connections import Connections
from gateway.proxy.request import MAX_HEAD_BYTES, Chunks, HttpRequest, may_begin_a_head

MAX_READ_BYTES = 256 * 1024
READ_AHEAD_BYTES = 4096  # While a request runs. Reading on is how a hang-up is noticed.

_FIRST_READ_BYTES = 128 * 1024  # Most requests come whole in one such read.
_KEEP_ALIVE_S = 620.0  # Longer than any cloud's load balancer keeps an idle connection.
_LINGER_S = 10.0

# Called as a head arrives. What it returns answers, and says whether to keep the connection,
# which it may only if that `is_reusable`.
Handler = Callable[["Downstream", HttpRequest], Coroutine[None, None, bool]]


class Downstream(asyncio.BufferedProtocol):
    __slots__ = (
        "_chunks",
        "_connections",
        "_handler",
        "_inbox",
        "_lingering",
        "_loop",
        "_paused",
        "_readable",
        "_room_bytes",
        "_scratch",
        "_unread_bytes",
        "_writable",
        "deadline",
        "task",
        "transport",
    )

    def __init__(
        self, handler: Handler, connections: "Connections[Downstream]", scratch: memoryview
    ) -> None:
        """Every connection of a loop reads through the same `scratch`, of `MAX_READ_BYTES`."""
        self._handler = handler
        self._connections = connections
        self._scratch = scratch
        self._loop = asyncio.get_running_loop()
        self._inbox = bytearray()
        self._room_bytes = _FIRST_READ_BYTES  # Reading pauses once the inbox has so much.
        self._paused = self._lingering = False
        self._unread_bytes = 0  # Of a body that declared its length.
        self._chunks: Chunks | None = None
        self._readable: asyncio.Future[None] | None = None
        self._writable: asyncio.Event | None = None
        self.task: asyncio.Task[None] | None = None
        self.deadline = self._loop.time() + _KEEP_ALIVE_S  # For when no request is open.

    @property
    def buffered_bytes(self) -> int:
        return len(self._inbox)

    @property
    def body_is_read(self) -> bool:
        return self._chunks.ended if self._chunks else not self._unread_bytes

    @property
    def is_reusable(self) -> bool:
        """Whether it is known where the next request begins."""
        return self._chunks.ended if self._chunks else self._unread_bytes <= len(self._inbox)

    def vouch(self) -> None:
        """Say that a principal's share now pays for this connection, until its request ends."""
        self._connections.vouch(self)

    def take(self, most_bytes: int) -> Bytes:
        """Return what has arrived of the body."""
        data: Bytes
        inbox = self._inbox
        if self._chunks:
            data, size = self._chunks.feed(bytes(memoryview(inbox)[:most_bytes]))
            del inbox[:size]
        else:
            size = min(most_bytes, self._unread_bytes, len(inbox))
            self._unread_bytes -= size
            data, self._inbox = inbox, inbox[size:]  # Mostly there is no rest, and so no copy.
            del data[size:]
        self._read_up_to(READ_AHEAD_BYTES)
        return data

    async def read(self, most_bytes: int) -> Bytes:
        """As `take`, once something has arrived. That may be framing alone."""
        if not self._inbox:
            is_last = 0 < self._unread_bytes <= most_bytes
            # With a byte to spare, the body's end does not cost a pause.
            self._read_up_to(self._unread_bytes + 1 if is_last else most_bytes)
            self._readable = self._loop.create_future()
            await self._readable
        return self.take(most_bytes)

    async def drained(self) -> None:
        """Wait until the write buffer is under its low-water mark, or the caller has gone."""
        if self._writable:
            await self._writable.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._connections.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.closed(self)
        self._inbox.clear()
        self.resume_writing()
        if self.task:
            self.task.cancel()

    def pause_writing(self) -> None:
        self._writable = asyncio.Event()

    def resume_writing(self) -> None:
        if self._writable:
            self._writable.set()
            self._writable = None

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch[: max(1, self._room_bytes - len(self._inbox))]

    def buffer_updated(self, nbytes: int) -> None:
        if self._lingering or not nbytes:
            return
        searched_bytes = len(self._inbox)
        self._inbox += self._scratch[:nbytes]
        if not self.task:
            self._look_for_head(searched_bytes)
            return
        self._read_up_to(self._room_bytes)
        if self._readable and not self._readable.done():
            self._readable.set_result(None)

    def _read_up_to(self, room_bytes: int) -> None:
        self._room_bytes = room_bytes
        full = len(self._inbox) >= room_bytes
        if full != self._paused and not self.transport.is_closing():
            self._paused = full
            (self.transport.pause_reading if full else self.transport.resume_reading)()

    def _look_for_head(self, searched_bytes: int) -> None:
        inbox = self._inbox
        if not searched_bytes and inbox.startswith((b"\r", b"\n")):
            inbox = self._inbox = inbox.lstrip(b"\r\n")  # Old clients end a body with a new line.
        is_new = inbox and not searched_bytes
        if (end := inbox.find(b"\r\n\r\n", max(0, searched_bytes - 3))) >= 0:
            self._begin(end + 4)
        elif len(inbox) >= MAX_HEAD_BYTES or (is_new and not may_begin_a_head(bytes(inbox))):
            self._begin(len(inbox))
        else:
            if is_new:
                self.deadline = self._loop.time() + self._connections.head_timeout_s
            self._read_up_to(_FIRST_READ_BYTES)
            self._connections.weigh(self, len(inbox))

    def _begin(self, head_bytes: int) -> None:
        if self.transport.is_closing():
            return
        request = HttpRequest(bytes(self._inbox[:head_bytes]))
        del self._inbox[:head_bytes]
        self._unread_bytes = request.body_bytes or 0
        self._chunks = Chunks() if request.body_bytes is None else None
        self._read_up_to(len(self._inbox) + READ_AHEAD_BYTES)
        self.task = self._loop.create_task(self._serve(self._handler(self, request)))
        self._connections.weigh(self, request.held_bytes + len(self._inbox) + READ_AHEAD_BYTES)

    async def _serve(self, answering: Coroutine[None, None, bool]) -> None:
        try:
            keep_alive = await answering
        except Exception:
            self.transport.abort()
            raise
        finally:
            self.task = None
            if self._chunks:
                self._chunks.close()
        if self.transport.is_closing():
            return
        self._connections.rest(self)
        if keep_alive:
            del self._inbox[: self._unread_bytes]
            self.deadline = self._loop.time() + _KEEP_ALIVE_S
            self._read_up_to(_FIRST_READ_BYTES)
            if self._inbox:
                self._look_for_head(0)
        else:
            self._linger()

    def _linger(self) -> None:
        """Closing with bytes unread would reset the connection, and the answer could be lost."""
        self._lingering = True
        self._inbox.clear()
        self.deadline = self._loop.time() + _LINGER_S
        self._read_up_to(MAX_READ_BYTES)
        self._connections.weigh(self, 0)
        self.transport.write_eof()
