"""A small HTTP/1.1 client for the replicas: connections that report by callback."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Protocol, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from gateway.proxy.body import Bytes

_MAX_HEAD_BYTES = 256 * 1024
_BYTES_PER_TURN = 256 * 1024


class Receiver(Protocol):
    def on_head(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        """The names are in lower case. `on_body` follows at once, if only with nothing."""

    def on_body(self, data: bytes, last: bool) -> None: ...

    def on_break(self) -> None:
        """The connection ended, or stopped making sense, before the answer did."""


def declared_bytes(status: int, headers: dict[bytes, bytes]) -> int | None:
    """Return the length of an answer's body, where its head gives that."""
    length = headers.get(b"content-length", b"0" if status in (204, 304) else None)
    return None if length is None else int(length)


class Connection(asyncio.Protocol):
    __slots__ = (
        "_chunks",
        "_ended",
        "_head_bytes",
        "_headers",
        "_in_body",
        "_parser",
        "_receiver",
        "_status",
        "_unsent",
        "_writable",
        "idle_since",
        "on_body",
        "reusable",
        "transport",
    )

    __deletable__ = ("_parser",)

    def __init__(self) -> None:
        self.reusable = False
        self.idle_since = 0.0
        self._receiver: Receiver | None = None
        self._unsent: Iterator[Bytes] | None = None
        self._writable = True
        self._chunks: list[bytes] = []
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_bytes = 0
        self._status = 0
        self._in_body = self._ended = False
        self.on_body = self._chunks.append
        self._parser = HttpResponseParser(self)

    @property
    def awaits_answer(self) -> bool:
        return self._receiver is not None

    def send(self, pieces: Iterable[Bytes], receiver: Receiver) -> None:
        """The pieces are taken only as fast as the replica reads."""
        self._receiver = receiver
        self._head_bytes = self._status = 0
        self.reusable = self._in_body = self._ended = False
        self._unsent = iter(pieces)
        self._write_some()

    def close(self) -> None:
        """Hang up. The receiver hears nothing more."""
        self._receiver, self._unsent = None, None
        self.reusable = False
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self._write_some()

    def _write_some(self) -> None:
        """A replica that reads as fast as we write must not keep the loop to itself."""
        if not self._unsent or not self._writable or self.transport.is_closing():
            return
        pieces, size = [], 0
        for piece in self._unsent:
            pieces.append(piece)
            size += len(piece)
            if size >= _BYTES_PER_TURN:
                asyncio.get_running_loop().call_soon(self._write_some)
                break
        else:
            self._unsent = None
        self.transport.writelines(pieces)

    def data_received(self, data: bytes) -> None:
        receiver = self._receiver
        if receiver is None:
            self.close()  # What nobody asked for must never pass for the next caller's answer.
            return
        garbled = False
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            garbled, self.reusable = True, False
        if not self._in_body:
            self._head_bytes += len(data)
            if self._status:
                self._in_body = True
                receiver.on_head(self._status, self._headers)
            elif self._head_bytes > _MAX_HEAD_BYTES:
                garbled = True
        if self._in_body and self._receiver:
            body = b"".join(self._chunks)
            self._chunks.clear()
            if self._ended:
                self._receiver = None
            receiver.on_body(body, self._ended)
        if garbled:
            self.transport.abort()

    def eof_received(self) -> None:
        framing = {b"content-length", b"transfer-encoding"}
        if self._receiver and self._in_body and framing.isdisjoint(dict(self._headers)):
            receiver, self._receiver = self._receiver, None
            receiver.on_body(b"", True)
        self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        receiver, self._receiver, self._unsent = self._receiver, None, None
        self.reusable = False
        del self._parser  # It refers back to this object.
        if receiver:
            receiver.on_break()

    # The parser calls what follows.

    def on_message_begin(self) -> None:
        if self._ended:
            raise HttpParserError("a second answer to one request")
        self._headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._status = status

    def on_message_complete(self) -> None:
        if self._status:
            self._ended = True
            self.reusable = self._parser.should_keep_alive() and not self._unsent and self._writable
