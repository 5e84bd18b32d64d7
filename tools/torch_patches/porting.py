"""Carries the series from each release to the one before it.

A port is made from the next newer one, so a conflict is resolved once, at the release
where PyTorch's code changed.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import conflicts, install, overlay, port_tree, ports, series, tree as trees
from .apply import applied, diff_paths, difference, edited_paths, Files
from .errors import Refusal
from .files import locked, write_all
from .git import GitError
from .install import Install
from .port_inputs import Inputs, Merge
from .port_tree import PortTree
from .ports import Port
from .series import Patch


RELEASES = series.ROOT / "build/releases"

_HEADER = (
    "Made by `make port` from the series and the other files here. Do not edit.\n\n"
)


@dataclass(frozen=True)
class _Ported:
    """The series on a release: each file that it adds or changes."""

    port: Port
    stock: Install
    files: Files


def port(*, check: bool = False, edit: str | None = None) -> list[str]:
    """Brings the ports up to date, and returns the paths that changed.

    With `check` it writes nothing, and refuses if it would. `edit` names a release to
    make a work tree for.
    """
    if not series.IS_CHECKOUT:
        raise Refusal("run `torch-patches port` in a clone of the series")
    wanted = ports.require(edit, "the release to edit") if edit else None
    if wanted and wanted.folder is None:
        raise Refusal(f"torch {edit} has no port: edit the series in worktree/")
    with locked(series.ROOT):
        patches = series.read()
        base, *older = ports.read()
        _check_names(older, patches)
        stock = _stock(series.BASE)
        history = list(_history(patches, stock))
        newer = _Ported(base, stock, history[-1])
        changed = []
        for this in older:
            stock = _stock(this.releases[0])
            tree = PortTree(this, stock)
            if not check and (edits := tree.edits()):
                changed += _write(edits)
                tree.remember_inputs()
            merge = _merge(newer, this, stock, patches, history)
            inputs = Inputs.read(this)
            files, obstacle = inputs.build(merge, stock)
            if not check and (obstacle or this == wanted or tree.exists()):
                tree.update(merge, files)
            if obstacle:
                step = "run `make port`" if check else tree.advice()
                raise Refusal(f"{this.folder} {obstacle}: {step}")
            newer = _Ported(this, stock, files)
            unused: Files = dict.fromkeys(inputs.unused(merge))
            changes = {this.diff_path: _diff(newer, patches), **unused}
            if check:
                _require_current(changes)
            else:
                changed += _write(changes)
                tree.remember_inputs()
            for release in this.releases[1:]:
                _require_fit(this, patches, release)
    return changed


def develop() -> Path:
    """Turns on the work tree of the installed release's port, and returns its path."""
    stock, this = install.supported()
    path = port_tree.path(this)
    if not path.exists():
        port(edit=stock.release)
    trees.link(path, stock, stock.built())
    overlay.enable_work_tree(path, stock)
    return path


def _stock(release: str) -> Install:
    folder = RELEASES / release
    if not folder.exists():
        print(f"Fetching torch {release}", file=sys.stderr)
        partial = folder.with_name(f"{release}.partial")
        options = "--quiet", "--no-deps", "--no-cache", "--reinstall"
        uv = sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable
        command = *uv, *options, "--target", partial, f"torch=={release}"
        if subprocess.run(command).returncode:
            raise Refusal(f"uv could not fetch torch {release}: see its error above")
        shutil.rmtree(partial / "torch/lib")  # nine tenths of it, and no source
        partial.rename(folder)
    return install.find(folder)


def _history(patches: Sequence[Patch], stock: Install) -> Iterator[Files]:
    """The series' files on the base before the first patch, and after each."""
    files: Files = {path: stock.read(path) for path in edited_paths(patches)}
    yield files
    for patch in patches:
        try:
            files = applied(files, patch.edits, patch.name) | {**patch.new_files}
        except GitError as error:
            raise Refusal(
                f"{patch.name} does not apply ({error.cause}): restore the patch"
            ) from None
        yield files


def _merge(
    newer: _Ported,
    this: Port,
    stock: Install,
    patches: Sequence[Patch],
    history: Sequence[Files],
) -> Merge:
    files = dict(newer.files)
    kept = this.new_files(patches)
    for number, patch in reversed(list(enumerate(patches))):
        if patch.name in this.left_out and patch.name not in newer.port.left_out:
            for path in patch.new_files.keys() - kept:
                files.pop(path, None)
            if not patch.edits or patch.name in this.removed_by_hand:
                continue
            for path in diff_paths(patch.edits, patch.name):
                if path.startswith("torch/") and path in files:
                    sides = (
                        history[number + 1][path],
                        history[number][path],
                        files[path],
                    )
                    files[path] = _without(this, patch, path, *map(_text, sides))
    return {
        path: conflicts.merge(
            path, *map(_text, (newer.stock.read(path), content, stock.read(path)))
        )
        for path, content in sorted(files.items())
        if content != newer.stock.read(path)
    }


def _without(this: Port, patch: Patch, path: str, *sides: str) -> bytes:
    merged = conflicts.merge(path, *sides)
    if conflicts.among(merged):
        raise Refusal(
            f"{this.folder} leaves out {patch.name}, but its lines in {path} were "
            "changed again, by a later patch or a newer port: leave that patch out "
            "too, or list this one under removed_by_hand"
        )
    return conflicts.join(merged, {}).encode()


def _diff(ported: _Ported, patches: Sequence[Patch]) -> bytes:
    start: Files = {path: ported.stock.read(path) for path in ported.files}
    start.update(ported.port.new_files(patches))
    return (_HEADER + difference(start, ported.files)).encode()


def _check_names(older: Sequence[Port], patches: Sequence[Patch]) -> None:
    names = {patch.name for patch in patches}
    for this in older:
        tests = this.new_files(patches)
        for name in sorted(this.left_out.keys() - names):
            raise Refusal(
                f"{this.folder}/port.toml leaves out {name}, which is no patch of the "
                "series: correct or delete that line"
            )
        for test in this.failing_tests:
            path = test.partition("::")[0]
            if path not in tests and series.read_file(path) is None:
                raise Refusal(
                    f"{this.folder}/port.toml lists a test in {path}, which does not "
                    "exist: correct or delete that line"
                )


def _require_fit(this: Port, patches: Sequence[Patch], release: str) -> None:
    stock = _stock(release)
    try:
        this.files(patches, stock.read)
    except Refusal:
        raise Refusal(
            f"torch {release} differs from {this.releases[0]} in a file that "
            f"{this.folder} edits: give it a folder of its own"
        ) from None


def _require_current(changes: Mapping[str, bytes | None]) -> None:
    for path, content in changes.items():
        if series.read_file(path) != content:
            state = "resolves no conflict" if content is None else "is out of date"
            raise Refusal(f"{path} {state}: run `make port`")


def _write(changes: Mapping[str, bytes | None]) -> list[str]:
    changes = {p: new for p, new in changes.items() if series.read_file(p) != new}
    write_all(series.ROOT, changes)
    return list(changes)


def _text(content: bytes | None) -> str:
    return (content or b"").decode()
