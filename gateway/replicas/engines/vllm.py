"""vLLM. Each data-parallel rank has its own pool, and its own series of every metric."""

from gateway.replicas.engines.base import (
    MOST_RANKS,
    Card,
    Engine,
    Fetch,
    Size,
    count,
    longest_context,
    mean_share,
)
from gateway.replicas.metrics_page import MetricsPage
from policies.engine import EngineStats


class Vllm(Engine):
    name = "vLLM"
    owner = "vllm"
    metrics_prefix = b"vllm:"
    rank_label = b"engine"
    health_path = "/health"

    async def size(self, fetch: Fetch, cards: list[Card], page: MetricsPage) -> Size:
        ranks = page.samples(b"vllm:cache_config_info")
        config = ranks[0].labels if ranks else {}
        block_tokens = count(config.get(b"block_size")) or 1
        # Every rank repeats both figures, but tokens are one rank's and blocks are the total.
        if rank_tokens := count(config.get(b"kv_cache_size_tokens")):
            tokens = rank_tokens * len(ranks)
        else:
            tokens = (count(config.get(b"num_gpu_blocks")) or 0) * block_tokens
        reserved_tokens = block_tokens * len(ranks)
        return Size(
            kv_tokens=count(tokens - reserved_tokens),
            block_tokens=block_tokens,
            context_tokens=longest_context(cards),
            rank_labels=_in_order([rank.labels.get(self.rank_label, b"") for rank in ranks]),
        )

    def read(self, page: MetricsPage) -> EngineStats:
        usage = page.samples(b"vllm:kv_cache_usage_perc", b"vllm:gpu_cache_usage_perc")
        hits = page.total(b"vllm:prefix_cache_hits_total", b"vllm:gpu_prefix_cache_hits_total")
        # Of what the GPU's cache missed, these were found in host memory or another store.
        offloaded_hits = page.total(b"vllm:external_prefix_cache_hits_total") or 0
        return EngineStats(
            running=page.total(b"vllm:num_requests_running"),
            waiting=page.total(b"vllm:num_requests_waiting"),
            kv_used_share=mean_share([rank.value for rank in usage]),
            retractions_total=page.total(b"vllm:num_preemptions_total"),
            prefix_hit_tokens_total=None if hits is None else hits + offloaded_hits,
            prefix_query_tokens_total=page.total(
                b"vllm:prefix_cache_queries_total", b"vllm:gpu_prefix_cache_queries_total"
            ),
            # These move only in steps with output. A prefill that runs alone shows in KV use.
            steps_total=page.total(b"vllm:iteration_tokens_total_count"),
            prompt_tokens_total=page.total(b"vllm:prompt_tokens_total"),
            generated_tokens_total=page.total(b"vllm:generation_tokens_total"),
        )


def _in_order(labels: list[bytes]) -> tuple[bytes, ...]:
    """A server's metrics number its ranks among all nodes', and its header among its own."""
    if not 1 < len(set(labels)) == len(labels) <= MOST_RANKS or not all(labels):
        return ()
    return tuple(sorted(labels, key=lambda label: (len(label), label)))
