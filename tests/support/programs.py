"""Programs from outside Python: on PATH, or where `install-programs` put them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
SEARCH_PATH = os.pathsep.join(
    [f"{sys.prefix}/bin", os.environ["PATH"], f"{sys.prefix}/programs/bin"]
)


def program(name):
    if found := shutil.which(name, path=SEARCH_PATH):
        return found
    raise RuntimeError(f"No {name}: install it, or run the tests through make, which fetches it.")


def output_of(name, *arguments, **options):
    """Run a program to its end, by default in the repository. It must succeed."""
    options.setdefault("cwd", REPOSITORY)
    done = subprocess.run([program(name), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
