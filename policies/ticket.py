"""A request as admission sees it: what it asks for, and how far it has come."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import TYPE_CHECKING

from policies.lengths import NO_ANSWER, AnswerLengths
from policies.limit import Limit
from policies.principal import Principal, ServiceClass
from policies.refusal import Refused
from policies.targets import NO_TARGETS, Targets

if TYPE_CHECKING:
    from policies.replica import Replica


@dataclass(slots=True)
class Demand:
    """The size of a request. Prompt figures are totals over all of its prompts."""

    model: str | None
    max_new_tokens: int | None  # For each sequence. None: no limit given. 0: embeddings.
    streamed: bool
    counted_tokens: int = 0  # Token ids, or text that a tokenizer has counted.
    text_bytes: int = 0  # Text that nobody has counted, in UTF-8.
    messages: int = 0  # Each is wrapped in a chat template.
    media_items: int = 0
    hidden_context: bool = False  # The engine adds to the prompt or cuts it in ways unseen.
    exact_longest_prompt: int = 0  # In tokens, where the engine cannot count fewer.
    prompts: int = 1
    choices: int = 1
    forced: bool = False  # It will run to its limit, as with `ignore_eos`.
    body_bytes: int = 0
    prefix: Sequence[int] = ()  # `fingerprint` of the first prompt, in the order it is read.
    prefix_bytes: int = 0  # The length of what was fingerprinted; a token id takes four bytes.


@dataclass(slots=True)
class Usage:
    """Token counts as the engine reported them."""

    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None = None


class Outcome(StrEnum):
    COMPLETED = "completed"
    CANCELLED = "cancelled"  # The caller left.
    FAILED = "failed"  # The replica broke off or answered with an error.
    REFUSED = "refused"


class Tier(IntEnum):
    """Where a request stands in the `goodput` order. The other orders have only the first."""

    FIRST = 0  # It has waited long, and nothing may overtake it.
    OWED = 1  # Prompts of its size have had too few answers.
    TIMELY = 2  # It can still meet its first-token target.
    LATE = 3
    BATCH = 4


@dataclass(slots=True, eq=False)
class Ticket:
    id: str  # Unique within this gateway.
    principal: Principal
    demand: Demand
    service_class: ServiceClass = ServiceClass.INTERACTIVE
    only_replica: str | None = None  # Set for a request that builds on one replica's state.

    # Admission fills in the rest.
    model: str = ""
    targets: Targets = NO_TARGETS
    lengths: AnswerLengths = NO_ANSWER
    number: int = 0
    sequences: int = 1
    prompt_tokens: int = 0
    limit_tokens: int = 0  # The most that one sequence is taken to generate.
    output_tokens: int = 0  # The forecast for one sequence.
    kv_tokens: int = 0  # The forecast for the whole request.
    reserved_tokens: int = 0  # Of its principal's token budgets.
    context_tokens: float = 0  # What its replica must hold, if some cannot.
    arrived_at: float = 0.0
    deadline: float = 0.0
    review_at: float = 0.0  # When to look at it again, if it still waits.
    tier: Tier = Tier.FIRST
    cost: int = 0  # Orders it within its tier.
    waiting: bool = False
    held_by: Limit = Limit.NONE  # What last kept it waiting.
    refusal: Refused | None = None
    replica: "Replica | None" = None
    tried: tuple["Replica", ...] = ()
    cached_tokens: int = 0  # Expected in the replica's cache.
    shadow_mark: float = 0.0
    admitted_at: float | None = None
    first_token_at: float | None = None
    last_token_at: float = 0.0
    tokens_per_event: float = 1.0
    generated_tokens: float = 0  # Seen so far, over all sequences.
    charged: Usage | None = None  # What it cost in the end.
    outcome: Outcome | None = None

    @property
    def is_confined(self) -> bool:
        """Whether some of its model's replicas are of no use to it."""
        return bool(self.tried or self.only_replica or self.context_tokens)

    @property
    def shown_tokens(self) -> int:
        """Return the output that its events stand for, and no more than it could have had."""
        tokens, limit = round(self.generated_tokens), self.demand.max_new_tokens
        events = round(self.events)
        return min(tokens, max(events, limit * self.sequences)) if limit else tokens

    @property
    def events(self) -> float:
        return self.generated_tokens / self.tokens_per_event

    def is_aged(self, now: float) -> bool:
        """Whether it has used up half of the time that it may wait."""
        return now - self.arrived_at >= self.deadline - now
