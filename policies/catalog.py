"""Which model takes a request, whatever name its caller gave."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from policies.model import Model
from policies.names import Names
from policies.principal import Principal
from policies.refusal import Reason, Refused
from policies.replica import Replica
from policies.ticket import Ticket

_MOST_GUESSES = 4096


class Choice(NamedTuple):
    """The model that takes a request. The other two are as on a `Ticket`."""

    model: Model
    is_renamed: bool = False
    passed_over: tuple[str, ...] = ()


class Catalog:
    def __init__(self, unknown_model: Model) -> None:
        self.models: dict[str, Model] = {}
        self.unknown_model = unknown_model  # One that a loading replica may serve.
        self.names = Names({})
        self._own_names: dict[str | None, Choice] = {}  # Of the models that are serving.
        self._base_model: Model | None = None  # Set while there is just one.
        self._is_all_listed = False  # Every replica has said what it serves.
        self._guessed: set[int] = set()  # Hashes of the names that were left to the engine.

    def meant_by(self, name: str | None) -> str | None:
        """Return the model that an alias stands for, or else the name itself.

        A name that a replica lists is never an alias, and one that was listed fits no wildcard.
        """
        if not name:
            return self._base_model.name if self._base_model else None
        if model := self.models.get(name):
            return name if model.replicas else self.names.exact.get(name, name)
        return self.names.exact.get(name) or self.names.matching(name) or name

    def model_for(self, name: str | None, principal: Principal) -> Model:
        return self.choose(name, principal).model

    def choose_for(self, ticket: Ticket) -> Choice:
        request = ticket.request
        choice = self._own_names.get(request.demand.model)
        if choice and request.principal.models is None and not ticket.passed_over:
            return choice
        return self.choose(request.demand.model, request.principal, ticket, ticket.passed_over)

    def choose(
        self,
        asked: str | None,
        principal: Principal,
        ticket: Ticket | None = None,
        passed_over: tuple[str, ...] = (),
    ) -> Choice:
        """Return the model for a caller's name, or its fallback if it is down. Raises `Refused`."""
        name, allowed = self.meant_by(asked), principal.models
        if not name:
            if self.models:
                raise Refused(Reason.MODEL_REQUIRED, "Several models are served here: name one.")
            return Choice(self.unknown_model)
        if allowed is not None and name not in allowed and asked not in allowed:
            raise _unknown()
        model = self.models.get(name)
        if (passed_over or not (model and model.serving)) and (
            stand_in := self._stand_in(name, principal, ticket, passed_over)
        ):
            return stand_in
        if model:
            return Choice(model, is_renamed=bool(asked) and name != asked)
        if base_model := self._guess(name, allowed):
            return Choice(base_model)
        if self.models and self._is_all_listed:
            raise _unknown()
        return Choice(self.unknown_model)

    def passing_over(self, ticket: Ticket) -> tuple[str, ...]:
        """Return the models that a refused request would leave behind, if another can take it."""
        passed_over = (*ticket.passed_over, ticket.model)
        with suppress(Refused):
            request = ticket.request
            choice = self.choose(request.demand.model, request.principal, ticket, passed_over)
            return choice.passed_over
        return ()

    def _stand_in(
        self, name: str, principal: Principal, ticket: Ticket | None, passed_over: tuple[str, ...]
    ) -> Choice | None:
        if ticket and ticket.request.only_replica:
            return None
        chain = tuple(self.names.chain(name))
        for at, each in enumerate(chain[1:], start=1):
            model = self.models.get(each)
            if (
                model
                and model.serving
                and each not in passed_over
                and (principal.models is None or each in principal.models)
                and (ticket is None or model.can_hold(ticket))
            ):
                return Choice(model, True, chain[:at])
        return None

    def _guess(self, name: str, allowed: frozenset[str] | None) -> Model | None:
        """Leave an unlisted name to the engine of the one base model: some take any name.

        While a replica has yet to list its models, a name not seen before may be one of those.
        """
        model = self._base_model
        if not model or name in self.names.declared or (allowed and model.name not in allowed):
            return None
        if self._is_all_listed:
            if len(self._guessed) >= _MOST_GUESSES:
                self._guessed.clear()
            self._guessed.add(hash(name))
        return model if hash(name) in self._guessed else None

    def _take_stock(self, replicas: Collection[Replica]) -> None:
        self._own_names = {name: Choice(each) for name, each in self.models.items() if each.serving}
        self._is_all_listed = all(each.info.models for each in replicas)
        # An engine lists its base model first, and takes that where a request names none.
        bases = {each.info.models[0] for each in replicas if each.info.models}
        bases = bases or set(self.models)
        self._base_model = self.models[bases.pop()] if len(bases) == 1 else None


def _unknown() -> Refused:
    return Refused(Reason.UNKNOWN_MODEL, "No such model is served to you: see /v1/models.")
