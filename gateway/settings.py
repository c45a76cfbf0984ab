"""Every setting, and how flags, the environment and `.env` become `Settings`."""

import argparse
import io
import logging
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from dotenv import dotenv_values
from pydantic import Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from gateway.errors import UsageError
from gateway.replicas.address import Address, parse_replicas
from gateway.setting_types import (
    BriefSeconds,
    Bytes,
    Count,
    Directory,
    File,
    FirstTokenSeconds,
    Key,
    Listen,
    Origins,
    PositiveCount,
    PositiveSeconds,
    Seconds,
    Switch,
    TokenSeconds,
    at_least,
    at_most,
    matching,
    parsed_by,
)
from gateway.spelling import meant
from gateway.tls import server_context
from policies.config import Config, Mode, Order

PREFIX = "KNEEGATE_"

# Kubernetes and Docker links inject these for any service whose name starts with "kneegate".
_INJECTED = re.compile(r"(.*_)?(port(_\d+_\w+)?|service_(host|port)(_\w+)?|name|env_\w+)")
_OUR_LINE = re.compile(rf"\s*(?:export\s+|set\s+|-\s*)?({PREFIX}\w+)\b\s*\S", re.IGNORECASE)
_SHORTEST_TTFT_S, _SHORTEST_GAP_S, _LONGEST_GAP_S = 0.02, 0.001, 10.0
_REPLICAS = parsed_by(lambda text: parse_replicas(text) if text else ())
# Helm's YAML turns `off` into `false`.
_SWITCHED_OFF = parsed_by(lambda text: "0" if text.lower() in ("off", "false") else text)
_LOWER_CASE = parsed_by(str.lower)


def _setting(default: str | None, meaning: str) -> Any:
    """Defaults are written as an operator would type them, so help and docs can show them."""
    return Field(default, description=meaning, validate_default=True)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(frozen=True, hide_input_in_errors=True)

    replicas: Annotated[Sequence[Address], _REPLICAS] = Field(
        (), description="Replica URLs, separated by commas, each with its own limits."
    )
    mode: Annotated[Mode, _LOWER_CASE] = _setting(
        "enforce", "enforce, or observe to hold back and refuse nothing."
    )
    fleet_file: File | None = _setting(None, "TOML file of replicas and of each model's settings.")
    knee: PositiveCount | None = _setting(None, "Most requests in flight on one replica.")
    kv_tokens: PositiveCount | None = _setting(None, "KV pool of one replica, in tokens.")
    upstream_api_key: Key | None = _setting(None, "The key that the replicas ask for.")
    upstream_ca_file: File | None = _setting(None, "PEM certificates that sign https replicas.")
    probe_interval: BriefSeconds = _setting("1s", "How often each replica is read.")

    target_ttft: FirstTokenSeconds | None = _setting(None, "First-token time, queue included.")
    target_tpot: TokenSeconds | None = _setting(None, "Mean time for each later token.")
    target_itl: TokenSeconds | None = _setting(None, "P99 gap between tokens.")
    max_new_tokens_clip: PositiveCount = _setting("4096", "Longest answer that is forecast.")
    tokenizer: str | None = _setting(None, "A tokenizer.json, or MODEL=PATH pairs, to count with.")

    queue_size: Count = _setting("1000", "Most requests that wait for one model.")
    queue_max_bytes: Bytes = _setting("256MiB", "Most bytes of bodies that wait.")
    queue_max_age: PositiveSeconds = _setting("30s", "Longest wait of an interactive request.")
    batch_max_age: PositiveSeconds = _setting("5m", "Longest standstill of waiting batch work.")
    session_max_wait: PositiveSeconds = _setting(
        "200s", "Longest wait of a coding agent's session for room in a replica's cache."
    )
    queue_order: Annotated[Order, _LOWER_CASE] | None = _setting(None, "fcfs, fair or goodput.")

    principals_file: File | None = _setting(None, "TOML file of callers, keys and budgets.")
    state_dir: Directory | None = _setting(None, "Where spent budgets outlive a restart.")

    redis_url: SecretStr | None = _setting(None, "Redis that several gateways share.")
    redis_namespace: Annotated[
        str, matching(r"[\w.:-]{1,64}", "give up to 64 letters, digits, '.', ':', '-' or '_'")
    ] = _setting("kneegate", "Prefix of this fleet's keys in Redis.")
    lease_ttl: Annotated[BriefSeconds, at_least(1, "give 1s or more")] = _setting(
        "10s", "How long a dead gateway keeps its slots."
    )
    expected_gateways: Annotated[PositiveCount, at_most(1000)] = _setting(
        "3", "How many gateways to allow for, after a start without Redis."
    )

    listen: Listen = _setting("127.0.0.1:8080", "Where callers connect.")
    tls_cert_file: File | None = _setting(None, "PEM certificate chain, for TLS toward callers.")
    tls_key_file: File | None = _setting(None, "The PEM key of that certificate.")
    cors_origins: Origins = Field((), description="Origins that browsers may call from, or *.")
    keep_alive: Annotated[Seconds, _SWITCHED_OFF] = _setting(
        "45s", "Silence after which a stream gets a comment, or off."
    )
    admin_listen: Listen = _setting("127.0.0.1:9464", "Metrics, probes and the status page.")
    admin_key: Key | None = _setting(None, "The key for draining a replica by hand.")
    max_body_bytes: Bytes = _setting("32MiB", "Largest request body.")
    max_upload_bytes: Bytes = _setting("512MiB", "Most bytes of bodies being received at once.")
    upload_timeout: PositiveSeconds = _setting("60s", "Longest time to send a request.")
    connect_timeout: BriefSeconds = _setting("5s", "Longest time to connect to a replica.")
    stall_timeout: PositiveSeconds = _setting("60s", "Longest time a caller may stop reading.")
    replica_timeout: PositiveSeconds = _setting("10m", "Longest silence of a replica.")
    drain_delay: Seconds = _setting("0s", "After SIGTERM, time to keep serving while unready.")
    drain_timeout: Seconds = _setting("2m", "After that, time for open requests to finish.")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _LOWER_CASE] = _setting(
        "info", "debug, info, warning or error."
    )
    request_log: Switch = _setting("on", "Whether to log a line for each request.")
    otlp_endpoint: (
        Annotated[str, matching(r"https?://\S+", "give a URL like http://collector:4318")] | None
    ) = _setting(None, "An OpenTelemetry collector (OTLP over HTTP) to send spans to.")

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], *sources: PydanticBaseSettingsSource, **named: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # `settings_from` gathers the values, since a message must say where a wrong one stands.
        return (named["init_settings"],)

    @property
    def config(self) -> Config:
        return Config(
            mode=self.mode,
            max_new_tokens_clip=self.max_new_tokens_clip,
            queue_size=self.queue_size,
            queue_max_bytes=self.queue_max_bytes,
            queue_max_age_s=self.queue_max_age,
            batch_max_age_s=self.batch_max_age,
            session_max_wait_s=self.session_max_wait,
            order=self.queue_order or (Order.GOODPUT if self.target_ttft else Order.FCFS),
            order_is_fixed=self.queue_order is not None,
            target_ttft_s=self.target_ttft,
            target_tpot_s=self.target_tpot,
            target_itl_s=self.target_itl,
        )


def load_settings(argv: Sequence[str], prog: str, description: str | None = None) -> Settings:
    """Return the settings of a command that has no other flags and needs replicas."""
    parser = argparse.ArgumentParser(prog=prog, description=description)
    add_setting_flags(parser)
    settings = settings_from(parser.parse_args(argv))
    if not (settings.replicas or settings.fleet_file):
        raise UsageError(
            f"{PREFIX}REPLICAS is not set: give your engines' URLs, "
            f"such as http://gpu-1:8000,http://gpu-2:8000, or list them in a {PREFIX}FLEET_FILE"
        )
    if settings.tls_cert_file:
        server_context(settings.tls_cert_file, settings.tls_key_file)
    elif settings.tls_key_file:
        raise UsageError(f"{PREFIX}TLS_KEY_FILE is set: give {PREFIX}TLS_CERT_FILE too")
    for doubt in doubts(settings.config):
        print(f"kneegate: {doubt}", file=sys.stderr)
    return settings


def add_setting_flags(parser: argparse.ArgumentParser, names: Collection[str] = ()) -> None:
    """Add a flag for each named setting, or for all. `settings_from` reads just those."""
    group = parser.add_argument_group(
        "settings", f"Each is also a variable, in the environment or .env: --knee is {PREFIX}KNEE."
    )
    for name in names or Settings.model_fields:
        field = Settings.model_fields[name]
        default = f" Default: {field.default}." if field.default else ""
        meaning = f"{field.description}{default}"
        group.add_argument(_flag(name), dest=PREFIX + name, metavar="VALUE", help=meaning)


def settings_from(arguments: argparse.Namespace, **defaults: str) -> Settings:
    """Return the settings. Flags beat the environment, which beats `.env`, then `defaults`."""
    flags = {
        dest.removeprefix(PREFIX): text
        for dest, text in vars(arguments).items()
        if dest.startswith(PREFIX)
    }
    given = {name: (PREFIX + name.upper(), text) for name, text in defaults.items()}
    for variables, place in ((_dotenv(), "{} in .env"), (os.environ, "{}")):
        for variable, text in variables.items():
            if variable.upper().startswith(PREFIX) and (text := _unquoted(text or "")):
                name = variable[len(PREFIX) :].lower()
                if name in flags:
                    given[name] = (place.format(variable), text)
                elif name not in Settings.model_fields and not _INJECTED.fullmatch(name):
                    _reject_misspelling(name, place.format(variable))
    given |= {name: (_flag(name), text.strip()) for name, text in flags.items() if text}
    values: dict[str, Any] = {name: text for name, (_, text) in given.items()}
    try:
        return Settings(**values)
    except ValidationError as error:
        mistake = error.errors()[0]
        name = str(mistake["loc"][0])
        place, text = given[name]
        fix = mistake["msg"].removeprefix("Value error, ").replace("Input should be", "give")
        raise UsageError(f"{place} is {_shown(name, text)}: {' '.join(fix.split())}") from None


def doubts(config: Config) -> Iterator[str]:
    """Name the values that can be run with, but that contradict each other or their purpose."""
    ttft_s, tpot_s, itl_s = config.targets
    if ttft_s and ttft_s > config.queue_max_age_s:
        yield (
            f"TARGET_TTFT is {ttft_s:g}s and QUEUE_MAX_AGE only {config.queue_max_age_s:g}s, so "
            "requests that could still meet the target will be refused"
        )
    if ttft_s and ttft_s < _SHORTEST_TTFT_S:
        yield f"TARGET_TTFT is {ttft_s:g}s, which hardly any request can meet: check its unit"
    for name, seconds in ("TARGET_TPOT", tpot_s), ("TARGET_ITL", itl_s):
        if seconds and not _SHORTEST_GAP_S <= seconds <= _LONGEST_GAP_S:
            yield f"{name} is {seconds:g}s for a single token: check its unit"
    if tpot_s and ttft_s and tpot_s > ttft_s:
        yield f"TARGET_TPOT is {tpot_s:g}s and TARGET_TTFT only {ttft_s:g}s: are they swapped?"
    if tpot_s and itl_s and itl_s < tpot_s:
        yield f"TARGET_ITL, the P99 gap, is {itl_s:g}s, and so below TARGET_TPOT, the mean gap"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _unquoted(text: str) -> str:
    """`docker run --env-file` and Compose's lists leave quotes in a value."""
    text = text.strip()
    quoted = re.fullmatch(r"""(["'])([^"']*)\1""", text)
    return quoted[2].strip() if quoted else text


def _dotenv() -> dict[str, str | None]:
    # The file may belong to another program, so lines that do not parse are not our concern.
    logging.getLogger("dotenv.main").disabled = True
    try:
        text = Path(".env").read_text("utf-8-sig", errors="replace")
    except (FileNotFoundError, IsADirectoryError):
        return {}
    except OSError as error:
        print(f"kneegate: ignoring .env: {error.strerror}", file=sys.stderr)
        return {}
    if "\0".join(PREFIX) in text.upper():
        raise UsageError(".env is in UTF-16: save it as UTF-8")
    variables = dotenv_values(stream=io.StringIO(text))
    for number, line in enumerate(text.splitlines(), start=1):
        if (ours := _OUR_LINE.match(line)) and variables.get(ours[1]) is None:
            raise UsageError(
                f"line {number} of .env cannot be read: write {ours[1]}=VALUE, and close any quote"
            )
    return variables


def _reject_misspelling(name: str, place: str) -> None:
    """A misspelt PRINCIPALS_FILE would leave the gateway open to all, so it must not pass."""
    if setting := meant(name, Settings.model_fields):
        raise UsageError(f"{place} is not a setting: rename it to {PREFIX}{setting.upper()}")
    if nearest := get_close_matches(name, Settings.model_fields, n=1, cutoff=0.82):
        raise UsageError(
            f"{place} is not a setting: the nearest is {PREFIX}{nearest[0].upper()}, "
            "but see first what that means"
        )
    print(f"kneegate: ignoring {place}, which is not a setting", file=sys.stderr)


def _shown(name: str, text: str) -> str:
    if name == "replicas":
        return "wrong"  # Its parser quotes the entry at fault, less any credential.
    if name.endswith("_key") or name == "redis_url" or "@" in text:
        return "wrong (its value is not shown)"
    return repr(text if len(text) <= 200 else text[:200] + "...")
