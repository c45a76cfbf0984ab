"""The sessions that hold room in a cache: what their contexts are worth, and whose they are."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from policies.replica import Replica
from policies.sessions.pauses import Pauses, band
from policies.sessions.session import Holder, Kind, Phase, Session


class Residents:
    """A resident runs, or has its context whole and is more likely to return than not."""

    def __init__(self) -> None:
        self.cached: dict[Session, None] = {}  # Each survey drops those that are no longer.
        self.sessions: list[Session] = []
        self.tokens = 0.0
        self._shares = defaultdict[Holder, float](float)  # Tokens for each unit of weight.

    def survey(
        self,
        pauses: Mapping[Kind, Pauses],
        token_s: float,
        serving: Sequence[Replica],
        now: float,
    ) -> None:
        self.cached = {each: None for each in self.cached if each.is_whole and not each.is_over}
        self.sessions, self._shares = [], defaultdict(float)
        tokens = dict.fromkeys((replica.name for replica in serving), 0.0)
        for session in self.cached:
            # One whose turn is not yet answered is worth as much as at the start of a pause.
            is_due = session.is_here or (session.context is not None and session.context.is_running)
            at = 0 if is_due else band(now - session.seen_at)
            session.set_worth((alike := pauses[session.kind]).densities[at] * token_s)
            if session.context and session.replica in tokens and alike.chances[at] > 1 / 2:
                self.sessions.append(session)
                tokens[session.replica] += session.context.tokens
                self._shares[session.holder] += session.context.tokens / session.weight
        for replica in serving:
            replica.cache.resident_tokens = tokens[replica.name]
        self.tokens = sum(tokens.values())

    def claim(self, session: Session) -> None:
        """Count a session that is about to have room."""
        self._shares[session.holder] += session.prompt_tokens / session.weight

    def who_gives_way_to(self, session: Session) -> Session | None:
        """Return the longest idle of the holder with most, if that would still have more."""
        shares, tokens = self._shares, session.prompt_tokens
        most = max(shares, key=shares.__getitem__, default=session.holder)
        theirs = [each for each in self.sessions if each.holder == most and each.is_whole]
        if not theirs or most == session.holder:
            return None
        idlest = min(theirs, key=lambda each: (each.phase is not Phase.PAUSED, each.since))
        left = shares[most] - idlest.prompt_tokens / idlest.weight
        if left < shares[session.holder] + tokens / session.weight:
            return None
        shares[most] = left
        self.claim(session)
        return idlest
