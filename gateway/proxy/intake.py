"""From a request on the wire to one that is identified, sized and fit for a replica."""

import asyncio

from aiohttp import web

from gateway.principals import Principals, Unidentified
from gateway.proxy.call import Call
from gateway.proxy.editing import drop_steering, scope_media_names, usage_ask
from gateway.proxy.errors import Fault, Rejected
from gateway.proxy.headers import CREDENTIALS, to_replica
from gateway.proxy.outbound import Outbound
from gateway.proxy.routes import RESPONSES, Route
from gateway.proxy.sizing import is_on, measure
from gateway.proxy.stored import StoredResponses
from gateway.proxy.tokenizer import Tokenizers
from gateway.proxy.uploads import Uploads
from gateway.settings import Settings
from policies.principal import ANONYMOUS, Principal, ServiceClass
from policies.refusal import Reason, Refused
from policies.ticket import Ticket

_NOTHING: frozenset[bytes] = frozenset()


class Intake:
    def __init__(
        self, settings: Settings, principals: Principals | None, stored: StoredResponses
    ) -> None:
        self._principals = principals
        self._stored = stored
        self._uploads = Uploads(settings)
        self._tokenizers = Tokenizers(settings.tokenizer) if settings.tokenizer else None

    def identify(self, call: Call) -> Principal:
        try:
            principals = self._principals
            call.principal = principals.identify(call.request.headers) if principals else ANONYMOUS
        except Unidentified as error:
            raise Rejected(Fault.UNKNOWN_KEY, str(error)) from None
        return call.principal

    async def prepare(self, call: Call, route: Route) -> Outbound:
        """Raises `Rejected` or `Refused`."""
        request = call.request
        principal = self.identify(call)
        service_class = _class_of(request, principal)
        body = await self._uploads.receive(request)
        document = body.parse()
        if body.is_large:
            await asyncio.sleep(0)  # Let the streams have a turn.
        demand, prompt = measure(route, document, body)
        if self._tokenizers:
            await self._tokenizers.count(demand, prompt)
        ticket = Ticket(call.id, principal, demand, service_class)
        if route is RESPONSES:
            if is_on(document.get("background")):
                message = "`background` is not served: its work would outlive its slot."
                raise Rejected(Fault.UNSUPPORTED, message)
            ticket.only_replica = await self._stored.home_of_previous(document, principal)
        if principal.models is not None:
            _check_adapters(document.get("lora_path"), principal.models)
        if prompt.names_media and self._principals:
            scope_media_names(body, principal.name)
        drop_steering(body, document)
        _, mark, query = request.raw_path.partition("?")
        return Outbound(
            route,
            ticket,
            route.path + mark + query,
            self._headers_for_replica(call),
            body,
            self._principals is not None,
            usage_ask(document, route),
        )

    def _headers_for_replica(self, call: Call) -> bytes:
        withheld, added = _NOTHING, b""
        if self._principals:
            identity = self._principals.trusted_header
            withheld = CREDENTIALS | {identity.encode()} if identity else CREDENTIALS
        if call.trace:
            withheld |= {b"traceparent"}
            added = b"traceparent: %b\r\n" % call.trace.traceparent.encode()
        return to_replica(call.request.raw_headers, withheld) + added


def _class_of(request: web.BaseRequest, principal: Principal) -> ServiceClass:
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
