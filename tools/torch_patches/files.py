"""Writes that either happen whole or not at all."""

import contextlib
import fcntl
import os
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Generator[BinaryIO]:
    """A file that takes the place of `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_all(root: Path, changes: Mapping[str, bytes | None]) -> None:
    """Writes files, and deletes those that are None."""
    # Nothing is replaced before all is written, in case the disk fills up.
    with contextlib.ExitStack() as stack:
        for path, content in reversed(list(changes.items())):
            if content is not None:
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(replacing(root / path))
                file.write(content)
                file.flush()
    for path, content in changes.items():
        if content is None:
            (root / path).unlink()


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool = True) -> Generator[None]:
    """Excludes other processes. The kernel releases the lock if this one is killed."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
