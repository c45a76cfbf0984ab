"""The caller's side of one request: what is known of it, and the answer being written.

Answers go straight to the socket, since a token must not wait for a task to wake.
"""

from http import HTTPStatus
from typing import TYPE_CHECKING

from gateway.proxy.downstream import Downstream
from gateway.proxy.errors import Fault, error_body
from gateway.proxy.headers import retry_after
from gateway.proxy.memory import Holding
from gateway.proxy.request import HttpRequest
from gateway.proxy.routes import MESSAGES, ROUTES
from policies.principal import Principal
from policies.refusal import Reason
from policies.ticket import Ticket

if TYPE_CHECKING:
    from gateway.tracing.spans import Trace

JSON_TYPE = b"content-type: application/json\r\n"

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_SMALL_BYTES = 8192  # So much of an answer is part of what every call is taken to hold.


class Call:
    __slots__ = (
        "_chunked",
        "_head",
        "_kept_bytes",
        "_transport",
        "_unread_bytes",
        "began_at",
        "connection",
        "headers",
        "holding",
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

    def __init__(self, connection: Downstream, request: HttpRequest, id: str, now: float) -> None:
        self.connection = connection
        self.request = request
        self.id = id
        self.began_at = now
        self.route = ROUTES.get(request.target) or ROUTES.get(request.path)
        self.keep_alive = request.keep_alive
        self.headers = b""  # The gateway's own, for whichever answer is given.
        self.principal: Principal | None = None
        self.holding: Holding | None = None  # Once its principal's share has taken it on.
        self.ticket: Ticket | None = None
        self.trace: Trace | None = None
        self.replica: str | None = None
        self.status: int | None = None
        self.reason: Fault | Reason | None = None
        self._transport = connection.transport
        self._unread_bytes = self._kept_bytes = 0
        self._head = b""
        self._chunked = False

    def begin(self, status: int, headers: bytes, length: int | None) -> None:
        """Prepare the head, which goes out with the first `send`."""
        self.status = status
        if not self.connection.is_reusable:
            self.keep_alive = False
        if length is not None:
            headers += b"content-length: %d\r\n" % length
        elif self.request.is_http_1_1:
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
        unread_bytes = transport.get_write_buffer_size()
        if unread_bytes > _SMALL_BYTES or self._unread_bytes:
            # The transport keeps all of `data` until its last byte has gone.
            held_bytes = max(unread_bytes, len(data)) if unread_bytes > _SMALL_BYTES else 0
            self._hold(held_bytes - self._unread_bytes)
            self._unread_bytes = held_bytes
        return unread_bytes

    def keep(self, kept_bytes: int) -> None:
        """Say how much of the answer is now kept outside the socket's buffer."""
        held_bytes = max(0, kept_bytes - _SMALL_BYTES)
        self._hold(held_bytes - self._kept_bytes)
        self._kept_bytes = held_bytes

    async def drained(self) -> None:
        """Wait until the caller has read most of what was sent, or has gone."""
        await self.connection.drain()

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
        self.answer(reason.status, error_body(reason, message, self.route is MESSAGES), headers)

    def abort(self) -> None:
        """Drop the connection with whatever the caller has not read."""
        self.keep_alive = False
        self._transport.abort()

    def _hold(self, more_bytes: int) -> None:
        holding = None if self._transport.is_closing() else self.holding
        if holding and not holding.try_add(more_bytes):
            self.reason = Fault.UPLOADS_FULL
            self.abort()
