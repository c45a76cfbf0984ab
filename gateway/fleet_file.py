"""The fleet file: replicas, and each model's own targets."""

import asyncio
import json
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gateway.durations import first_token_time, token_time
from gateway.followed_file import FollowedFile
from gateway.replicas.address import Address, parse_replicas
from gateway.setting_types import long_time
from gateway.settings import PREFIX, Settings, doubts
from gateway.toml_file import (
    Table,
    as_seconds,
    as_table,
    as_texts,
    at,
    check_names,
    read_fields,
    read_toml,
)
from policies.config import ModelConfig
from policies.targets import Targets

_LARGEST_FILE_BYTES = 2**20
_NOT_SUPPORTED = ("aliases", "fallback")
_DURATIONS = {
    "target_ttft": partial(as_seconds, first_token_time),
    "target_tpot": partial(as_seconds, token_time),
    "target_itl": partial(as_seconds, token_time),
    "queue_max_age": partial(as_seconds, long_time),
}


@dataclass(frozen=True, slots=True)
class Layout:
    replicas: Sequence[Address]  # Those of `REPLICAS` too.
    models: Mapping[str, ModelConfig]

    def __str__(self) -> str:
        return f"a fleet (replica URLs: {len(self.replicas)}, models: {len(self.models)})"


class FleetFile(FollowedFile[Layout]):
    def __init__(self, path: Path, settings: Settings) -> None:
        self._config = settings.config
        layout = partial(_layout, settings.replicas)
        read = partial(read_toml, read=layout, most_bytes=_LARGEST_FILE_BYTES)
        super().__init__("fleet", path, read, partial(asyncio.to_thread, read))

    def unserved_models(self, served: Container[str]) -> list[str]:
        """Return a line for each model that the file names and no replica lists."""
        return [
            f"{self.path}: {_place(name)} names a model that no replica lists."
            for name in self.content.models
            if name not in served
        ]

    def doubts(self) -> Iterator[str]:
        """Name the targets that make little sense, other than those of the settings alone."""
        known = set(doubts(self._config))
        for name, own in self.content.models.items():
            for doubt in doubts(self._config.overruled_by(own)):
                if doubt not in known:
                    yield f"{self.path}: for {_place(name)}, {doubt}"


def fleet_file_of(settings: Settings) -> FleetFile | None:
    return FleetFile(settings.fleet_file, settings) if settings.fleet_file else None


def layout_of(settings: Settings, fleet_file: FleetFile | None) -> Layout:
    return fleet_file.content if fleet_file else Layout(settings.replicas, {})


def _layout(given: Sequence[Address], document: Table) -> Layout:
    check_names("top level", document, ("replicas", "models"))
    tables = at("models", as_table, document.get("models", {}))
    models = {name: _model(name, table) for name, table in tables.items()}
    listed = at("replicas", _addresses, document.get("replicas", []))
    replicas = {each.name: each for each in (*given, *listed)}
    if not replicas:
        raise ValueError(
            f'no replica is listed: begin with replicas = ["http://gpu-1:8000"], '
            f"or set {PREFIX}REPLICAS"
        )
    return Layout(tuple(replicas.values()), models)


def _addresses(value: object) -> Sequence[Address]:
    texts = as_texts(value)
    return parse_replicas(",".join(texts)) if texts else ()


def _model(name: str, value: object) -> ModelConfig:
    if not name or name != name.strip() or not name.isprintable():
        raise ValueError(f"models: {name!r} is no model's name: copy it from /v1/models")
    if not isinstance(value, dict):
        raise ValueError('models: give each model a table of its own, headed [models."NAME"]')
    place = _place(name)
    for key, entry in value.items():
        if key in _NOT_SUPPORTED:
            raise ValueError(f"{place}.{key} is not supported by this version: remove it")
        if key == "replicas":
            raise ValueError(f"{place}: move replicas to the top, above the first table")
        if isinstance(entry, dict) and key not in _DURATIONS:
            raise ValueError(f'{place}: a name with a dot needs quotes, as in [models."a-3.5"]')
    seconds = read_fields(place, value, _DURATIONS).get
    targets = Targets(seconds("target_ttft"), seconds("target_tpot"), seconds("target_itl"))
    return ModelConfig(targets, seconds("queue_max_age"))


def _place(model: str) -> str:
    return f"models.{json.dumps(model, ensure_ascii=False)}"
