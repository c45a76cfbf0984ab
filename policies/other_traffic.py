"""Requests on a replica that the ledger does not hold: the engine's gauges count everybody's.

They come from callers who bypass the gateway, and from gateways that are out of touch.
"""

Gauges = tuple[int | None, int | None, float | None]


class OtherTraffic:
    def __init__(self) -> None:
        self.sequences = 0
        self._gauges: Gauges | None = None
        self._most_known = 0

    def note_known(self, sequences: int) -> None:
        if sequences > self._most_known:
            self._most_known = sequences

    def observe(self, gauges: Gauges, known_sequences: int) -> None:
        """Gauges were set at some time since they last changed, and may count what has ended."""
        if gauges != self._gauges:
            running, waiting, _ = self._gauges = gauges
            self.sequences = max(0, (running or 0) + (waiting or 0) - self._most_known)
            self._most_known = known_sequences
