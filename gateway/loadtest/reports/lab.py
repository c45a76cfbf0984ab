"""The `lab` extra: rich and matplotlib, which serving does without."""

from importlib.util import find_spec

from gateway.errors import UsageError

ADVICE = "tables and plots need rich and matplotlib: pip install 'kneegate[lab]'"


def is_installed() -> bool:
    return all(map(find_spec, ("rich", "matplotlib")))


def require() -> None:
    """Call this before the work whose result is to be shown, so that none is lost."""
    if not is_installed():
        raise UsageError(ADVICE)
