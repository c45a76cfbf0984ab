"""From a request on the wire to one that is identified, sized and fit for a replica."""

import asyncio

from gateway.principals import Principals, Unidentified
from gateway.proxy.body import Body, Json
from gateway.proxy.call import Call
from gateway.proxy.downstream import READ_AHEAD_BYTES
from gateway.proxy.editing import UsageAsk, drop_steering, scope_media_names, usage_ask
from gateway.proxy.errors import Fault, Rejected
from gateway.proxy.form import Form
from gateway.proxy.headers import CREDENTIALS, to_replica
from gateway.proxy.memory import Holding, Memory, no_room
from gateway.proxy.outbound import Outbound
from gateway.proxy.prompt import Prompt
from gateway.proxy.request import HttpRequest
from gateway.proxy.routes import RESPONSE_ID, Route
from gateway.proxy.session_names import session_name
from gateway.proxy.sizing import is_on, measure
from gateway.proxy.stored import StoredResponses, key_of, previous_key
from gateway.proxy.tokenizer import Tokenizers
from gateway.proxy.uploads import Uploads
from gateway.settings import Settings
from policies.fleet import Fleet
from policies.principal import ANONYMOUS, Principal, ServiceClass
from policies.refusal import Reason, Refused
from policies.request import Demand, Request
from policies.ticket import Ticket

_NOTHING: frozenset[bytes] = frozenset()
_CALL_BYTES = 12 * 1024 + READ_AHEAD_BYTES  # Its objects, its task and its two sockets.


class Intake:
    def __init__(
        self,
        settings: Settings,
        principals: Principals | None,
        stored: StoredResponses,
        fleet: Fleet,
    ) -> None:
        self._fleet = fleet
        self._principals = principals
        self._stored = stored
        self._memory = Memory(settings, divided=principals is not None)
        self._parsing = asyncio.Lock()
        self._uploads = Uploads(settings)
        self._tokenizers = Tokenizers(settings.tokenizer) if settings.tokenizer else None

    def open(self, call: Call) -> None:
        """Note who calls, whatever is asked, and take room for the call in that one's share."""
        try:
            call.principal = self._identify(call.request)
        except Rejected:
            return
        holding = Holding(self._memory, call.principal.name)
        if holding.try_add(_CALL_BYTES + call.request.held_bytes + call.connection.buffered_bytes):
            call.holding = holding
            call.connection.vouch()

    def accepted(self, call: Call) -> tuple[Principal, Holding]:
        """Return what `open` found, or raise why it did not."""
        principal = call.principal or self._identify(call.request)
        if not call.holding:
            raise no_room()
        return principal, call.holding

    async def prepare(self, call: Call, route: Route) -> Outbound:
        """Raises `Rejected` or `Refused`."""
        principal, holding = self.accepted(call)
        service_class = _class_of(call.request, principal)
        if route.is_form:
            body: Body = Form(call.request.headers.get("content-type", ""), holding.release_body)
        else:
            body = Body(holding.release_body)
        await self._uploads.receive(call, holding, body)
        # A document is many times its body's size, so none is kept while its request waits.
        if body.is_large:
            async with self._parsing:
                document = body.parse()
                await asyncio.sleep(0)  # Let the streams have a turn.
                outbound, prompt, previous = self._read(call, route, body, document, service_class)
                del document
        else:
            outbound, prompt, previous = self._read(call, route, body, body.parse(), service_class)
        request = outbound.ticket.request
        tokenizers = self._tokenizers if route.takes_slot else None
        counting = tokenizers and tokenizers.count(
            self._fleet.meant_by(request.demand.model), request.demand, prompt
        )
        del prompt
        if counting:
            request = request._replace(demand=await counting)
        if previous is not None:
            request = request._replace(only_replica=await self._stored.home_of(previous, principal))
        if request is not outbound.ticket.request:
            outbound.ticket = Ticket(request)
        return outbound

    async def prepare_stored(self, call: Call, route: Route) -> Outbound:
        """As `prepare`, for a path that names a response. No body is read or sent on."""
        principal, holding = self.accepted(call)
        path = call.request.path
        home = await self._stored.home_of(key_of(*RESPONSE_ID.findall(path)), principal)
        request = Request(call.id, principal, Demand(None, 0, False), only_replica=home)
        return self._outbound(call, route, path, request, Body(), holding, None)

    def _read(
        self, call: Call, route: Route, body: Body, document: Json, service_class: ServiceClass
    ) -> tuple[Outbound, Prompt, str | None]:
        """Take all that is needed from the document. The last is the response that it builds on."""
        principal, holding = self.accepted(call)
        if route.has_background and is_on(document.get("background")):
            message = "`background` is not served: its work would outlive its slot."
            raise Rejected(Fault.UNSUPPORTED, message)
        demand, prompt = measure(route, document, body)
        if principal.models is not None:
            _check_adapters(document.get("lora_path"), principal.models)
        if prompt.names_media and self._principals:
            scope_media_names(body, route, principal.name)
        drop_steering(body, document)
        if body.size > demand.body_bytes and not holding.try_hold_body(body.size):
            raise no_room()
        session = session_name(call.request.headers, document)
        request = Request(call.id, principal, demand, service_class, None, session)
        ask = usage_ask(document, route)
        outbound = self._outbound(call, route, route.path, request, body, holding, ask)
        return outbound, prompt, previous_key(document) if route.is_stored else None

    def _outbound(
        self,
        call: Call,
        route: Route,
        path: str,
        request: Request,
        body: Body,
        holding: Holding,
        ask: UsageAsk | None,
    ) -> Outbound:
        _, mark, query = call.request.target.partition("?")
        return Outbound(
            route,
            Ticket(request),
            call.request.method,
            path,
            mark + query,
            self._headers_for_replica(call),
            body,
            holding,
            self._principals is not None,
            ask,
        )

    def _identify(self, request: HttpRequest) -> Principal:
        try:
            return self._principals.identify(request.headers) if self._principals else ANONYMOUS
        except Unidentified as error:
            raise Rejected(Fault.UNKNOWN_KEY, str(error)) from None

    def _headers_for_replica(self, call: Call) -> bytes:
        withheld, added = _NOTHING, b""
        if self._principals:
            identity = self._principals.trusted_header
            withheld = CREDENTIALS | {identity.encode()} if identity else CREDENTIALS
        if call.trace:
            withheld |= {b"traceparent"}
            added = b"traceparent: %b\r\n" % call.trace.traceparent.encode()
        return to_replica(call.request.raw_headers, withheld) + added


def _class_of(request: HttpRequest, principal: Principal) -> ServiceClass:
    """A caller may lower its class, and never raise it."""
    asked = request.headers.get("x-kneegate-class", "").lower()
    if asked == "batch":
        return ServiceClass.BATCH
    if asked and asked != "interactive":
        raise Rejected(Fault.MALFORMED, "x-kneegate-class must be `interactive` or `batch`.")
    return principal.service_class


def _check_adapters(paths: object, allowed: frozenset[str]) -> None:
    """SGLang picks an adapter by `lora_path`, whatever `model` says."""
    for path in paths if isinstance(paths, list) else [paths]:
        if path and str(path) not in allowed:
            raise Refused(Reason.UNKNOWN_MODEL, "No such adapter is served to you.")
