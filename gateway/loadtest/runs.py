"""A run, and the directory that keeps it."""

import platform
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import orjson

from gateway.errors import UsageError
from gateway.loadtest.records import EngineSample, Outcome, Record, Targets
from gateway.loadtest.summary import Summary, summarize

FORMAT = 1
ABOUT_FILE = "run.json"
RECORDS_FILE = "records.jsonl"
ENGINES_FILE = "engines.jsonl"
SUMMARY_FILE = "summary.json"


@dataclass(frozen=True, slots=True)
class About:
    """What was run, and with what."""

    name: str
    schedule_sha256: str
    simulated: bool
    settings: dict[str, Any]
    started_at: str = field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}")
    versions: dict[str, str] = field(
        default_factory=lambda: {
            "kneegate": version("kneegate"),
            "aiohttp": version("aiohttp"),
            "python": platform.python_version(),
            "platform": platform.platform(),
        }
    )


@dataclass(frozen=True)
class Run:
    """What was observed. `window_s` is the time in which requests were due, if it is fixed."""

    records: list[Record]
    samples: list[EngineSample]
    targets: Targets
    duration_s: float
    window_s: float | None
    interrupted: bool = False

    @cached_property
    def summary(self) -> Summary:
        window_s = min(self.window_s or self.duration_s, self.duration_s)
        return summarize(self.records, self.targets, self.duration_s, window_s, self.samples)


def json_line(item: Record | EngineSample) -> bytes:
    return orjson.dumps(item, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_NON_STR_KEYS)


def make_room(directory: Path) -> None:
    """Create the directory. An earlier run in it moves to a folder `earlier-N` inside."""
    directory.mkdir(parents=True, exist_ok=True)
    names = (ABOUT_FILE, RECORDS_FILE, ENGINES_FILE, SUMMARY_FILE)
    if earlier := [name for name in names if (directory / name).exists()]:
        aside = next(path for n in count(1) if not (path := directory / f"earlier-{n}").exists())
        aside.mkdir()
        for name in earlier:
            (directory / name).rename(aside / name)


def write_observations(directory: Path, about: About, run: Run) -> None:
    _replace(directory / RECORDS_FILE, map(json_line, run.records))
    _replace(directory / ENGINES_FILE, map(json_line, run.samples))
    _replace_json(
        directory / ABOUT_FILE,
        {
            "format": FORMAT,
            **asdict(about),
            "targets": run.targets,
            "duration_s": run.duration_s,
            "window_s": run.window_s,
            "interrupted": run.interrupted,
        },
    )


def write_run(directory: Path, about: About, run: Run) -> None:
    write_observations(directory, about, run)
    figures = asdict(run.summary)
    total = figures.pop("total")
    _replace_json(
        directory / SUMMARY_FILE,
        {
            "outcomes": total.pop("outcomes"),
            **total,
            **figures,
            "interrupted": run.interrupted,
            **asdict(about),
        },
    )


def _replace_json(path: Path, document: dict[str, Any]) -> None:
    _replace(path, [orjson.dumps(document, option=orjson.OPT_INDENT_2), b"\n"])


def _replace(path: Path, chunks: Iterable[bytes]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.writelines(chunks)
    partial.replace(path)


def read_run(directory: Path) -> tuple[About, Run]:
    """Read a run, even one that was killed: a request's last line in the records counts."""
    with _reading(directory / ABOUT_FILE) as path:
        stored = orjson.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise UsageError(f"{path}: written by a later kneegate; upgrade to read it")
        about = About(**{name: stored[name] for name in About.__slots__})
        targets = Targets(**stored["targets"])
        duration_s, window_s, interrupted = (
            stored[name] for name in ("duration_s", "window_s", "interrupted")
        )
    with _reading(directory / RECORDS_FILE) as path:
        records = {fields["id"]: _record(fields) for fields in _json_lines(path)}
        last_seen_s = max(r.ended_s or r.dispatched_s or 0.0 for r in records.values())
    with _reading(directory / ENGINES_FILE) as path:
        samples = [EngineSample(**fields) for fields in _json_lines(path)]
    duration_s = duration_s or last_seen_s
    return about, Run(list(records.values()), samples, targets, duration_s, window_s, interrupted)


def _record(fields: dict[str, Any]) -> Record:
    record = Record(**fields)
    record.outcome = Outcome(record.outcome)
    gaps_ms = fields["gaps_ms"]
    record.gaps_ms = defaultdict(int, zip(map(int, gaps_ms), gaps_ms.values(), strict=True))
    return record


def _json_lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, start=1):
            try:
                yield orjson.loads(line)
            except orjson.JSONDecodeError as error:
                # Only a kill leaves a last line without its end.
                if line.strip() and line.endswith("\n"):
                    raise UsageError(f"{path}, line {number}: {error.msg}") from None


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(f"{path}: not as `load` or `replay` wrote it ({error!r})") from None
