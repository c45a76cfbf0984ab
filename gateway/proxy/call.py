"""The caller's side of one request: what is known of it, and the answer being written.

Answers go straight to the socket, since a token must not wait for a task to wake.
"""

import asyncio
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from aiohttp import HttpVersion11, web

from gateway.proxy.errors import Fault, error_body
from gateway.proxy.headers import retry_after
from gateway.proxy.routes import MESSAGES, ROUTES
from policies.principal import Principal
from policies.refusal import Reason
from policies.ticket import Ticket

if TYPE_CHECKING:
    from gateway.tracing.spans import Trace

JSON_TYPE = b"content-type: application/json\r\n"

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


class _Written(web.StreamResponse):
    """Tells aiohttp that nothing is left to send, and whether to keep the connection."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._keep_alive = keep_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: Any = b"") -> None:
        pass


_WRITTEN = {keep_alive: _Written(keep_alive) for keep_alive in (False, True)}


class Call:
    __slots__ = (
        "_chunked",
        "_head",
        "_transport",
        "began_at",
        "headers",
        "id",
        "keep_alive",
        "principal",
        "reason",
        "replica",
        "request",
        "route",
        "status",
        "ticket",
        "trace",
    )

    def __init__(
        self, request: web.BaseRequest, transport: asyncio.Transport, id: str, now: float
    ) -> None:
        self.request = request
        self.id = id
        self.began_at = now
        self.route = ROUTES.get(request.raw_path) or ROUTES.get(request.path)
        self.keep_alive = request.keep_alive and request.version == HttpVersion11
        self.headers = b""  # The gateway's own, for whichever answer is given.
        self.principal: Principal | None = None
        self.ticket: Ticket | None = None
        self.trace: Trace | None = None
        self.replica: str | None = None
        self.status: int | None = None
        self.reason: Fault | Reason | None = None
        self._transport = transport
        self._head = b""
        self._chunked = False

    @property
    def response(self) -> web.StreamResponse:
        return _WRITTEN[self.keep_alive]

    def begin(self, status: int, headers: bytes, length: int | None) -> None:
        """Prepare the head, which goes out with the first `send`."""
        self.status = status
        if length is not None:
            headers += b"content-length: %d\r\n" % length
        elif self.request.version == HttpVersion11:
            headers += b"transfer-encoding: chunked\r\n"
            self._chunked = True
        self._head = b"HTTP/1.1 %d %b\r\n%b%bx-request-id: %b\r\n%b\r\n" % (
            status,
            _PHRASES.get(status, b""),
            headers,
            self.headers,
            self.id.encode(),
            b"" if self.keep_alive else b"connection: close\r\n",
        )

    def send(self, data: bytes, last: bool) -> int:
        """Return how many bytes now wait for the caller to read."""
        if self._chunked:
            if data:
                data = b"%x\r\n%b\r\n" % (len(data), data)
            if last:
                data += b"0\r\n\r\n"
        if self._head:
            data, self._head = self._head + data, b""
        transport = self._transport
        if transport.is_closing():
            return 0
        transport.write(data)
        return transport.get_write_buffer_size()

    def answer(self, status: int, body: bytes, headers: bytes = b"") -> None:
        self.begin(status, JSON_TYPE + headers, len(body))
        self.send(b"" if self.request.method == "HEAD" else body, last=True)

    def refuse(self, reason: Fault | Reason, message: str, retry_after_s: float | None) -> None:
        self.reason = reason
        headers = b"x-kneegate-reason: %b\r\n" % reason.encode()
        if retry_after_s is not None:
            headers += retry_after(retry_after_s)
        if reason is Fault.UNKNOWN_KEY:
            headers += b"www-authenticate: Bearer\r\n"
        if not self.request.content.is_eof():
            self.keep_alive = False
        self.answer(reason.status, error_body(reason, message, self.route is MESSAGES), headers)

    def abort(self) -> None:
        """Drop the connection with whatever the caller has not read."""
        self.keep_alive = False
        self._transport.abort()
