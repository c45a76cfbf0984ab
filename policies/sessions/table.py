"""Recognises a session by its prompt: it goes on from text that only that session has sent."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from zlib import crc32

from policies.kv.prefix import BLOCK_ENDS
from policies.request import Demand, Request
from policies.sessions.session import Marks, Phase, Session

_MOST_SESSIONS = 16_384
REMEMBERED_S = 1800.0


def scope_of(request: Request) -> int:
    """Sessions of different principals, or with different names, are never taken for one."""
    return crc32(f"{request.session_name} {request.principal.name}".encode(errors="replace"))


class Table:
    def __init__(self) -> None:
        self.by_id: OrderedDict[str, Session] = OrderedDict()  # The last seen comes last.
        self._by_landmark: dict[int, Session] = {}
        self._by_name: dict[int, Session] = {}

    def find(self, request: Request, scope: int) -> Session | None:
        """Return the session of which this is the next turn, or the same turn sent again."""
        demand, landmarks = request.demand, self._by_landmark
        scoped = map(scope.__xor__, reversed(demand.prefix))
        if (landmark := next(filter(landmarks.__contains__, scoped), None)) is None:
            return None
        marks = (session := landmarks[landmark]).marks
        grown_bytes = demand.prefix_bytes - marks.prompt_bytes
        if session.phase is Phase.PAUSED:
            goes_on = grown_bytes > 0
        else:
            goes_on = grown_bytes >= 0 and landmark == marks.landmarks[0]
        if not session.is_here and (goes_on or request.session_name):
            return session
        # Another conversation has the text too, so it tells of neither.
        shared_blocks = demand.prefix.index(landmark ^ scope) + 1
        later = marks.landmarks[: marks.landmarks.index(landmark)]
        self.mark(session, Marks(scope, shared_blocks, marks.prompt_bytes, later))
        return None

    def name(self, session: Session) -> Session | None:
        """Make a session the one that its client's name stands for. Return any that it was."""
        scope = session.marks.scope
        earlier, self._by_name[scope] = self._by_name.get(scope), session
        return None if earlier is session else earlier

    def is_named(self, session: Session) -> bool:
        return self._by_name.get(session.marks.scope) is session

    def note(self, session: Session, demand: Demand) -> None:
        """Its landmarks are its last block and, in case its history is edited, one halfway."""
        scope, first, last = (
            session.marks.scope,
            session.marks.shared_blocks,
            len(demand.prefix) - 1,
        )
        indexes = []
        if first <= last:
            halfway = bisect_left(BLOCK_ENDS, (BLOCK_ENDS[first] + BLOCK_ENDS[last]) / 2)
            indexes = sorted({last, halfway}, reverse=True)
        landmarks = tuple([demand.prefix[index] ^ scope for index in indexes])
        self.mark(session, Marks(scope, first, demand.prefix_bytes, landmarks))

    def mark(self, session: Session, marks: Marks) -> None:
        self._unmark(session)
        session.marks = marks
        self._by_landmark.update(dict.fromkeys(marks.landmarks, session))

    def touch(self, session: Session, now: float) -> None:
        self.by_id[session.id], session.seen_at = session, now
        self.by_id.move_to_end(session.id)

    def forget(self, now: float) -> Iterator[Session]:
        """Yield those that were last seen too long ago, or that there is no room for."""
        while self.by_id:
            oldest = next(iter(self.by_id.values()))
            if len(self.by_id) <= _MOST_SESSIONS and oldest.seen_at > now - REMEMBERED_S:
                return
            del self.by_id[oldest.id]
            self._unmark(oldest)
            if self.is_named(oldest):
                del self._by_name[oldest.marks.scope]
            yield oldest

    def _unmark(self, session: Session) -> None:
        for landmark in session.marks.landmarks:
            if self._by_landmark.get(landmark) is session:
                del self._by_landmark[landmark]
