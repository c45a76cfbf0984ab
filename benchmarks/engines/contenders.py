"""What stands before the engine, both in virtual time and as a running program."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from benchmarks.commands import running
from benchmarks.proxy import processes
from gateway.loadtest.fronts import Front
from gateway.loadtest.rivals.families import CAP, families
from gateway.loadtest.rivals.race import Case, with_targets


@dataclass(frozen=True)
class Contender:
    name: str
    front: Front
    before: Callable[[str], AbstractContextManager[str]]
    """Starts it in front of the engine at a URL, and yields its own."""


def kneegate(case: Case) -> Contender:
    targets = case.terms.targets
    settings = {"TARGET_TTFT": f"{targets.ttft_s}s", "TARGET_TPOT": f"{targets.tpot_s}s"}
    return Contender(
        "kneegate", with_targets(targets), lambda url: running.gateway(settings | {"REPLICAS": url})
    )


def haproxy(case: Case) -> Contender:
    """Return it with the cap and queue age that win this very case in virtual time."""
    family = families(case.requests, case.terms.targets)[CAP]
    family = replace(family, knobs={name: family.knobs[name] for name in ("cap", "max_age_s")})
    setting, _ = case.best_setting(family)
    cap, age_s = setting["cap"], setting["max_age_s"]

    @contextmanager
    def before(url: str) -> Iterator[str]:
        lines = (
            f"  default-server maxconn {cap}\n"
            f"  timeout queue {max(1, round(1000 * age_s))}ms\n"
            "  option http-no-delay\n"  # Without it, tokens are held for up to 200 ms.
            "  option http-server-close\n"  # A kept connection may be closing as it is reused.
        )
        with processes.haproxy([urlsplit(url).port], lines) as server:
            yield f"http://127.0.0.1:{server.port}"

    return Contender(f"HAProxy ({cap}, {age_s:g} s)", family.front(**setting), before)
