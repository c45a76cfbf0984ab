from collections import Counter

import pytest

from tests.ledger.histories import FAULTS, play


@pytest.mark.parametrize("first_seed", [0, 60])
def test_no_history_passes_a_limit_or_leaves_a_count_behind(own_redis, first_seed):
    seeds = range(first_seed, first_seed + 60)
    events = sum((play(own_redis.client, seed) for seed in seeds), Counter())
    assert all(events[name] for name in [*FAULTS, "completed", "cancelled", "refused"])
