import logging

import pytest
import uvloop


def pytest_asyncio_loop_factories(config, item):
    """The data path leans on transports, so test it on the loop that `serve` uses."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def no_errors_logged(caplog):
    yield
    errors = [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]
    assert not errors
