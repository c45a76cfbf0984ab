"""One adapter for each engine, and how to tell which one a replica runs."""

from gateway.replicas.engines.base import Card, Engine
from gateway.replicas.engines.llamacpp import LlamaCpp
from gateway.replicas.engines.sglang import Sglang
from gateway.replicas.engines.vllm import Vllm
from gateway.replicas.metrics_page import MetricsPage
from policies.engine import EngineStats

UNKNOWN = Engine()
_ENGINES = (Vllm(), Sglang(), LlamaCpp())


def identify(cards: list[Card], page: MetricsPage) -> Engine | None:
    for engine in _ENGINES:
        if page.has(f"{engine.owner}:".encode()):
            return engine
    owners = [card.get("owned_by") for card in cards]
    return next((engine for engine in _ENGINES if engine.owner in owners), None)


def read_metrics(body: bytes) -> EngineStats:
    """Return the load on any engine's `/metrics` page."""
    page = MetricsPage(body)
    return (identify([], page) or UNKNOWN).read(page)
