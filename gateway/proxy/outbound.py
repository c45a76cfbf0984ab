"""A request as it goes to a replica."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from gateway.proxy.body import Body
from gateway.proxy.editing import UsageAsk
from gateway.proxy.memory import Holding, no_room
from gateway.proxy.routes import Route
from gateway.replicas.probing import Endpoint
from gateway.replicas.watch import Watch
from policies.ticket import Ticket

_ALWAYS_KEPT_BYTES = 65536  # Freeing a smaller body would gain less than its next try is worth.


@dataclass(slots=True)
class Outbound:
    route: Route
    ticket: Ticket
    target: str  # The path, with the caller's query.
    headers: bytes
    body: Body
    holding: Holding
    authenticated: bool
    usage_ask: UsageAsk | None  # Until it is made.
    hide_usage: bool = False

    def encode(self, replica: Watch) -> Iterable[bytes]:
        """Raises `Rejected` if the body made way for others after an earlier try."""
        body = self.body
        if body.is_forgotten:
            raise no_room()
        self.holding.need_body()
        if (ask := self.usage_ask) and not replica.engine.reports_usage_unasked:
            ask.make(body)
            self.usage_ask, self.hide_usage = None, True
            if ask.has_options and not self.holding.try_hold_body(body.size):
                raise no_room()  # Written anew, it has grown.
        opening, fixed_headers = _framing(replica.endpoint, self.authenticated)
        head = b"%b%b HTTP/1.1\r\n%b%bx-request-id: %b\r\ncontent-length: %d\r\n\r\n" % (
            opening,
            self.target.encode("latin-1"),
            fixed_headers,
            self.headers,
            self.ticket.request.id.encode(),
            body.size,
        )
        return (head, *body.pieces()) if body.size <= _ALWAYS_KEPT_BYTES else self._send_once(head)

    def _send_once(self, head: bytes) -> Iterator[bytes]:
        yield head
        yield from self.body.pieces()
        if not self.body.is_forgotten:
            self.holding.spare_body(self.body.forget)


@lru_cache(maxsize=2048)
def _framing(endpoint: Endpoint, authenticated: bool) -> tuple[bytes, bytes]:
    """Return what comes before the target, and the headers that every request has.

    The gateway's own key is lent only to a caller whom it knows.
    """
    lines = f"host: {endpoint.host_header}\r\ncontent-type: application/json\r\n"
    if authenticated and endpoint.authorization:
        lines += f"authorization: {endpoint.authorization}\r\n"
    return f"POST {endpoint.path_prefix}".encode(), lines.encode(errors="surrogateescape")
