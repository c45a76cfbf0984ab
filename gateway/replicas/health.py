"""Whether a replica is up. Load delays probes, so output counts for more than a late probe."""

from gateway.replicas.client import Trouble

MISSES_TO_FALL = 3


class Health:
    def __init__(self, interval_s: float) -> None:
        self.up = False
        self.misses = 0
        self._patience_s = (MISSES_TO_FALL - 1) * interval_s
        self._first_miss_at = 0.0

    def passed(self) -> None:
        self.up, self.misses = True, 0

    def missed(self, trouble: Trouble, last_output_at: float, now: float) -> None:
        worked_since = trouble is Trouble.SILENT and last_output_at > self._first_miss_at
        if not self.misses or worked_since:
            self.misses, self._first_miss_at = 0, now
        self.misses += 1
        # Failed requests bring probes forward, so the count alone could run out in an instant.
        lasting = self.misses >= MISSES_TO_FALL and now - self._first_miss_at >= self._patience_s
        if lasting or trouble is Trouble.CLOSED:
            self.up = False
