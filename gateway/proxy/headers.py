"""Which headers cross the gateway, and those that it adds."""

import math
from collections.abc import Iterable
from functools import lru_cache

from policies import budgets
from policies.claims import Counters
from policies.principal import Principal

Headers = Iterable[tuple[bytes, bytes]]

_LONGEST_RETRY_S = 120  # OpenAI's client gives up here. Anthropic's would sleep for hours.

_PER_HOP = frozenset(
    b"connection content-length keep-alive proxy-authenticate proxy-authorization "
    b"proxy-connection te trailer transfer-encoding upgrade x-request-id".split()
)
# The body goes on decoded and as JSON, and the answer has to be readable here.
_ABOUT_THE_BODY = frozenset(
    b"accept-encoding content-digest content-encoding content-md5 content-type digest expect "
    b"host".split()
)
_STEERING = (
    b"x-conversation-id",
    b"x-data-parallel-",
    b"x-kneegate-",
    b"x-override-",
    b"x-session-",
    b"x-sgl",
    b"x-smg-",
    b"x-vllm-",
)
CREDENTIALS = frozenset({b"api-key", b"authorization", b"cookie", b"x-api-key"})


def to_replica(headers: Headers, withheld: frozenset[bytes]) -> bytes:
    return b"".join([b"%b: %b\r\n" % pair for pair in headers if _goes_up(pair[0], withheld)])


def to_caller(headers: Headers) -> bytes:
    return b"".join([b"%b: %b\r\n" % pair for pair in headers if _comes_down(pair[0])])


@lru_cache(maxsize=512)
def _goes_up(name: bytes, withheld: frozenset[bytes]) -> bool:
    name = name.lower().replace(b"_", b"-")
    unwanted = name in _PER_HOP or name in _ABOUT_THE_BODY or name in withheld
    return not unwanted and not name.startswith(_STEERING)


@lru_cache(maxsize=512)
def _comes_down(name: bytes) -> bool:
    return name not in _PER_HOP and not name.startswith((b"x-kneegate-", b"x-ratelimit-"))


def retry_after(seconds: float) -> bytes:
    """Round up: a caller who comes back early would be refused again."""
    milliseconds = max(1, math.ceil(seconds * 1000))
    whole_seconds = math.ceil(milliseconds / 1000)
    lines = b"retry-after: %d\r\nretry-after-ms: %d\r\n" % (whole_seconds, milliseconds)
    return lines + b"x-should-retry: false\r\n" * (seconds > _LONGEST_RETRY_S)


def rate_limits(principal: Principal, counters: Counters, now: float) -> bytes:
    """Return OpenAI's headers. Of two token budgets, they tell of the one with less left."""
    if not principal.has_budget:
        return b""
    request = budgets.request_spend(principal)
    lines = b""
    for unit, spends in (
        (b"requests", [request] if request else []),
        (b"tokens", budgets.token_spends(principal)),
    ):
        if spends:
            left, capacity, period_s = min(
                [(counters.left(spend, now), spend.capacity, spend.period_s) for spend in spends]
            )
            reset_s = (capacity - left) * period_s / capacity
            lines += (
                b"x-ratelimit-limit-%b: %d\r\nx-ratelimit-remaining-%b: %d\r\n"
                b"x-ratelimit-reset-%b: %.3fs\r\n"
            ) % (unit, capacity, unit, max(0, left), unit, reset_s)
    return lines
