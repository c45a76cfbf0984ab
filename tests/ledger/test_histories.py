from collections import Counter

from tests.ledger.histories import FAULTS, play


def test_no_history_passes_a_limit_or_leaves_a_count_behind(own_redis):
    events = sum((play(own_redis.client, seed) for seed in range(120)), Counter())
    assert all(events[name] for name in [*FAULTS, "completed", "cancelled", "refused"])
