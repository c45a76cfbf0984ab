"""The board as tables. Each figure is the median over the seeds."""

from collections.abc import Callable, Sequence
from math import inf
from statistics import median

from gateway.loadtest import terminal
from gateway.loadtest.comparison import seconds
from gateway.loadtest.rivals.families import CUT_OFF, NAMES, describe
from gateway.loadtest.scoreboard.board import (
    DEFAULTS,
    FLUID,
    HARM,
    MOST_LOAD,
    TARGETS,
    Cell,
    RowResult,
)
from gateway.loadtest.scoreboard.figures import Figures
from gateway.loadtest.scoreboard.rows import ROWS
from gateway.loadtest.scoreboard.verdict import GOALS, Check, Goal

Table = list[list[terminal.Cell]]

LABELS = {TARGETS: "kneegate, targets", DEFAULTS: "kneegate, defaults", HARM: "harm, told all"}
LOSS = "bold red"

_COLUMNS: dict[str, tuple[Callable[[Figures], float], Callable[[float], str]]] = {
    "on target": (lambda each: each.share, "{:.1%}".format),
    "a second": (lambda each: each.good_per_s, "{:.2f}".format),
    "tokens/s": (lambda each: each.output_tokens_per_s, "{:,.0f}".format),
    "worst tenth": (lambda each: each.worst_tenth.share, "{:.0%}".format),
    "its tokens/s": (lambda each: each.worst_tenth.output_tokens_per_s, "{:,.0f}".format),
    "longest wait": (lambda each: each.longest_wait_s, seconds),
    "retractions": (lambda each: each.retractions, "{:,.0f}".format),
}


def title(result: RowResult) -> str:
    row = ROWS[result.name]
    return (
        f"{result.name}: {row.title}. {row.replicas} × {row.profile_name}, {row.scheduler}; "
        f"{seconds(row.targets.ttft_s)} and {seconds(row.targets.tpot_s)}; 1× is {knee(result)}."
    )


def knee(result: RowResult) -> str:
    return f"{result.knee:g} " + ("users" if ROWS[result.name].closed_loop else "a second")


def goodput(cells: Sequence[Cell], who: str) -> float:
    return median(cell.figures[who].good_per_s for cell in cells)


def best_rival(cells: Sequence[Cell], *, cut_off: bool = True) -> str:
    names = [name for name in NAMES if cut_off or name != CUT_OFF]
    return max(names, key=lambda name: goodput(cells, name))


def row_table(result: RowResult, every_rival: bool = False) -> Table:
    """Where the cut-off is the best rival, the next best is shown too."""
    columns = dict(_COLUMNS)
    if any(each.batch_answered for cell in result.cells for each in cell.figures.values()):
        columns["batch answered"] = (lambda each: each.batch_answered, "{:,.0f}".format)
    table: Table = [["load", "", *columns, "setting, first seed"]]
    for load, cells in result.columns.items():
        best = dict.fromkeys((best_rival(cells), fair := best_rival(cells, cut_off=False)))
        for index, who in enumerate((*cells[0].ours, *(NAMES if every_rival else best))):
            texts = [
                show(median(read(cell.figures[who]) for cell in cells))
                for read, show in columns.values()
            ]
            setting = describe(cells[0].rivals[who].setting) if who in NAMES else ""
            loses = who == TARGETS and goodput(cells, who) < 0.99 * goodput(cells, fair)
            name = (LABELS.get(who, who), LOSS * loses)
            table.append(["" if index else f"{load:g}×", name, *texts, setting])
    return table


def overview(results: Sequence[RowResult]) -> Table:
    contenders = list(results[0].cells[0].ours)
    seeds = ", ".join(dict.fromkeys(str(cell.seed) for cell in results[0].cells))
    heading = f"% on target: {' / '.join(contenders)} / best rival (seeds: {seeds})"
    table: Table = [[heading, *(f"{load:g}×" for load in results[0].columns)]]
    for result in results:
        closed_loop = ROWS[result.name].closed_loop
        line: list[terminal.Cell] = [result.name + ", turns a second" * closed_loop]
        figure, digits = (goodput, 2) if closed_loop else (_percent_on_target, 0)
        for cells in result.columns.values():
            shown = [figure(cells, who) for who in contenders]
            shown.append(max(figure(cells, name) for name in NAMES))
            text = " / ".join(f"{each:.{digits}f}" for each in shown)
            line.append((text, LOSS * (shown[0] < 0.99 * shown[-1])))
        table.append(line)
    return table


def _percent_on_target(cells: Sequence[Cell], who: str) -> float:
    return median(100 * cell.figures[who].share for cell in cells)


def capacities(result: RowResult, goal: float) -> dict[str, float]:
    """Return each contender's, the best rivals' and the fluid limit, as multiples of the knee."""
    rates = result.capacities[goal]
    by_seed = {LABELS[who]: rates[who] for who in result.cells[0].ours}
    by_seed["best rival"] = list(map(max, *(rates[name] for name in NAMES)))
    by_seed["with no cut-off"] = list(map(max, *(rates[n] for n in NAMES if n != CUT_OFF)))
    by_seed[FLUID] = rates[FLUID]
    return {who: median(each) / result.knee for who, each in by_seed.items()}


def capacity_table(results: Sequence[RowResult]) -> Table:
    goals = list(results[0].capacities)
    names = list(capacities(results[0], goals[0]))
    table: Table = [["load at " + " / ".join(f"{goal:.0%}" for goal in goals), "1× is", *names]]
    for result in results:
        loads = [capacities(result, goal) for goal in goals]
        texts = [" / ".join(_load(each[name], name) for each in loads) for name in names]
        table.append([result.name, knee(result), *texts])
    return table


def _load(load: float, name: str) -> str:
    if not load:
        return "never"
    return f"over {MOST_LOAD:g}" if load >= MOST_LOAD and name != FLUID else f"{load:.2f}"


def verdict_table(checks: Sequence[Check]) -> Table:
    table: Table = [["figure", "goal", "met", "worst", "at"]]
    for goal in GOALS:
        if own := [check for check in checks if check.goal == goal]:
            worst = min(own, key=lambda check: check.margin)
            met = (f"{sum(check.met for check in own)} of {len(own)}", LOSS * (not worst.met))
            table.append([goal.title, _bounds(goal), met, f"{worst.value:.3g}", worst.where])
    return table


def misses(checks: Sequence[Check]) -> list[str]:
    lines = []
    for goal in GOALS:
        if missed := [check for check in checks if check.goal == goal and not check.met]:
            places = ", ".join(f"{check.where} {check.value:.3g}" for check in missed)
            lines.append(f"{goal.title} ({_bounds(goal)}): {places}")
    return lines


def _bounds(goal: Goal) -> str:
    if goal.most == inf:
        return f"≥ {goal.least:.3g}"
    return f"≤ {goal.most:.3g}" if goal.least == -inf else f"{goal.least:g} to {goal.most:g}"
