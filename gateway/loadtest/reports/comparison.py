"""Runs of one schedule side by side: which is best, and who pays for that."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from gateway.loadtest.records import Outcome
from gateway.loadtest.reports.wording import seconds
from gateway.loadtest.runs import About, Run
from gateway.loadtest.summary import Service, Summary

Grouping = Callable[[Summary], Mapping[str, Service]]

GROUPINGS: dict[str, Grouping] = {
    "principal": lambda summary: summary.by_principal,
    "class": lambda summary: summary.by_class,
    "prompt length": lambda summary: summary.by_prompt_length,
}

_MOST_GROUPS = 12
_NOTABLE_SHARE = 0.05


@dataclass(frozen=True, slots=True)
class Loss:
    """A group that has notably fewer requests on target in the best run than in another."""

    kind: str
    group: str
    other_run: str
    ours: Service
    theirs: Service

    @property
    def requests(self) -> int:
        return self.theirs.good - self.ours.good

    @property
    def share(self) -> float:
        return self.theirs.good_share - self.ours.good_share

    def __str__(self) -> str:
        return (
            f"{self.kind} {self.group} has {self.ours.good_share:.0%} on target, "
            f"where {self.other_run} gives it {self.theirs.good_share:.0%}"
        )


@dataclass(frozen=True, slots=True)
class Comparison:
    """Runs by their label, all of one schedule and judged by the same targets."""

    title: str
    runs: Mapping[str, Run]
    abouts: Mapping[str, About]

    @property
    def summaries(self) -> dict[str, Summary]:
        return {label: run.summary for label, run in self.runs.items()}

    @property
    def terms(self) -> str:
        summary = next(iter(self.summaries.values()))
        return (
            f"{summary.total.planned:,} requests. On target: completed, with first output within "
            f"{seconds(summary.targets.ttft_s)} of the planned arrival and at most "
            f"{seconds(summary.targets.tpot_s)} for each later token."
        )

    @property
    def full_title(self) -> str:
        simulated = [label for label, about in self.abouts.items() if about.simulated]
        if 0 < len(simulated) < len(self.abouts):
            return f"{self.title} (simulated: {', '.join(simulated)})"
        return self.title + " (simulated)" * bool(simulated)

    @property
    def kinds(self) -> list[str]:
        """The groupings that tell some requests from others."""
        return [kind for kind in GROUPINGS if len(self._services(kind)) > 1]

    @property
    def ranked(self) -> list[tuple[str, Summary]]:
        """The runs by their requests on target, the best first."""
        return sorted(self.summaries.items(), key=lambda pair: -pair[1].total.good)

    def losses(self, kind: str) -> list[Loss]:
        """Return who pays for the best run, first those who lose the most requests."""
        (_, best), *others = self.ranked
        losses = [
            Loss(kind, group, label, ours, GROUPINGS[kind](summary)[group])
            for label, summary in others
            for group, ours in GROUPINGS[kind](best).items()
        ]
        notable = (loss for loss in losses if loss.share >= _NOTABLE_SHARE)
        return sorted(notable, key=lambda loss: (-loss.requests, -loss.share))

    def groups(self, kind: str) -> dict[str, int]:
        """Return the groups to show in their own order, with how many requests are judged in each.

        Where there are too many, those who pay, the worst served and the largest take turns.
        """
        services = GROUPINGS[kind](self.ranked[0][1])
        losses = self.losses(kind)
        missing = {name: each for name, each in services.items() if each.good < each.judged}
        rankings = (
            [loss.group for loss in losses],
            [loss.group for loss in sorted(losses, key=lambda loss: -loss.share)],
            sorted(missing, key=lambda name: (missing[name].good_share, -missing[name].judged)),
            sorted(services, key=lambda name: -services[name].judged),
        )
        in_turn = dict.fromkeys(chain.from_iterable(zip_longest(*rankings)))
        shown = {*islice((name for name in in_turn if name is not None), _MOST_GROUPS)}
        return {
            name: each.judged for name, each in services.items() if name in shown and each.judged
        }

    def heading(self, kind: str) -> str:
        if (count := len(self._services(kind))) > _MOST_GROUPS:
            return f"{kind}: {_MOST_GROUPS} worst off or largest of {count:,}"
        return f"{kind} in tokens" if kind == "prompt length" else kind

    def _services(self, kind: str) -> Mapping[str, Service]:
        return GROUPINGS[kind](next(iter(self.summaries.values())))


def verdict(comparison: Comparison) -> list[str]:
    """Name the run with the most requests on target, and what that costs."""
    ranked = comparison.ranked
    (label, best), others = ranked[0], dict(ranked[1:])
    total = best.total
    score = f"{total.good:,} of {total.judged:,} on target ({total.good_share:.0%})"
    if not others:
        return [f"{label}: {score}."]
    if cut := [name for name, run in comparison.runs.items() if run.interrupted]:
        return [f"No winner: {cut[0]} was interrupted."]
    for flag, name in (("cutoff", "cutoff_s"), ("timeout", "timeout_s"), ("retries", "retries")):
        if len({about.settings.get(name) for about in comparison.abouts.values()}) > 1:
            return [f"No winner: the runs did not have the same --{flag}."]
    tied = [name for name, summary in others.items() if summary.total.good == total.good]
    if tied:
        return [f"A tie between {', '.join([label, *tied[:-1]])} and {tied[-1]}: {score}."]
    rest = ", ".join(f"{summary.total.good:,} for {name}" for name, summary in others.items())
    prices = [*_fewer_answers(best, others), *map(str, _worst_losses(comparison))]
    price = "; ".join(prices) or "no fewer answers, and no group notably worse off"
    return [f"Best: {label}, with {score}, against {rest}.", f"Its price: {price}."]


def _fewer_answers(best: Summary, others: Mapping[str, Summary]) -> Iterator[str]:
    def completed(summary: Summary) -> int:
        return summary.total.outcomes[Outcome.COMPLETED]

    fullest = max(others, key=lambda name: completed(others[name]))
    if (fewer := completed(others[fullest]) - completed(best)) > 0:
        rejected = best.total.outcomes[Outcome.REJECTED]
        yield f"{fewer:,} fewer answers than {fullest}, with {rejected:,} rejected"


def _worst_losses(comparison: Comparison) -> Iterator[Loss]:
    """Yield the principal who pays most, and a group of another kind if it pays more."""
    most = 0
    for kind in GROUPINGS:
        if (losses := comparison.losses(kind)) and losses[0].requests > most:
            most = losses[0].requests
            yield losses[0]
