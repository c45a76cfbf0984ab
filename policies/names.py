"""The operator's names for models: aliases, and who stands in for whom."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

from policies.config import ModelConfig

LONGEST_NAME = 256


class Names:
    def __init__(self, models: Mapping[str, ModelConfig]) -> None:
        aliases = {alias: name for name, own in models.items() for alias in own.aliases}
        self._aliases = {name: own.aliases for name, own in models.items()}
        self.exact = {alias: name for alias, name in aliases.items() if "*" not in alias}
        patterns = [(alias.split("*"), name) for alias, name in aliases.items() if "*" in alias]
        self._patterns = sorted(patterns, key=lambda pair: -sum(map(len, pair[0])))
        self.fallbacks = {name: own.fallback for name, own in models.items() if own.fallback}
        self.declared = {*models, *self.fallbacks.values()}

    def matching(self, name: str) -> str | None:
        """Return the model of the wildcard that spells out the most of a name."""
        if len(name) > LONGEST_NAME or name in self.declared:
            return None
        return next((model for parts, model in self._patterns if _matches(parts, name)), None)

    def grants(self, allowed: frozenset[str] | None, model: str, asked: str | None = None) -> bool:
        """Say whether a principal's `models` has a model, or the name by which it is asked for.

        With no name asked, any of the model's aliases will do.
        """
        if allowed is None or model in allowed or asked in allowed:
            return True
        aliases = allowed.intersection(self._aliases.get(model, ()))
        return any(
            asked is None or ("*" in alias and _matches(alias.split("*"), asked))
            for alias in aliases
        )

    def chain(self, name: str) -> Iterator[str]:
        """Yield a model, its fallback, that one's fallback and so on, each once."""
        seen = set()
        while name not in seen:
            yield name
            seen.add(name)
            name = self.fallbacks.get(name, name)


@dataclass(frozen=True, slots=True)
class Usable:
    """The names that lead to a served model: its own, and its aliases."""

    names: Names
    served: Container[str]

    def __contains__(self, name: object) -> bool:
        meant = self.names.exact.get(str(name)) or self.names.matching(str(name))
        return name in self.served or (meant is not None and meant in self.served)


def _matches(parts: list[str], name: str) -> bool:
    """Only `*` is special, since names hold brackets and dots. It never backtracks."""
    first, *middle, last = parts
    at = len(first)
    for part in middle:
        if (found := name.find(part, at)) < 0:
            return False
        at = found + len(part)
    return name.startswith(first) and name.endswith(last, at)
