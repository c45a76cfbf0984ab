import pytest


@pytest.fixture(scope="session", autouse=True)
def _no_users_state(tmp_path_factory):
    """For the gateways that fixtures of a wider scope start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _own_state(_no_users_state, tmp_path_factory, request):
    """Gateways save budgets there. The directory is made only if one does."""
    home = tmp_path_factory.getbasetemp() / "states" / f"{id(request.node):x}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(home))
        yield
