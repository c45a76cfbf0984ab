from tests.ledger.conftest import shared_redis

__all__ = ["shared_redis"]
