"""The index keeps runs of blocks. A plain list of blocks, by their last use, is the reference."""

from collections import OrderedDict
from random import Random

import pytest

from policies.kv.cache_size import CacheSize
from policies.kv.context import Context
from policies.kv.prefix import known_blocks
from policies.kv.prefix_index import PrefixIndex

BLOCK = 128  # Tokens, in each of a prompt's first 32.


@pytest.mark.parametrize("seed", range(10))
def test_it_evicts_as_a_list_of_blocks_would(seed):
    random, index, plain, prompts = Random(seed), PrefixIndex(), OrderedDict(), [[]]
    for _ in range(200):
        base = random.choice(prompts[-12:])
        prefix = base[: random.randint(0, len(base))]
        prefix = (prefix + [random.getrandbits(32) for _ in range(random.randint(0, 9))])[:32]
        prompts.append(prefix)
        assert known_blocks(prefix, index.blocks) == known_blocks(prefix, plain)
        index.add(context := Context(prefix, 1 / 4, BLOCK * len(prefix), BLOCK * len(prefix)))
        index.evict(50 * BLOCK)
        index.release(context, context.end_tokens)
        for block in reversed(prefix):
            plain[block] = plain.pop(block, None)
        while len(plain) > 50:
            plain.popitem(last=False)
        assert (index.blocks.keys(), index.tokens) == (plain.keys(), BLOCK * len(plain))


@pytest.mark.parametrize("seed", range(10))
def test_prompts_that_overlap_in_time_leave_its_count_true(seed):
    random, index, running, prompts = Random(seed), PrefixIndex(), [], [[]]
    for _ in range(300):
        base = random.choice(prompts[-6:])
        prompts.append((base[: random.randint(0, 32)] + [random.getrandbits(32)] * 1)[:32])
        tokens = BLOCK * len(prompts[-1]) + 50
        running.append(Context(prompts[-1], 1 / 4, tokens, tokens + 100))
        index.add(running[-1], random.choice([None, *index.idle]))
        if len(running) > random.randint(0, 6):
            index.release(running.pop(random.randrange(len(running))), random.uniform(0, 5000))
        index.evict(random.choice([3000, 20_000]))
        assert index.tokens == pytest.approx(sum(each.tokens for each in [*running, *index.idle]))
    for context in running:
        index.release(context, context.end_tokens)
    index.evict(0)
    assert (index.blocks, round(index.tokens)) == ({}, 0)


@pytest.mark.parametrize("true_pools", [0.7, 1, 2.5, 6])
def test_the_size_of_a_cache_is_found_from_hits_and_misses(true_pools):
    size, random = CacheSize(), Random(0)
    for _ in range(100):
        depth = size.pools * random.uniform(0.6, 1.4)
        if size.pools < depth < true_pools:
            size.hit(depth)
        elif depth > true_pools:
            size.miss(depth)
    assert size.pools == pytest.approx(true_pools, rel=0.1)
