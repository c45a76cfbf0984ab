"""A request as it goes to a replica."""

from dataclasses import dataclass
from functools import lru_cache

from gateway.proxy.body import Body
from gateway.proxy.editing import UsageAsk
from gateway.proxy.routes import Route
from gateway.replicas.watch import Watch
from policies.ticket import Ticket


@dataclass(slots=True)
class Outbound:
    route: Route
    ticket: Ticket
    target: str  # The path, with the caller's query.
    headers: bytes
    body: Body
    authenticated: bool
    usage_ask: UsageAsk | None  # Until it is made.
    hide_usage: bool = False

    def encode(self, replica: Watch) -> list[bytes]:
        if self.usage_ask and not replica.engine.reports_usage_unasked:
            self.usage_ask.make(self.body)
            self.usage_ask, self.hide_usage = None, True
        pieces = self.body.pieces()
        pieces[0] = b"%b%bx-request-id: %b\r\ncontent-length: %d\r\n\r\n%b" % (
            _opening(replica, self.target, self.authenticated),
            self.headers,
            self.ticket.id.encode(),
            sum(map(len, pieces)),
            pieces[0],
        )
        return pieces


@lru_cache(maxsize=2048)
def _opening(replica: Watch, target: str, authenticated: bool) -> bytes:
    """The gateway's own key is lent only to a caller whom it knows."""
    endpoint = replica.endpoint
    lines = [
        f"POST {endpoint.path_prefix}{target} HTTP/1.1",
        f"host: {endpoint.host_header}",
        "content-type: application/json",
    ]
    if authenticated and endpoint.authorization:
        lines.append(f"authorization: {endpoint.authorization}")
    return "\r\n".join([*lines, ""]).encode(errors="surrogateescape")
