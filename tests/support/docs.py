"""The commands that the docs show, so that tests can run those very words."""

import re

from tests.support.programs import REPOSITORY


def page(name):
    return (REPOSITORY / "docs" / name).read_text()


def block(name, containing):
    """Return the one fenced block of a page that has this text."""
    blocks = re.findall(r"^```\w*\n(.*?)^```", page(name), re.DOTALL | re.MULTILINE)
    (found,) = [each for each in blocks if containing in each]
    return found
