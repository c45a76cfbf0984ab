"""A request's latency targets, and the one definition of meeting them."""

from typing import NamedTuple, Self


class Targets(NamedTuple):
    """None is no target."""

    ttft_s: float | None = None
    tpot_s: float | None = None
    itl_s: float | None = None

    def over(self, others: Self) -> "Targets":
        """Return these targets, with the others' where these set none."""
        return Targets(*(own or other for own, other in zip(self, others, strict=True)))


NO_TARGETS = Targets()
