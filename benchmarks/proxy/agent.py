"""A coding agent's turns: some 400 KB in 180 messages, each turn the one before and a tool call."""

import random

import orjson

from benchmarks.proxy.replica import MODEL

SESSIONS = 8  # They take turns.
TURNS = 20  # Then a session ends, and one with another task takes its place.

_EARLIER_TURNS = 79
_CODE = (
    "    def {0}(self, {1}: int, {2}: list[str]) -> dict[str, int]:\n",
    '        """Return the {0} of each {1}, or raise if the {2} is missing."""\n',
    '        {0} = {{"{1}": self.{2}[0], "{2}": len({1})}}\n',
    "        if not {0} or {1} > {2}:\n",
    "        # The {0} is kept until the {1} has read its {2}.\n",
)
_WORDS = ["answer", "batch", "cache", "index", "limit", "model", "queue", "route", "token"]


def _code(rng: random.Random, size: int) -> str:
    lines = (rng.choice(_CODE).format(*rng.sample(_WORDS, 3)) for _ in range(size // 62))
    return "".join(lines)


def _turn(rng: random.Random) -> list[object]:
    """One result in five has a character outside ASCII, which makes all of it dearer to read."""
    id, path = f"call_{rng.getrandbits(96):x}", "/".join(rng.sample(_WORDS, 3)) + ".py"
    function = {"name": "read_0", "arguments": orjson.dumps({"path": path}).decode()}
    calls = [{"id": id, "type": "function", "function": function}]
    result = _code(rng, rng.randrange(500, 7150)) + "✓ 3 passed" * (rng.random() < 0.2)
    return [
        {"role": "assistant", "content": f"I will read {path} next.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": id, "content": result},
    ]


def _tool(rng: random.Random, number: int) -> object:
    fields = {name: {"type": "string", "description": _code(rng, 130)} for name in _WORDS[:3]}
    parameters = {"type": "object", "properties": fields, "required": _WORDS[:1]}
    function = {"name": f"read_{number}", "description": _code(rng, 500), "parameters": parameters}
    return {"type": "function", "function": function}


def turns(task: str) -> list[dict[str, object]]:
    """Return the requests of one session, in order."""
    rng = random.Random(0)
    tools = [_tool(rng, number) for number in range(16)]
    messages: list[object] = [
        {"role": "system", "content": _code(rng, 12_000)},
        {"role": "user", "content": f"{task} Make the failing test pass."},
    ]
    requests = []
    for _ in range(_EARLIER_TURNS + TURNS):
        messages = messages + _turn(rng)
        requests.append({"model": MODEL, "messages": messages, "tools": tools, "max_tokens": 4096})
    return requests[_EARLIER_TURNS:]
