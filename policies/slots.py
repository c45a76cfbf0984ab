"""An engine's own limit on running requests, where it does not say what that is."""

import math

_READINGS = 3
_FIRST_BELIEVED_S, _LONGEST_BELIEVED_S = 10.0, 160.0


class Slots:
    """It shows as a lasting queue in the engine, behind a batch that has stopped growing.

    A queue has other causes too, so the limit is tested again and again: it rises, faster with
    each reading, until the queue comes back.
    """

    def __init__(self) -> None:
        self.count: int | None = None
        self._stuck_at: list[int] = []  # The batch, at each of the latest readings with a queue.
        self._found = 0
        self._believed_s, self._believed_until = _FIRST_BELIEVED_S, 0.0

    def observe(self, running: int | None, waiting: int | None, now: float) -> None:
        self._stuck_at = [*self._stuck_at[1 - _READINGS :], running] if running and waiting else []
        batches = self._stuck_at
        is_testing = self.count and self.count > self._found
        if batches and is_testing and _are_alike(batches[-1], self._found):
            self._believe(self._found, min(4 * self._believed_s, _LONGEST_BELIEVED_S), now)
        elif len(batches) == _READINGS and _are_alike(min(batches), max(batches)):
            if _are_alike(max(batches), self._found):
                self._believe(max(*batches, self._found), self._believed_s, now)
            else:
                self._believe(max(batches), _FIRST_BELIEVED_S, now)
        elif self.count and (now > self._believed_until or (running or 0) > self.count):
            self.count += max(self.count - self._found, math.ceil(self._found / 16))
            if self.count > 4 * self._found:
                self.count = None

    def _believe(self, count: int, seconds: float, now: float) -> None:
        self.count = self._found = count
        self._believed_s, self._believed_until = seconds, now + seconds


def _are_alike(one: int, other: int) -> bool:
    """A reading may fall between one request's end and the next one's start."""
    return abs(one - other) <= other / 20
