"""One conversation, during its turns and between them."""

from dataclasses import dataclass
from enum import IntEnum, auto

from policies.kv.context import Context

Kind = tuple[bool, bool]
"""Of a pause: whether it follows the first turn that was seen, and whether a tool was called."""

Holder = tuple[str, bool]
"""Who has a share of the caches: a principal, and whether it is its batch work."""


class Phase(IntEnum):
    DUE = auto()  # Its turn may go to a replica, or was refused and may be sent again.
    COLD = auto()  # Its turn waits in line for room in a cache, also between its tries.
    RUNNING = auto()
    PAUSED = auto()


@dataclass(slots=True, eq=False)
class Session:
    id: str
    scope: int  # Its principal and the name that its client gave it, as one number.
    shared_blocks: int = 0  # The first so many of its prompt are not its own, as a system prompt.
    landmarks: tuple[int, ...] = ()  # Blocks of its own, by which its next turn is recognised.
    holder: Holder = ("", False)
    weight: float = 1.0
    prompt_bytes: int = 0
    prompt_tokens: int = 0
    turns: int = 0  # Those that were answered.
    called_tool: bool = False

    phase: Phase = Phase.DUE
    since: float = 0.0  # When its pause began, or its turn was first sent.
    seen_at: float = 0.0
    is_open: bool = False  # Whether some gateway has a request of it.
    is_here: bool = False  # Whether this one has.
    number: int | None = None  # Its turn's place in this gateway's order of arrival.

    replica: str | None = None  # Where its context is, or was.
    context: Context | None = None
    home: str | None = None  # The replica that its turn waits for, until the next.
    home_until: float = 0.0
    reread_s: float = 0.0  # What its turn has to read, if that was let in from the line.

    is_entitled: bool = False  # It goes first in line, since its holder has too little.
    gives_way: bool = False  # Its next turn is cold, since its holder has too much.
    is_over: bool = False  # Its client has gone on with another prompt, as after compaction.

    @property
    def kind(self) -> Kind:
        return self.turns <= 1, self.called_tool

    @property
    def is_whole(self) -> bool:
        """Whether it has its place in a cache, and none of its prompt has been evicted."""
        context = self.context
        return bool(context and context.end_tokens >= context.prompt_tokens and not self.gives_way)

    def set_worth(self, worth: float) -> None:
        if self.context:
            self.context.worth = worth
