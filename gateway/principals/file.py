"""The principals file. No message here quotes a key."""

import hashlib
import re
import tomllib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from gateway.durations import first_token_time, token_time
from gateway.errors import UsageError
from gateway.spelling import meant
from policies.principal import Principal, ServiceClass

_LARGEST_FILE_BYTES = 64 * 2**20
_LARGEST_LIMIT = 10**13  # Lua prints 14 digits.
_DIGEST = re.compile(r"(?:sha256:)?([0-9a-f]{64})", re.IGNORECASE)
_KEY = re.compile(r"[!-~]+")
_HEADER_NAME = re.compile(r"[a-z0-9_-]+")
_RATE = re.compile(r"(requests|tokens)_per_[a-z]+")
KEY_HEADERS = ("authorization", "x-api-key")


@dataclass(slots=True)
class Roster:
    listed: dict[str, Principal] = field(default_factory=dict)
    by_digest: dict[bytes, Principal] = field(default_factory=dict)
    trusted_header: str | None = None
    unlisted_limits: dict[str, Any] = field(default_factory=dict)
    named_models: dict[str, str] = field(default_factory=dict)  # The first place that names each.

    def note_models(self, place: str, fields: dict[str, Any]) -> None:
        for model in sorted(fields.get("models", ())):
            self.named_models.setdefault(model, place)


def digest_of(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def read_roster(path: Path) -> Roster:
    try:
        if path.stat().st_size > _LARGEST_FILE_BYTES:
            raise ValueError(f"larger than {_LARGEST_FILE_BYTES >> 20} MiB")
        return _roster(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise UsageError(f"{path}: nested too deeply") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def _roster(document: dict[str, Any]) -> Roster:
    _check_names("top level", document, ("principals", "trusted_header", "unlisted"))
    roster = Roster()
    if "trusted_header" in document:
        roster.trusted_header = _at("trusted_header", _header_name, document["trusted_header"])
        unlisted = _at("unlisted", _table, document.get("unlisted", {}))
        roster.unlisted_limits = _fields("unlisted", unlisted, _LIMITS)
        roster.note_models("unlisted", roster.unlisted_limits)
    elif "unlisted" in document:
        raise ValueError('[unlisted] needs a line such as trusted_header = "x-user" at the top')
    for name, table in _at("principals", _table, document.get("principals", {})).items():
        if not name or not name.isprintable():
            raise ValueError(f"principals: {name!r} is not a printable name")
        _add(roster, name, table)
    if not roster.listed and not roster.trusted_header:
        raise ValueError("nobody could call: add a table such as [principals.search] with keys")
    return roster


def _add(roster: Roster, name: str, table: object) -> None:
    place = f"principals.{name}"
    fields = _fields(place, _at(place, _table, table), {"keys": _digests, **_LIMITS})
    digests = fields.pop("keys", None)
    if digests is None and not roster.trusted_header:
        raise ValueError(f'{place}: add keys = ["..."], or keys = [] to shut it out')
    roster.note_models(place, fields)
    principal = roster.listed[name] = Principal(name, **fields)
    for number, digest in enumerate(digests or (), start=1):
        if (owner := roster.by_digest.setdefault(digest, principal)) is not principal:
            raise ValueError(f"{place}.keys: key {number} is also a key of {owner.name}")


def _fields(
    place: str, table: dict[str, Any], readers: dict[str, Callable[[Any], Any]]
) -> dict[str, Any]:
    _check_names(place, table, readers)
    fields = {name: _at(f"{place}.{name}", readers[name], value) for name, value in table.items()}
    return {_FIELD_NAMES.get(name, name): value for name, value in fields.items()}


def _check_names(place: str, table: dict[str, Any], known: Collection[str]) -> None:
    for number, name in enumerate(table, start=1):
        if name in known:
            continue
        if right := meant(name, known):
            raise ValueError(f"{place}: unknown name {name!r}; did you mean {right}?")
        rate = _RATE.fullmatch(name.lower())
        if rate and (rates := [each for each in known if each.startswith(f"{rate[1]}_per_")]):
            periods = " and ".join(rates)
            raise ValueError(f"{place}: {name} is no limit; {rate[1]} have only {periods}")
        # Not quoted: what resembles no setting may be a key in the wrong place.
        raise ValueError(f"{place}: entry {number} is none of {', '.join(known)}")


def _at(place: str, read: Callable[[Any], Any], value: object) -> Any:
    try:
        return read(value)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("must be a table, headed by its name in single square brackets")
    return value


def _texts(value: Any) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('must be a list of quoted strings, as in ["a", "b"]')
    return [text.strip() for text in texts]


def _digests(value: object) -> list[bytes]:
    digests = []
    for number, key in enumerate(_texts(value), start=1):
        if hashed := _DIGEST.fullmatch(key):
            digests.append(bytes.fromhex(hashed[1]))
        elif key.lower().startswith("sha256:"):
            raise ValueError(f"key {number} needs 64 hexadecimal digits after sha256:")
        elif not _KEY.fullmatch(key):
            raise ValueError(f"key {number} must be ASCII, not empty, and without spaces")
        else:
            digests.append(digest_of(key))
    if digest_of("") in digests:
        raise ValueError("one of these is the digest of an empty key")
    return digests


def _header_name(value: object) -> str:
    name = value.strip().lower() if isinstance(value, str) else ""
    if not _HEADER_NAME.fullmatch(name) or name in KEY_HEADERS:
        raise ValueError('must name a header that carries no key, as in "x-user"')
    return name


def _whole(value: Any, least: int = 1) -> int:
    if type(value) not in (int, float) or not least <= value <= _LARGEST_LIMIT or value % 1:
        raise ValueError(
            f"must be a whole number from {least} to 1e13, unquoted; leave it out for no limit"
        )
    return int(value)


def _weight(value: Any) -> float:
    if type(value) not in (int, float) or not 0.001 <= value <= 1e6:
        raise ValueError("must be a number from 0.001 to 1000000, unquoted")
    return float(value)


def _service_class(value: object) -> ServiceClass:
    try:
        return ServiceClass(str(value).strip().lower())
    except ValueError:
        raise ValueError('must be "interactive" or "batch"') from None


def _seconds(read: Callable[[str], float], value: object) -> float:
    if not (seconds := read(str(value))):
        raise ValueError("must be above zero; leave it out for the model's target")
    return seconds


def _models(value: object) -> frozenset[str]:
    if not (models := frozenset(_texts(value))) or "" in models:
        raise ValueError("must name a model; leave it out to allow all")
    return models


_LIMITS: dict[str, Callable[[Any], Any]] = {
    "class": _service_class,
    "weight": _weight,
    "requests_per_minute": _whole,
    "tokens_per_minute": _whole,
    "tokens_per_day": _whole,
    "max_concurrent": _whole,
    "max_kv_tokens": _whole,
    "max_queued": lambda value: _whole(value, least=0),
    "models": _models,
    "target_ttft": partial(_seconds, first_token_time),
    "target_tpot": partial(_seconds, token_time),
}
_FIELD_NAMES = {
    "class": "service_class",
    "target_ttft": "target_ttft_s",
    "target_tpot": "target_tpot_s",
}
