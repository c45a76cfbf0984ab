"""When a request that is still open counts as late."""

import pytest

from policies.config import Config
from policies.lateness import is_overdue
from tests.support.desk import Desk


@pytest.mark.parametrize(
    ("asked", "overdue"),
    [
        ({"limit": 100}, [False, True, True]),
        ({"limit": 100, "streamed": False}, [False, False, True]),
        ({"limit": None, "streamed": False}, [False, False, False]),
        ({"limit": 0, "streamed": False}, [False, True, True]),
    ],
    ids=["stream", "whole answer", "no limit", "embedding"],
)
def test_a_running_request_is_overdue_once_no_answer_could_be_on_target(asked, overdue):
    ticket = Desk(Config(target_ttft_s=2, target_tpot_s=0.1)).send(**asked)
    assert [is_overdue(ticket, now) for now in (1, 3, 13)] == overdue
