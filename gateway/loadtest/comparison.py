"""Runs of one schedule side by side: the tables, and the verdict in words."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gateway.loadtest.records import Outcome
from gateway.loadtest.runs import About, Run
from gateway.loadtest.summary import Engines, Service, Spread, Summary

Table = list[list[str]]
Grouping = Callable[[Summary], Mapping[str, Service]]

GROUPINGS: dict[str, Grouping] = {
    "principal": lambda summary: summary.by_principal,
    "class": lambda summary: summary.by_class,
    "prompt length": lambda summary: summary.by_prompt_length,
}
OUTCOME_NAMES = {outcome.value: outcome.value.replace("_", " ") for outcome in Outcome}

_MOST_GROUPS = 12
_NOTABLE_SHARE = 0.05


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

    def groups(self, kind: str) -> dict[str, int]:
        """Return the largest groups in their own order, with how many requests each has."""
        services = self._services(kind)
        largest = set(sorted(services, key=lambda name: -services[name].planned)[:_MOST_GROUPS])
        return {name: each.planned for name, each in services.items() if name in largest}

    def heading(self, kind: str) -> str:
        count = len(self._services(kind))
        return kind if count <= _MOST_GROUPS else f"{kind}, {_MOST_GROUPS} largest of {count:,}"

    def _services(self, kind: str) -> Mapping[str, Service]:
        return GROUPINGS[kind](next(iter(self.summaries.values())))


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    if value >= 0.9995:
        return f"{value:,.0f} s" if value >= 100 else f"{value:.3g} s"
    return f"{value * 1000:.3g} ms" if value >= 0.001 else f"{value * 1000:.1f} ms"


def verdict(comparison: Comparison) -> list[str]:
    """Name the run with the most requests on target, and what that costs."""
    ranked = sorted(comparison.summaries.items(), key=lambda pair: -pair[1].total.good)
    (label, best), others = ranked[0], dict(ranked[1:])
    total = best.total
    score = f"{total.good:,} of {total.planned:,} on target ({total.good_share:.0%})"
    if not others:
        return [f"{label}: {score}."]
    if cut := [name for name, run in comparison.runs.items() if run.interrupted]:
        return [f"No winner: {cut[0]} was interrupted."]
    for limit in ("cutoff", "timeout"):
        if len({about.settings.get(f"{limit}_s") for about in comparison.abouts.values()}) > 1:
            return [f"No winner: the runs did not have the same --{limit}."]
    tied = [name for name, summary in others.items() if summary.total.good == total.good]
    if tied:
        return [f"A tie between {' and '.join([label, *tied])}: {score}."]
    rest = ", ".join(f"{summary.total.good:,} for {name}" for name, summary in others.items())
    price = "; ".join(_prices(best, others)) or "no fewer answers, and no group notably worse off"
    return [f"Best: {label}, with {score}, against {rest}.", f"Its price: {price}."]


def _prices(best: Summary, others: Mapping[str, Summary]) -> list[str]:
    def completed(summary: Summary) -> int:
        return summary.total.outcomes[Outcome.COMPLETED]

    prices = []
    fullest = max(others, key=lambda name: completed(others[name]))
    if (fewer := completed(others[fullest]) - completed(best)) > 0:
        rejected = best.total.outcomes[Outcome.REJECTED]
        prices.append(f"{fewer:,} fewer answers than {fullest}, with {rejected:,} rejected")
    losses = [
        (
            theirs.good - ours.good,
            f"{kind} {group} has {ours.good_share:.0%} on target, "
            f"where {name} gives it {theirs.good_share:.0%}",
        )
        for kind, grouping in GROUPINGS.items()
        for name, summary in others.items()
        for group, ours in grouping(best).items()
        if (theirs := grouping(summary)[group]).good_share - ours.good_share >= _NOTABLE_SHARE
    ]
    if losses:
        prices.append(max(losses, key=lambda loss: loss[0])[1])
    return prices


def overall_table(comparison: Comparison) -> Table:
    """Return a column for each run."""
    columns = [_overall(run) for run in comparison.runs.values()]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    return [["", *comparison.runs], *(row for row in rows if set(row[1:]) != {"-"})]


def _overall(run: Run) -> dict[str, str]:
    summary = run.summary
    total, engines = summary.total, summary.engines
    return {
        "on target": f"{total.good:,} ({total.good_share:.0%})",
        "goodput, requests/s": f"{total.goodput_per_s:.2f}",
        **{name: f"{total.outcomes[key]:,}" for key, name in OUTCOME_NAMES.items()},
        "first output from schedule*": _percentiles(total.ttft_s),
        "first output from dispatch*": _percentiles(total.dispatch_ttft_s),
        "end from schedule*": _percentiles(total.latency_s),
        "time per token*": _percentiles(total.tpot_s),
        "gap between tokens*": _percentiles(total.gap_s),
        "generator lag*": _percentiles(total.lag_s),
        "output tokens/s": f"{summary.output_tokens_per_s:,.1f}",
        "fairness, 1 is even": "-" if summary.fairness is None else f"{summary.fairness:.2f}",
        "KV occupancy, mean / peak": "-"
        if engines.kv_usage_mean is None
        else f"{engines.kv_usage_mean:.0%} / {engines.kv_usage_max:.0%}",
        "retractions": "-" if engines.retractions is None else f"{engines.retractions:,.0f}",
        "cancelled left the engine": _cancellations(engines),
        "length of the run": seconds(run.duration_s) + ", interrupted" * run.interrupted,
    }


PERCENTILES_NOTE = (
    "* Median / P99 by nearest rank (sample count). Completed requests only; lag counts all sent."
)


def _percentiles(spread: Spread) -> str:
    return f"{seconds(spread.p50)} / {seconds(spread.p99)} ({spread.count:,})"


def _cancellations(engines: Engines) -> str:
    if not engines.cancelled:
        return "-"
    if engines.cancelled_left is None:
        return "unknown: no metrics"
    lingered = seconds(engines.lingered_s)
    return "yes" if engines.cancelled_left else f"NO: still there after {lingered}"


def group_table(comparison: Comparison, kind: str) -> Table:
    """Return a row for each group in each run."""
    grouping = GROUPINGS[kind]
    table = [
        [
            *(kind, "run", "on target", "goodput", *OUTCOME_NAMES.values()),
            *("first output*", "gap*", "KV share"),
        ]
    ]
    for group in comparison.groups(kind):
        for label, summary in comparison.summaries.items():
            service = grouping(summary)[group]
            table.append(
                [
                    *(group, label, f"{service.good_share:.0%}", f"{service.goodput_per_s:.2f}"),
                    *(f"{service.outcomes[key]:,}" for key in OUTCOME_NAMES),
                    *(_percentiles(service.ttft_s), _percentiles(service.gap_s)),
                    f"{service.kv_token_s / (summary.total.kv_token_s or 1):.0%}",
                ]
            )
    return table


def reasons(comparison: Comparison) -> list[str]:
    """Say for each run why requests went unanswered."""
    return [
        f"Unanswered in {label}: "
        + ", ".join(f"{count:,} {reason}" for reason, count in summary.total.reasons.items())
        for label, summary in comparison.summaries.items()
        if summary.total.reasons
    ]


def as_text(comparison: Comparison) -> str:
    lines = [
        comparison.full_title,
        comparison.terms,
        "",
        *aligned(overall_table(comparison)),
        PERCENTILES_NOTE,
        *_shares_text(comparison),
        "",
        *reasons(comparison),
        *verdict(comparison),
    ]
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _shares_text(comparison: Comparison) -> list[str]:
    lines = []
    for kind in comparison.kinds:
        table = [[f"on target by {comparison.heading(kind)}", *comparison.runs]]
        for group, planned in comparison.groups(kind).items():
            services = (GROUPINGS[kind](each)[group] for each in comparison.summaries.values())
            table.append([f"{group} ({planned:,})", *(f"{s.good_share:.0%}" for s in services)])
        lines += ["", *aligned(table)]
    return lines


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    """Return a table's lines, with the first column to the left and the rest to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return [
        "   ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
    ]
