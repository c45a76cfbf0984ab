"""Describes prompts that build on one another as a few runs of named texts."""

from collections.abc import Sequence
from typing import NamedTuple

from gateway.loadtest.schedule import Prefix

SYSTEM_TEXT = "system "


class Prompt(NamedTuple):
    """It opens with `reused_tokens` of the earlier prompt whose index is `base`.

    With no base, they are a system prompt, which all that have one of that length share.
    """

    tokens: int
    base: int | None = None
    reused_tokens: int = 0


def cut(prefix: Prefix, tokens: int) -> Prefix:
    runs = []
    for text, length in prefix:
        if tokens > 0:
            runs.append((text, min(length, tokens)))
        tokens -= length
    return tuple(runs)


def prefixes(prompts: Sequence[Prompt], name: str) -> list[Prefix]:
    """Return each prompt's prefix, in texts whose names begin with `name`.

    The prompts form a tree. At each fork the branch with the most prompts carries the text on and
    the others begin new ones, so that among n prompts none has more than about log2(n) runs.
    """
    prompts = _rooted(prompts)
    sizes = [1] * len(prompts)
    branches: list[list[int]] = [[] for _ in prompts]
    for index in reversed(range(len(prompts))):
        if (base := prompts[index].base) is not None:
            sizes[base] += sizes[index]
            branches[base].append(index)

    heirs: set[int] = set()
    described: list[Prefix] = []
    for index, (_, base, start) in enumerate(prompts):
        runs = cut(((f"{SYSTEM_TEXT}{start}", start),) if base is None else described[base], start)
        carries_on, ahead = index in heirs, sizes[index]
        forks = sorted((prompts[each].reused_tokens, each) for each in branches[index])
        for fork, branch in forks:
            ahead -= sizes[branch]
            if fork > start:
                if carries_on:
                    runs = (*runs[:-1], (runs[-1][0], runs[-1][1] + fork - start))
                else:
                    runs = (*runs, (f"{name}{index}.{len(runs)}", fork - start))
                start, carries_on = fork, True
            if carries_on and fork == start and sizes[branch] >= ahead:
                heirs.add(branch)
                carries_on = False
        described.append(runs)
    return described


def _rooted(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Base each prompt on the one that first sent the last of its reused tokens."""
    rooted: list[Prompt] = []
    for tokens, base, reused in prompts:
        reused = min(reused, tokens, tokens if base is None else prompts[base].tokens)
        while base is not None and reused <= rooted[base].reused_tokens:
            if (earlier := rooted[base].base) is None:
                break
            base = earlier
        rooted.append(Prompt(tokens, base, reused))
    return rooted
