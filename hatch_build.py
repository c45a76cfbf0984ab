"""Compiles the modules that every request runs through, from the same source, with mypyc.

It is off unless HATCH_BUILD_HOOKS_ENABLE=1, so a plain install needs no compiler. Nothing is
written to the source tree, where a compiled module would hide later edits to its source.
Run as a script, it only checks that mypyc takes the source.
"""

import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from mypyc.build import mypycify
from setuptools import Distribution, Extension

_COMPILED = (
    "gateway/admin/histogram.py",
    "gateway/admin/recorder.py",
    "gateway/ledger/memory.py",
    "gateway/ledger/shared.py",
    "gateway/proxy/*.py",
    "policies/*.py",
    "policies/kv/*.py",
    "policies/sessions/*.py",
    "policies/slo/*.py",
)
_INTERPRETED = (
    # Their objects are pickled, which those of a compiled class mostly cannot be.
    *(f"gateway/proxy/{name}.py" for name in ("errors", "routes")),
    *(f"policies/{name}.py" for name in ("config", "engine", "principal", "refusal")),
    "policies/sessions/note.py",  # pydantic reads its annotations, which compiling drops.
    # They would gain nothing.
    *(f"gateway/proxy/{name}.py" for name in ("decoding", "port", "tls", "tokenizer", "worker")),
    *(f"{name}/__init__.py" for name in ("gateway/proxy", "policies")),
    *(f"policies/{name}/__init__.py" for name in ("kv", "sessions")),
)
# The extras need not be installed.
_MYPY_FLAGS = ("--follow-imports=silent", "--ignore-missing-imports", "--no-warn-unused-configs")


class Compiling(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        self._directory = tempfile.TemporaryDirectory()  # It must outlast the wheel's writing.
        work = Path(self._directory.name)
        command = Distribution({"ext_modules": _translated(work)}).get_command_obj("build_ext")
        command.build_lib, command.build_temp = str(work / "built"), str(work / "objects")
        command.ensure_finalized()
        command.run()
        for library in Path(command.build_lib).rglob("*.so"):
            build_data["force_include"][str(library)] = str(library.relative_to(command.build_lib))
        build_data["infer_tag"], build_data["pure_python"] = True, False


def _translated(work: Path) -> list[Extension]:
    paths = {str(path) for pattern in _COMPILED for path in Path().glob(pattern)}
    return mypycify(
        [*_MYPY_FLAGS, f"--cache-dir={work / 'cache'}", *sorted(paths.difference(_INTERPRETED))],
        opt_level="2",
        debug_level="0",
        group_name="kneegate",
        target_dir=str(work / "c"),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        _translated(Path(directory))
