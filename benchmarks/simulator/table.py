"""Simulated figures beside published ones."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Row:
    figure: str
    published: float
    simulated: float
    within: float | None = None
    """The error allowed, as a share. A row without one is shown for its direction."""
    fitted: bool = False

    @property
    def error(self) -> float:
        return self.simulated / self.published - 1 if self.published else self.simulated

    @property
    def missed(self) -> bool:
        return self.within is not None and abs(self.error) > self.within


def markdown(rows: Iterable[Row], reference: str = "Published") -> str:
    lines = [f"| Figure | {reference} | Simulated | Error | Allowed | Fitted |", "|---" * 6 + "|"]
    for row in rows:
        allowed = "" if row.within is None else f"{row.within:.0%}{' MISSED' * row.missed}"
        lines.append(
            f"| {row.figure} | {_figure(row.published)} | {_figure(row.simulated)} "
            f"| {row.error:+.1%} | {allowed} | {'yes' if row.fitted else 'no'} |"
        )
    return "\n".join(lines)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
