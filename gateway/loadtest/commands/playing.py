"""What `load` and `replay` have in common: their flags, repetitions and output."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gateway.loadtest import runs
from gateway.loadtest.commands import options
from gateway.loadtest.comparison import Comparison, as_text
from gateway.loadtest.records import Targets
from gateway.loadtest.trial import Terms

INTERRUPTED_STATUS = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("schedule", type=Path, help="a file from `kneegate schedule`, or a trace")
    add("--out", type=Path, required=True, metavar="DIR", help="where to keep the run")
    add("--name", help="what reports call the run (default: the name of DIR)")
    add(
        "--cutoff",
        type=options.positive_seconds,
        metavar="SECONDS",
        help="stop observing this long after the start (default: when every request has ended)",
    )
    add(
        "--timeout",
        type=options.positive_seconds,
        metavar="TIME",
        help="a client gives up this long after dispatch (default: never)",
    )
    add(
        "--repeat",
        type=options.whole(1000),
        default=1,
        metavar="N",
        help="play N times, into DIR/1, DIR/2 and so on",
    )


def terms(arguments: argparse.Namespace, targets: Targets | None = None) -> Terms:
    return Terms(options.targets(arguments, targets), arguments.cutoff, arguments.timeout)


def repetitions(
    arguments: argparse.Namespace, schedule_sha256: str, simulated: bool, **settings: object
) -> Iterator[tuple[Path, runs.About]]:
    """Yield a directory that is ready for each repetition, and what to record of it."""
    name = arguments.name or arguments.out.resolve().name
    settings |= {"cutoff_s": arguments.cutoff, "timeout_s": arguments.timeout}
    for number in range(1, arguments.repeat + 1):
        directory, about = arguments.out, runs.About(name, schedule_sha256, simulated, {**settings})
        with options.writing(directory):
            runs.make_room(directory)
            if arguments.repeat > 1:
                directory, about = directory / str(number), replace(about, name=f"{name} #{number}")
                runs.make_room(directory)
        yield directory, about


def keep(directory: Path, about: runs.About, run: runs.Run) -> None:
    with options.writing(directory):
        runs.write_run(directory, about, run)
    print(as_text(Comparison(f"Run in {directory}", {about.name: run}, {about.name: about})))
