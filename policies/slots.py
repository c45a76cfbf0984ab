"""An engine's own limit on running requests, where it does not say what that is."""

_READINGS = 3
# Some engines refresh their gauges seldom, so a limit earns belief by showing again.
_FIRST_BELIEVED_S, _LONGEST_BELIEVED_S = 10.0, 160.0


class Slots:
    """It shows as a lasting queue in the engine, behind the largest batch yet seen."""

    def __init__(self) -> None:
        self.count: int | None = None
        self._most_running = self._readings = 0
        self._believed_s = _FIRST_BELIEVED_S
        self._believed_until = 0.0

    def observe(self, running: int | None, waiting: int | None, now: float) -> None:
        if running and running > self._most_running:
            self.count, self._most_running, self._readings = None, running, 0
            self._believed_s = _FIRST_BELIEVED_S
        if self.count and now > self._believed_until:
            self.count = None
            self._believed_s = min(4 * self._believed_s, _LONGEST_BELIEVED_S)
        stuck = running and waiting and running == self._most_running
        self._readings = self._readings + 1 if stuck else 0
        if self._readings >= _READINGS:
            self.count, self._believed_until = running, now + self._believed_s
