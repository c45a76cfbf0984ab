import pytest

from tests.support.redis import RedisServer


@pytest.fixture(scope="session")
def shared_redis():
    """For tests that do it no harm, each under its own namespace."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def own_redis():
    with RedisServer() as server:
        yield server
