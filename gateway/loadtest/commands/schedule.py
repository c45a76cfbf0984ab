"""`kneegate schedule`: freeze arrivals into a file."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median_low

from gateway.errors import UsageError
from gateway.loadtest import workloads
from gateway.loadtest.commands.options import positive, positive_seconds, seconds, whole, writing
from gateway.loadtest.schedule import (
    DEFAULT_CLASS,
    DEFAULT_PRINCIPAL,
    MAX_REQUESTS,
    MAX_TOKENS,
    Request,
    schedule_hash,
    write_schedule,
)
from gateway.loadtest.timestamps import TIME_UNITS_S
from gateway.loadtest.traces import read_schedule
from gateway.loadtest.workloads import Lengths, Traffic

_TOKENS = whole(MAX_TOKENS)
_WIDEST_SIGMA = 3.0


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    requests: list[Request] = arguments.make(arguments)
    if not requests:
        raise UsageError("no request arrives in that time: raise --rate or --duration")
    if max(max(r.prompt_tokens, r.output_tokens) for r in requests) > MAX_TOKENS:
        raise UsageError(f"a prompt or answer would be longer than {MAX_TOKENS:,} tokens")
    with writing(arguments.out):
        write_schedule(requests, arguments.out)
    print(f"{arguments.out}: {_described(requests)}")
    return 0


def _described(requests: Sequence[Request]) -> str:
    return (
        f"{len(requests):,} requests, starting over {max(r.offset_s for r in requests):,.1f} s; "
        f"median {median_low(r.prompt_tokens for r in requests):,} tokens in and "
        f"{median_low(r.output_tokens for r in requests):,} out; "
        f"hash {schedule_hash(requests)[:16]}"
    )


def _spread(arguments: argparse.Namespace) -> list[Request]:
    return workloads.generate(_offsets_s(arguments), _mix(arguments), arguments.seed)


def _burst(arguments: argparse.Namespace) -> list[Request]:
    if arguments.width > arguments.every:
        raise UsageError("--width is longer than --every, so the bursts would overlap")
    offsets_s = workloads.bursts(_offsets_s(arguments), arguments.every, arguments.width)
    return workloads.generate(offsets_s, _mix(arguments), arguments.seed)


def _users(arguments: argparse.Namespace) -> list[Request]:
    _check_size(count := arguments.users * arguments.each)
    requests = workloads.generate([0.0] * count, _mix(arguments), arguments.seed)
    return workloads.closed_loop(requests, arguments.users, arguments.think)


def _import(arguments: argparse.Namespace) -> list[Request]:
    requests = read_schedule(
        arguments.trace, time_unit=arguments.time_unit, spacing_s=arguments.spacing
    )
    if arguments.out.exists() and arguments.out.samefile(arguments.trace):
        raise UsageError("--out would overwrite the trace: give another file")
    if arguments.rate:
        try:
            requests = workloads.at_rate(requests, arguments.rate)
        except ValueError as error:
            raise UsageError(f"--rate: {error}; use --spacing") from None
    if arguments.duration:
        requests = workloads.until(requests, arguments.duration)
    if limit := arguments.max_tokens:
        requests = [replace(request, max_tokens=limit) for request in requests]
    return workloads.resized(
        requests, arguments.prompt_scale, arguments.output_scale, arguments.longest_prompt
    )


def _offsets_s(arguments: argparse.Namespace) -> list[float]:
    _check_size(arguments.rate * arguments.duration * arguments.turns)
    if arguments.even:
        return workloads.even(arguments.rate, arguments.duration)
    return workloads.poisson(arguments.rate, arguments.duration, arguments.seed)


def _check_size(requests: float) -> None:
    if requests > MAX_REQUESTS:
        raise UsageError(f"that is {requests:,.0f} requests, and the most is {MAX_REQUESTS:,}")


def _mix(arguments: argparse.Namespace) -> list[Traffic]:
    return [
        Traffic(
            prompt=arguments.prompt_tokens,
            output=arguments.output_tokens,
            principal=name,
            class_name=class_name,
            share=share,
            max_tokens=arguments.max_tokens,
            shared_tokens=arguments.shared_tokens,
            turns=arguments.turns,
            follow_up=arguments.follow_up_tokens,
            think_s=arguments.think,
        )
        for name, share, class_name in arguments.principal or [_principal(DEFAULT_PRINCIPAL)]
    ]


def _principal(text: str) -> tuple[str, float, str]:
    name, _, rest = text.partition(":")
    share, _, class_name = rest.partition(":")
    try:
        return name or DEFAULT_PRINCIPAL, positive(share or "1"), class_name or DEFAULT_CLASS
    except ValueError:
        raise argparse.ArgumentTypeError("give NAME, NAME:SHARE or NAME:SHARE:CLASS") from None


def _lengths(text: str) -> Lengths:
    median, _, sigma = text.partition(":")
    if sigma and not (sigma.replace(".", "", 1).isdecimal() and float(sigma) <= _WIDEST_SIGMA):
        raise argparse.ArgumentTypeError(
            f"SIGMA must be from 0 to {_WIDEST_SIGMA:g}, as in 800:0.8"
        )
    return Lengths(_TOKENS(median), float(sigma or 0))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kneegate schedule", description="Freeze the requests of a test into a file."
    )
    kinds = parser.add_subparsers(required=True, metavar="KIND")
    flags = {}
    for name, make, meaning in (
        ("spread", _spread, "arrivals spread over time"),
        ("burst", _burst, "the same requests, in bursts"),
        ("users", _users, "users who each wait for their last answer"),
        ("import", _import, "an Azure, Mooncake or serQ trace, or your own CSV"),
    ):
        kind = kinds.add_parser(name, help=meaning, description=meaning)
        kind.set_defaults(make=make, turns=1, follow_up_tokens=Lengths(100))
        add = flags[name] = kind.add_argument
        add("--out", type=Path, required=True, metavar="FILE", help="the schedule to write")
        add("--max-tokens", type=_TOKENS, metavar="N", help="declare this limit, not the length")

    for add in flags["spread"], flags["burst"]:
        add("--rate", type=positive, required=True, help="mean arrivals a second")
        add("--duration", type=positive_seconds, required=True, metavar="TIME", help="such as 5m")
        add("--even", action="store_true", help="equal gaps in place of Poisson arrivals")
        add("--turns", type=whole(1000), metavar="N", help="each arrival is N turns of a chat")
        add("--follow-up-tokens", type=_lengths, metavar="N[:SIGMA]", help="new in a turn (100)")

    add = flags["burst"]
    add("--every", type=positive_seconds, default=30.0, metavar="TIME", help="period (30s)")
    add("--width", type=seconds, default=2.0, metavar="TIME", help="length of a burst (2s)")

    add = flags["users"]
    add("--users", type=whole(MAX_REQUESTS), required=True, metavar="N", help="how many")
    add("--each", type=whole(MAX_REQUESTS), default=4, metavar="N", help="requests a user (4)")

    for add in flags["spread"], flags["burst"], flags["users"]:
        for flag, default in (("--prompt-tokens", "512"), ("--output-tokens", "128")):
            meaning = f"a fixed length ({default}), or a log-normal median and sigma"
            add(flag, type=_lengths, default=default, metavar="N[:SIGMA]", help=meaning)
        add("--shared-tokens", type=_TOKENS, default=0, metavar="N", help="common prompt prefix")
        add("--think", type=seconds, default=0.0, metavar="TIME", help="pause between turns")
        add(
            "--principal",
            type=_principal,
            action="append",
            metavar="NAME[:SHARE[:CLASS]]",
            help="a caller and its share of the arrivals; repeat for each",
        )
        add("--seed", type=int, default=0, help="another seed draws other requests")

    add = flags["import"]
    add("trace", type=Path, help="CSV or JSON Lines")
    add("--rate", type=positive, help="stretch time to this many arrivals a second")
    add("--duration", type=positive_seconds, metavar="TIME", help="keep this much, after --rate")
    add("--spacing", type=seconds, metavar="TIME", help="start sessions or rows this far apart")
    add("--time-unit", choices=TIME_UNITS_S, help="of a timestamp column that holds numbers")
    add("--prompt-scale", type=positive, default=1.0, metavar="X", help="multiply the prompts")
    add("--output-scale", type=positive, default=1.0, metavar="X", help="multiply the answers")
    add("--longest-prompt", type=_TOKENS, default=MAX_TOKENS, metavar="N", help="cut longer ones")
    return parser
