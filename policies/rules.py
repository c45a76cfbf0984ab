"""What the operator asks of admission."""

from dataclasses import dataclass
from enum import StrEnum


class Order(StrEnum):
    FCFS = "fcfs"
    FAIR = "fair"
    GOODPUT = "goodput"


@dataclass(frozen=True, slots=True)
class Rules:
    max_new_tokens_clip: int = 4096
    queue_size: int = 1000
    queue_max_bytes: int = 256 * 2**20
    queue_max_age_s: float = 30.0
    batch_max_age_s: float = 300.0
    order: Order = Order.FCFS
    target_ttft_s: float | None = None
    target_tpot_s: float | None = None
    target_itl_s: float | None = None
