"""Running `kneegate` as a user does, on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import urlopen

KNEEGATE = (sys.executable, "-m", "gateway")
_READY_WITHIN_S = 60


def environment(settings: Mapping[str, str]) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if "KNEEGATE_" not in name}
    return inherited | {f"KNEEGATE_{name}": value for name, value in settings.items()}


def kneegate(*arguments: object, settings: Mapping[str, str] | None = None) -> None:
    command = [*KNEEGATE, *map(str, arguments)]
    subprocess.run(command, env=environment(settings or {}), stdout=subprocess.DEVNULL, check=True)


def cost(command: str, folder: str) -> str:
    """Run a command in a folder, and return its CPU time and peak memory."""
    process = subprocess.Popen(
        [*KNEEGATE, *command.split()],
        cwd=folder,
        env=environment({}),
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"kneegate {command} ended with status {process.returncode}")
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1024:,.0f} MB"


def summary(run: Path) -> Any:
    return json.loads((run / "summary.json").read_text())


@contextmanager
def simulator(replicas: int, *flags: str) -> Iterator[list[str]]:
    """Yield the URLs of simulated replicas: L4s, unless the flags say otherwise."""
    arguments = ["sim", "--listen", "127.0.0.1:0", "--replicas", str(replicas), *flags]
    with _server(arguments, {}) as process:
        assert process.stdout is not None
        line = next(line for line in process.stdout if "KNEEGATE_REPLICAS=" in line)
        yield line.strip().partition("=")[2].split(",")


@contextmanager
def gateway(settings: Mapping[str, str]) -> Iterator[str]:
    """Yield the URL of a gateway that is ready."""
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        listen, admin = (f"127.0.0.1:{each.getsockname()[1]}" for each in (one, two))
    with _server(["serve"], {**settings, "LISTEN": listen, "ADMIN_LISTEN": admin}, quiet=True):
        deadline = time.monotonic() + _READY_WITHIN_S
        while True:
            try:
                urlopen(f"http://{admin}/readyz").close()
                break
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        yield f"http://{listen}"


@contextmanager
def _server(
    arguments: Sequence[str], settings: Mapping[str, str], quiet: bool = False
) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [*KNEEGATE, *arguments],
        env=environment(settings),
        stdout=subprocess.DEVNULL if quiet else subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|---" * len(cells) + "|")
