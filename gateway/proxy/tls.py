"""TLS between a caller's socket and its `Downstream`.

The loop's own TLS reads a quarter of a megabyte ahead, hides a connection until its handshake
ends, and cannot half close. The bounds on memory and connections need the opposite of each.
"""

import asyncio
import ssl
from contextlib import suppress
from typing import cast

RECORD_BYTES = 16384  # Neither buffer is given more at once, since a buffer never shrinks.


class Tls(asyncio.BufferedProtocol, asyncio.Transport):
    """It is the socket's protocol, and the transport of `inner`."""

    def __init__(
        self, inner: asyncio.BufferedProtocol, context: ssl.SSLContext, scratch: memoryview
    ) -> None:
        self._inner = inner
        self._scratch = scratch[:RECORD_BYTES]
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._paused = self._half_closed = False

    # Toward the socket.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._inner.connection_made(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)
        del self._inner  # It refers back to this object.

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        if not self._half_closed:
            self._incoming.write(self._scratch[:nbytes])
            self._decrypt()

    def _decrypt(self) -> None:
        """The first reads make the handshake."""
        ended = False
        try:
            while not (ended or self._paused or self._half_closed or self.is_closing()):
                buffer = cast(memoryview, self._inner.get_buffer(-1))
                size = cast(int, self._session.read(len(buffer), buffer))
                self._inner.buffer_updated(size)
                ended = not size
        except ssl.SSLWantReadError:
            self._socket.resume_reading()
        except ssl.SSLError:
            ended = True
        if self._outgoing.pending and not self.is_closing():
            self._socket.write(self._outgoing.read())
        if ended:
            self._socket.close()

    # Toward `inner`.

    def write(self, data: bytes | bytearray | memoryview) -> None:
        for start in range(0, len(data), RECORD_BYTES):
            if not self.is_closing():
                self._session.write(data[start : start + RECORD_BYTES])
                self._socket.write(self._outgoing.read())

    def write_eof(self) -> None:
        self._half_closed = True
        with suppress(ssl.SSLError):  # It would wait for the caller's notice, which we do not need.
            self._session.unwrap()
        self._socket.write(self._outgoing.read())
        self._socket.write_eof()
        self._socket.resume_reading()

    def pause_reading(self) -> None:
        self._paused = True
        self._socket.pause_reading()

    def resume_reading(self) -> None:
        """The socket is read again once all that came from it has been decrypted."""
        self._paused = False
        asyncio.get_running_loop().call_soon(self._decrypt)

    def is_closing(self) -> bool:
        return self._socket.is_closing()

    def abort(self) -> None:
        self._socket.abort()

    def get_write_buffer_size(self) -> int:
        return self._socket.get_write_buffer_size()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._socket.set_write_buffer_limits(high, low)
