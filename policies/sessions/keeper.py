"""Keeps one model's sessions on their replicas, and lets cold ones in as there is room."""

import math
from collections import defaultdict
from collections.abc import Callable
from hashlib import blake2b
from statistics import fmean
from typing import NamedTuple

from policies.config import Config
from policies.placement import Placement, eligible
from policies.recent import Recent
from policies.replica import Replica
from policies.sessions import tuning
from policies.sessions.line import ROUND_S, Line
from policies.sessions.pauses import Pauses
from policies.sessions.residents import Residents
from policies.sessions.room import best_room
from policies.sessions.session import Kind, Phase, Session
from policies.sessions.table import Table, scope_of
from policies.ticket import Ticket

_BATCH_WEIGHT = 1e-6  # Batch work gives way to any other.
_RECKON_EVERY_S = 4.0
_MEMORY = 0.95  # Of a running mean.


class SessionFigures(NamedTuple):
    resident: int
    waiting: int
    longest_wait_s: float  # Over a turn's retries.
    carried: int | None  # How many like the residents the caches hold.


class Sessions:
    def __init__(self, config: Config, placement: Placement) -> None:
        self.config = config
        self.table = Table()
        self.line = Line()
        self.residents = Residents()
        self.reads_s = Recent([0.0], most=32)  # For a token of a prompt that was not cached.
        self.on_change: Callable[[Session, float], None] = lambda session, now: None
        self.matter = False
        """Whether a usual context is worth its room. Until then, sessions are only watched."""
        self._placement = placement
        self._pauses = defaultdict[Kind, Pauses](Pauses)
        self._in_flight = self._token_density = 0.0  # Means: on a replica, and of returning turns.
        self._running_worth = 0.0
        self._round_at = self._reckon_at = -math.inf

    @property
    def token_s(self) -> float:
        """A low quantile, since a first token is often late for other reasons."""
        return self.reads_s.quantile(0.1)

    def figures(self, now: float) -> SessionFigures | None:
        if not self._token_density:
            return None
        residents, serving = self.residents, self._placement.serving
        tokens = sum(each.cache.capacity_tokens for each in serving if each.cache.pool_tokens)
        fit = (1 - tuning.HEADROOM) * tokens / (residents.tokens or math.inf)
        count, line = len(residents.sessions), self.line.places
        longest_wait_s = now - min([session.since for session in line], default=now)
        return SessionFigures(count, len(line), longest_wait_s, int(fit * count) or None)

    # A request's events.

    def arrive(self, ticket: Ticket, now: float) -> None:
        request, demand = ticket.request, ticket.request.demand
        if ticket.size.prompt_tokens < tuning.LEAST_TOKENS or not demand.prefix:
            return
        session = self.table.find(request, scope := scope_of(request))
        if session is None:
            # It is logged, so it must tell nothing of the prompt.
            id = blake2b(f"{request.id} {now}".encode(), digest_size=8).hexdigest()
            session = Session(id, scope, self._placement.known_blocks(ticket), since=now)
        elif session.phase in (Phase.PAUSED, Phase.RUNNING):
            self.resume(session, now)
        if request.session_name:
            self.rename(session)
        if session.number is None or self.config.is_strict:
            session.number = ticket.number
        ticket.session, ticket.number, ticket.is_return = session, session.number, session.turns > 0
        session.holder = request.principal.name, request.is_batch
        session.weight = request.principal.weight * (_BATCH_WEIGHT if request.is_batch else 1)
        session.prompt_bytes, session.prompt_tokens = demand.prefix_bytes, ticket.size.prompt_tokens
        session.is_open, session.is_here, session.home = True, True, None
        self.table.note(session, demand.prefix)
        self.table.touch(session, now)
        if session.phase is not Phase.COLD and self.keeps(ticket):
            self._place(ticket, session, now)
        if session.phase is Phase.COLD:
            self.line.places[session] = ticket
            self.on_change(session, now)

    def keeps(self, ticket: Ticket) -> bool:
        """Whether it is a turn of a session that matters, or is likelier than not to begin one."""
        if not (self.matter and ticket.session) or ticket.request.only_replica:
            return False
        if ticket.is_return or ticket.request.session_name or ticket.session.phase is Phase.COLD:
            return True
        firsts = [pauses for (is_first, _), pauses in self._pauses.items() if is_first]
        return sum([(each.chances[0] - 1 / 2) * each.count for each in firsts]) > 0

    def start(self, ticket: Ticket, replica: Replica, now: float) -> None:
        if session := ticket.session:
            self.line.places.pop(session, None)
            session.set_worth(0)
            session.phase, session.replica = Phase.RUNNING, replica.name
            session.context = replica.cache.contexts[ticket]
            self.residents.cached[session] = None
            if self.matter or ticket.is_return:
                self.on_change(session, now)

    def finish(self, ticket: Ticket, now: float) -> None:
        if not (session := ticket.session):
            return
        session.is_open = session.is_here = False
        self.table.touch(session, now)
        if ticket.was_answered and (used := ticket.charged):
            session.turns, session.called_tool = session.turns + 1, used.calls_tool
            self.pause(session, now)
            self._learn_reading(ticket, used.prompt_tokens, used.cached_tokens, now)
        elif session in self.line.places:
            self.line.places[session] = None
        else:
            session.phase = Phase.DUE
        self.on_change(session, now)

    # A session's events, here or on another gateway.

    def pause(self, session: Session, now: float) -> None:
        session.phase, session.since, session.reread_s = Phase.PAUSED, now, 0.0
        (pauses := self._pauses[session.kind]).begin(session, now)
        session.set_worth(pauses.densities[0] * self.token_s * session.is_whole)
        if session.turns > 1:
            density = session.prompt_tokens * pauses.densities[0]
            self._token_density = _mean(self._token_density or density, density)

    def resume(self, session: Session, now: float) -> None:
        if session.phase is Phase.PAUSED:
            self._pauses[session.kind].end(session, now, has_returned=True)
        session.phase, session.since, session.number, session.is_over = Phase.DUE, now, None, False

    def rename(self, session: Session) -> None:
        if (earlier := self.table.name(session)) and earlier.phase is Phase.PAUSED:
            earlier.is_over = True
            earlier.set_worth(0)

    # The time's.

    def review(self, now: float) -> list[Ticket]:
        """Call this about once a second or more. It returns the requests that have got room."""
        if now < self._round_at or not self.table.by_id:
            return []
        self._round_at, serving = now + 0.9 * ROUND_S, self._placement.serving
        if is_due := now >= self._reckon_at:
            self._reckon(now)
        self._in_flight = _mean(self._in_flight, fmean([each.in_flight for each in serving] or [0]))
        stake = self._token_density * self.token_s * (self._in_flight + 1)
        self.matter = (stake > 1 and not self.config.is_strict) or bool(self.line.places)
        if self.matter or (is_due and self._token_density):
            self._survey(now)
        return self._let_in(serving, now) if self.line.places and serving else []

    def _let_in(self, serving: list[Replica], now: float) -> list[Ticket]:
        tickets, max_wait_s = [], self.config.session_max_wait_s
        for session, ticket, room in self.line.let_in(
            serving, self.token_s, max_wait_s, now, self._running_worth
        ):
            del self.line.places[session]
            session.phase, session.is_entitled, session.gives_way = Phase.DUE, False, False
            session.home, session.home_until = room.replica.name, math.inf
            session.reread_s = room.new_tokens * self.token_s
            tickets.append(ticket)
        return tickets

    def _reckon(self, now: float) -> None:
        self._reckon_at = now + _RECKON_EVERY_S
        for session in self.table.forget(now):
            self.residents.cached.pop(session, None)
            session.set_worth(0)
            if session.phase is Phase.PAUSED:
                self._pauses[session.kind].end(session, now, has_returned=False)
                session.phase = Phase.DUE
        for pauses in self._pauses.values():
            pauses.reckon(now)
        densities = [pauses.densities[0] for pauses in self._pauses.values()]
        self._running_worth = self.token_s * max(densities, default=0)

    def _survey(self, now: float) -> None:
        self.residents.survey(self._pauses, self.token_s, self._placement.serving, now)
        for session in self.line.places:
            if session.is_entitled:
                self.residents.claim(session)

    def _place(self, ticket: Ticket, session: Session, now: float) -> None:
        serving = eligible(ticket, self._placement.serving)
        home = next((each for each in serving if each.name == session.replica), None)
        cached_tokens = home.cache.cached_tokens(ticket) if home and session.is_whole else 0
        if 2 * cached_tokens < session.prompt_tokens:
            home = self._find_room(ticket, session, serving, now)
        if home:
            # It moves once it has waited as long as a re-read would cost everyone that it stalls.
            patience_s = session.prompt_tokens * self.token_s * (self._in_flight + 1)
            session.home = home.name
            session.home_until = math.inf if self.line.places else now + patience_s

    def _find_room(
        self, ticket: Ticket, session: Session, serving: list[Replica], now: float
    ) -> Replica | None:
        """Return a replica with room, or else make the session cold."""
        ahead_tokens = self.line.tokens / (len(serving) or 1)
        room = best_room(ticket, session, serving, self._running_worth, ahead_tokens)
        if room and room.is_free:
            room.replica.cache.resident_tokens += room.new_tokens
            session.gives_way = False
            return room.replica
        if room:
            session.phase = Phase.COLD
            session.set_worth(0)
            if other := self.residents.who_gives_way_to(session):
                session.is_entitled = other.gives_way = True
                other.set_worth(0)
                self.on_change(other, now)
        return None

    def _learn_reading(self, ticket: Ticket, tokens: int, cached: int | None, now: float) -> None:
        read_tokens = tokens - (ticket.expected_cached_tokens if cached is None else cached)
        if 2 * read_tokens > tokens and ticket.admitted_at is not None:
            self.reads_s.add(((ticket.first_token_at or now) - ticket.admitted_at) / read_tokens)


def _mean(mean: float, sample: float) -> float:
    return _MEMORY * mean + (1 - _MEMORY) * sample
