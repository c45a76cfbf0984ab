import pytest

from policies import admission


def skip_if_compiled():
    """Call this before replacing a method of a policy. `make test` skips nothing."""
    if not admission.__file__.endswith(".py"):
        pytest.skip("It replaces a method, which a compiled class does not allow.")
