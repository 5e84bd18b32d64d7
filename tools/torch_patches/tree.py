"""Builds a whole `torch` tree that shares what it can with the install.

Dynamo decides what to trace from file paths, so patched modules cannot sit apart.
"""

import contextlib
import importlib.util
import os
import py_compile
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from .apply import write
from .errors import Refusal
from .install import Install


def build(tree: Path, install: Install, patched: Mapping[str, bytes | None]) -> None:
    """Fills `tree` with the patched files, and with links to all the others."""
    unchanged = [path for path in install.sources() if path not in patched]
    link(tree, install, [*unchanged, *install.built(), *bytecode(install, unchanged)])
    for path, content in patched.items():
        if content is not None:
            write(tree / path, content)
    try:
        precompile(tree, patched)
    except py_compile.PyCompileError as error:
        raise Refusal(
            f"the series leaves a file that is not Python ({error.exc_value}): mend it"
        ) from None


def link(tree: Path, install: Install, paths: Iterable[str]) -> None:
    for path in paths:
        target, name = f"{install.site}/{path}", f"{tree}/{path}"
        os.makedirs(os.path.dirname(name), exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(name) == target:
                continue
            os.unlink(name)
        os.symlink(target, name)


def bytecode(install: Install, sources: Iterable[str]) -> list[str]:
    """The install's bytecode for these files, which spares a first import compiling.

    It is linked file by file. Python replaces a stale file and never writes into it,
    whereas it would write through a link to the folder.
    """
    cached = rf"__pycache__/\1.{sys.implementation.cache_tag}.pyc"
    paths = (re.sub(r"([^/]+)\.py$", cached, p) for p in sources if p.endswith(".py"))
    return [path for path in paths if os.path.exists(f"{install.site}/{path}")]


def precompile(tree: Path, paths: Iterable[str]) -> None:
    for source in (tree / path for path in paths):
        if source.suffix == ".py" and source.exists():
            # py_compile refuses to replace a link.
            Path(importlib.util.cache_from_source(str(source))).unlink(missing_ok=True)
            py_compile.compile(str(source), doraise=True)
