"""Tells other gateways of sessions, so that a turn may come through any of them."""

import json
from array import array
from base64 import b64decode, b64encode
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from policies.claims import Counters
from policies.fleet import Fleet
from policies.kv.context import Context
from policies.model import Model
from policies.sessions.keeper import Sessions
from policies.sessions.session import Phase, Session
from policies.sessions.table import REMEMBERED_S

_KEY = "session-1:"  # A note of another form would have another key.
_MOST_EARLY = 16_384
_TOLD_AS_IS = (
    "shared_blocks",
    "weight",
    "prompt_bytes",
    "prompt_tokens",
    "turns",
    "called_tool",
    "is_open",
    "replica",
    "reread_s",
    "is_entitled",
    "gives_way",
)


class _Note(NamedTuple):
    """Its times are the fleet's."""

    model: str
    at: float
    token_s: float
    scope: int
    is_named: bool
    holder: tuple[str, bool]
    landmarks: Sequence[int]
    phase: int
    since: float
    context: tuple[str, float, int, float] | None
    rest: Sequence[object]


class Notes:
    def __init__(self, counters: Counters, fleet: Fleet) -> None:
        self._counters, self._fleet = counters, fleet
        self._early: dict[str, str] = {}  # Of models that no replica has yet been seen to serve.
        counters.bulletin.listen(self._hear)

    def follow_fleet(self) -> None:
        if self._counters.bulletin.is_shared:
            for model in self._fleet.models.values():
                model.sessions.on_change = partial(self._tell, model)
            early, self._early = self._early, {}
            for key, value in early.items():
                self._hear(key, value)

    def _tell(self, model: Model, session: Session, now: float) -> None:
        epoch_s, context, cached = self._counters.epoch_s, session.context, None
        if context and session.phase in (Phase.RUNNING, Phase.PAUSED):
            prefix = b64encode(array("I", context.prefix)).decode()
            cached = prefix, context.tokens_per_byte, context.prompt_tokens, context.end_tokens
        note = _Note(
            model.name,
            epoch_s + now,
            model.sessions.token_s,
            session.scope,
            model.sessions.table.is_named(session),
            session.holder,
            session.landmarks,
            session.phase,
            epoch_s + session.since,
            cached,
            [getattr(session, field) for field in _TOLD_AS_IS],
        )
        self._counters.bulletin.post(_KEY + session.id, json.dumps(note), REMEMBERED_S, now)

    def _hear(self, key: str, value: str) -> None:
        if not key.startswith(_KEY):
            return
        note = _Note(*json.loads(value))
        model, told = (
            self._fleet.models.get(note.model),
            dict(zip(_TOLD_AS_IS, note.rest, strict=True)),
        )
        if not model or (note.context and told["replica"] not in self._fleet.replicas):
            self._early.pop(key, None)
            if len(self._early) < _MOST_EARLY:
                self._early[key] = value
            return
        self._early.pop(key, None)
        id = key.removeprefix(_KEY)
        session = model.sessions.table.by_id.get(id) or Session(id, note.scope)
        if session.is_here:
            session.gives_way |= bool(told["gives_way"]) and session.phase is not Phase.COLD
        elif (note.phase, told["turns"]) == (session.phase, session.turns) and note.context:
            session.gives_way = bool(told["gives_way"])  # Nothing else is new.
        else:
            self._take(model.sessions, session, note, told)
        if session.gives_way:
            session.set_worth(0)

    def _take(
        self, sessions: Sessions, session: Session, note: _Note, told: dict[str, object]
    ) -> None:
        now, since = note.at - self._counters.epoch_s, note.since - self._counters.epoch_s
        earlier = session.context if session.replica == told["replica"] else None
        if session.context and (replica := self._fleet.replicas.get(session.replica or "")):
            replica.cache.hear_end(session.context)
        sessions.resume(session, since)
        sessions.line.places.pop(session, None)
        for field, value in told.items():
            setattr(session, field, value)
        session.holder = note.holder[0], note.holder[1]
        sessions.table.mark(session, tuple(note.landmarks))
        sessions.table.touch(session, now)
        if note.is_named:
            sessions.rename(session)
        if note.token_s and not sessions.reads_s.seen:
            sessions.reads_s.add(note.token_s)
        if note.context and session.replica:
            prefix, per_byte, prompt_tokens, end_tokens = note.context
            session.set_worth(0)
            blocks = array("I", b64decode(prefix))
            session.context = Context(blocks, per_byte, prompt_tokens, end_tokens)
            cache = self._fleet.replicas[session.replica].cache
            cache.hear_start(session.context, earlier, now)
            if note.phase == Phase.PAUSED:
                cache.hear_end(session.context)
            sessions.residents.cached[session] = None
            if session.reread_s:
                sessions.line.note_read(session.replica, session.reread_s, now)
        if note.phase == Phase.PAUSED:
            sessions.pause(session, since)
        session.phase = Phase(note.phase)
        if session.phase is Phase.COLD:
            sessions.line.places[session] = None
            session.set_worth(0)
