"""What can keep a waiting request off a replica."""

from enum import StrEnum


class Limit(StrEnum):
    NONE = "none"
    KNEE = "knee"
    KV_POOL = "kv_pool"
    TIME_PER_TOKEN = "time_per_token"
    FIRST_TOKEN = "first_token"
    PACING = "pacing"
