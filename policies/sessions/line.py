"""Cold sessions, in the order in which they get room. A retry finds its place kept.

The first goes in when it would push out little. Else it goes at the last moment from which everyone
can still be read within the longest wait. Its context then evicts the longest idle, who joins the
line on returning.
"""

import math
from collections.abc import Iterator, Sequence

from policies.placement import eligible
from policies.replica import Replica
from policies.retry import LONGEST_HINT_S
from policies.sessions import tuning
from policies.sessions.room import Room, best_room
from policies.sessions.session import Phase, Session
from policies.ticket import Ticket

ROUND_S = 1.0  # How often the line is looked at.
_KEPT_S = 2 * LONGEST_HINT_S  # For a client to try again.


class Line:
    def __init__(self) -> None:
        self.places: dict[Session, Ticket | None] = {}  # With the request, if this gateway has it.
        self._starts_at: dict[Session, float] = {}  # As planned.
        self._reads: dict[str, tuple[float, float]] = {}  # Each replica's last: its end and length.

    @property
    def tokens(self) -> float:
        return sum([session.prompt_tokens for session in self.places])

    def retry_after_s(self, session: Session, max_age_s: float, now: float) -> float:
        """A client that obeys is waiting here again, well within its age, when its turn comes."""
        wait_s = self._starts_at.get(session, now) - now - max_age_s / 2
        return ROUND_S if session.is_entitled else min(LONGEST_HINT_S, max(ROUND_S, wait_s))

    def note_read(self, replica: str, read_s: float, now: float) -> None:
        ends_at, _ = self._reads.get(replica, (now, 0))
        self._reads[replica] = max(ends_at, now) + read_s, read_s

    def let_in(
        self,
        serving: Sequence[Replica],
        token_s: float,
        max_wait_s: float,
        now: float,
        running_worth: float,
    ) -> Iterator[tuple[Session, Ticket, Room]]:
        for session in [each for each in self.places if each.seen_at < now - _KEPT_S]:
            if not self.places[session]:
                del self.places[session]
                session.phase, session.is_open = Phase.DUE, False
        order = sorted(self.places, key=lambda s: (s.holder[1], not s.is_entitled, s.since))
        latest = self._plan(order, token_s, max_wait_s, len(serving), now)
        free = [replica for replica in serving if self._rest_s(replica, 0, now) < ROUND_S]
        for session in order:
            if session.is_open and not session.is_here:
                free = free[1:]  # Its own gateway is about to take one.
            elif (ticket := self.places[session]) and ticket.waiting:
                replicas = eligible(ticket, free)
                room = best_room(ticket, session, replicas, running_worth)
                if not (room and room.is_free):
                    rests = 1 / tuning.MOST_REREADING - 1
                    rested = [each for each in replicas if self._rest_s(each, rests, now) < ROUND_S]
                    rested *= latest[session] <= now
                    room = best_room(ticket, session, rested, running_worth)
                if room:
                    self.note_read(room.replica.name, room.new_tokens * token_s, now)
                    if self._rest_s(room.replica, 0, now) >= ROUND_S:
                        free.remove(room.replica)
                    yield session, ticket, room
                elif not ticket.is_confined:
                    return

    def _rest_s(self, replica: Replica, rests: float, now: float) -> float:
        """Return the time until its last read is over, and so many times as long has passed."""
        ends_at, read_s = self._reads.get(replica.name, (now, 0))
        return ends_at + rests * read_s - now

    def _plan(
        self, order: list[Session], token_s: float, max_wait_s: float, replicas: int, now: float
    ) -> dict[Session, float]:
        """Return the last moment at which each can start. Batch work has none."""
        pace_s = token_s / (tuning.MOST_REREADING * replicas)  # Of the line, for each token.
        latest, at = {}, math.inf
        for session in reversed(order):
            if not session.holder[1]:
                own_at = session.since + max_wait_s - session.prompt_tokens * token_s - ROUND_S
                at = min(own_at, at - session.prompt_tokens * pace_s)
            latest[session] = at
        self._starts_at, at = {}, now
        for session in order:
            at = self._starts_at[session] = max(at, latest[session])
            at += session.prompt_tokens * pace_s
        return latest
