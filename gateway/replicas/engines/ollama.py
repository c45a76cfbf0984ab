"""Ollama. It loads a model when a request asks for it, and reports neither slots nor load."""

from gateway.replicas.engines.base import Card, Engine, Fetch, Size, count
from gateway.replicas.metrics_page import MetricsPage


class Ollama(Engine):
    name = "Ollama"
    knee_advice = "N is its OLLAMA_NUM_PARALLEL, 1 by default, for each model that it keeps loaded"
    slowest_prefill_tokens_per_s = 20.0  # On a CPU.
    loading_s = 300.0  # The default of OLLAMA_LOAD_TIMEOUT.

    def wrote(self, card: Card) -> bool:
        """An id is `[[host/]namespace/]model:tag`, and its owner is the namespace."""
        *_, namespace, model = f"library/{card['id']}".split("/")
        return ":" in model and card.get("owned_by") == namespace

    def model_names(self, card: Card) -> list[str]:
        return [card["id"], card["id"].removesuffix(":latest")]

    async def size(self, fetch: Fetch, cards: list[Card], page: MetricsPage) -> Size:
        """Each model has its own context, which shows only while the model is loaded."""
        loaded = (await fetch("/api/ps")).get("models")
        contexts = [
            count(each.get("context_length"))
            for each in (loaded if isinstance(loaded, list) else ())
            if isinstance(each, dict)
        ]
        known = list(filter(None, contexts))
        return Size(context_tokens=max(known) if len(known) >= len(cards) else None)
