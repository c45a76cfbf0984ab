"""Responses that a replica keeps, so that a follow-up goes there, and only from their owner."""

from collections import OrderedDict
from typing import Any

from gateway.proxy.body import Json
from gateway.proxy.errors import Fault, Rejected
from policies.principal import ANONYMOUS, Principal
from policies.ticket import Ticket

_MOST_REMEMBERED = 100_000


class StoredResponses:
    def __init__(self) -> None:
        self._homes: OrderedDict[str, tuple[str, str]] = OrderedDict()

    def remember(self, response: Any, ticket: Ticket, replica: str) -> None:
        if isinstance(response, dict):
            response = response.get("response", response)
        if isinstance(response, dict) and isinstance(id := response.get("id"), str):
            self._homes[id] = ticket.principal.name, replica
            if len(self._homes) > _MOST_REMEMBERED:
                self._homes.popitem(last=False)

    def home_of_previous(self, document: Json, principal: Principal) -> str | None:
        """Return the replica that holds what this request builds on, if it builds on anything."""
        previous = document.get("previous_response_id")
        if previous is None:
            return None
        owner, replica = self._homes.get(str(previous), (None, None))
        if owner != principal.name and principal is not ANONYMOUS:
            raise Rejected(Fault.UNKNOWN_RESPONSE, "You have no response with that id.")
        return replica
