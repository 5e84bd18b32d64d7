"""lintrunner's adapter for ruff and pyrefly.

The series is checked in a patched tree, where its imports resolve. In a file that
PyTorch already has, only the lines that the patches add are reported.
"""

import argparse
import dataclasses
import difflib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch_patches import checkout_edits, install, series, tree
from torch_patches.apply import patched_sources
from torch_patches.errors import Refusal, reported
from torch_patches.trailers import UPSTREAM_FORMS


# Relative to the root, because ruff expands variables in this path.
CONFIG = "pyproject.toml"


@dataclasses.dataclass(frozen=True)
class Finding:
    path: Path
    line: int
    name: str
    description: str


# Takes files, and the patched tree to resolve their imports in.
Linter = Callable[[Sequence[Path], Path], Iterator[Finding]]


def _output(tool: str, *args: str | Path, stdin: str = "") -> str:
    command = [sys.executable, "-m", tool, *map(str, args)]
    result = subprocess.run(
        command, cwd=series.ROOT, input=stdin, capture_output=True, encoding="utf-8"
    )
    if result.returncode > 1 or (result.returncode and not result.stdout):
        raise Refusal(f"{tool} failed: {result.stderr}")
    return result.stdout


def ruff(files: Sequence[Path], patched: Path) -> Iterator[Finding]:
    options = "--config", CONFIG, "--output-format=json", "--no-cache"
    for found in json.loads(_output("ruff", "check", *options, *files)):
        line = found["location"]["row"]
        yield Finding(Path(found["filename"]), line, found["code"], found["message"])


def ruff_format(files: Sequence[Path], patched: Path) -> Iterator[Finding]:
    for file in files:
        text = file.read_text(encoding="utf-8")
        wanted = _output("ruff", "format", "--config", CONFIG, "-", stdin=text)
        for old, new in _differences(text, wanted):
            advice = "\n".join(["ruff format gives:", *new])
            for line in old or [old.start]:
                yield Finding(file, line, "format", advice)


def pyrefly(files: Sequence[Path], patched: Path) -> Iterator[Finding]:
    options = (
        *("--config", CONFIG, "--output-format=json", "--relative-to=/"),
        *("--python-interpreter-path", sys.executable, "--search-path", patched),
        *("--search-path", series.ROOT / "tools"),
    )
    for found in json.loads(_output("pyrefly", "check", *options, *files))["errors"]:
        path = Path("/", found["path"])
        yield Finding(path, found["line"], found["name"], found["description"])


def trailers(patches: Sequence[series.Patch]) -> Iterator[Finding]:
    """What the tool lets pass, so that older work trees open, but the series must not."""
    held_back = {patch.name for patch in patches if patch.upstream.startswith("no")}
    for patch in patches:
        file = series.ROOT / f"patches/{patch.name}.patch"
        if not patch.upstream:
            yield Finding(file, 1, "upstream", f"add the trailer {UPSTREAM_FORMS}")
        if patch.upstream == "yes":
            for name in filter(held_back.__contains__, patch.needs):
                text = (
                    f"it needs {name}, which is not for upstream: write `Upstream: no`"
                )
                yield Finding(file, 1, "needs", text)


LINTERS: dict[str, Linter] = {"RUFF": ruff, "FORMAT": ruff_format, "PYREFLY": pyrefly}


def _differences(old: str, new: str) -> Iterator[tuple[range, list[str]]]:
    """The line numbers of each run of `old` that `new` lacks, and what it has there."""
    a, b = old.splitlines(), new.splitlines()
    if a != b:
        for tag, i, j, k, m in difflib.SequenceMatcher(None, a, b, False).get_opcodes():
            if tag != "equal":
                yield range(i + 1, j + 1), b[k:m]


def _in_patch(found: Finding, path: str, patches: Sequence[series.Patch]) -> Finding:
    """Moves a finding in a patched file to the patch that adds its line."""
    added = "+" + found.path.read_text(encoding="utf-8").splitlines()[found.line - 1]
    touching = [patch for patch in patches if f"+++ b/{path}\n" in patch.edits]
    patch = next((p for p in touching if f"\n{added}\n" in p.edits), touching[-1])
    file = series.ROOT / f"patches/{patch.name}.patch"
    lines = file.read_text(encoding="utf-8").splitlines()
    line = lines.index(added) + 1 if added in lines else 1
    return Finding(file, line, found.name, f"{path}:{found.line}: {found.description}")


def lint(linter: Linter, paths: Sequence[Path]) -> Iterator[Finding]:
    stock, patches = install.base(), series.read()
    sources = patched_sources(patches, stock.read)
    files = [path for path in paths if path.suffix == ".py"]
    of_series = [path for path in files if path.is_relative_to(series.ROOT / "torch")]
    files = [path for path in files if path not in of_series]
    with tempfile.TemporaryDirectory() as scratch:
        patched = Path(scratch).resolve()
        tree.build(patched, stock, sources)
        if of_series or any(path.suffix == ".patch" for path in paths):
            files += [patched / p for p in sources if sources[p] and p.endswith(".py")]
        added: dict[str, set[int]] = {}
        for found in linter(files, patched) if files else ():
            if not found.path.is_relative_to(patched):
                yield found
                continue
            path = found.path.relative_to(patched).as_posix()
            if (original := stock.read(path)) is None:
                yield dataclasses.replace(found, path=series.ROOT / path)
                continue
            if path not in added:
                runs = _differences(found.path.read_text("utf-8"), original.decode())
                added[path] = {line for run, _ in runs for line in run}
            if found.line in added[path]:
                yield _in_patch(found, path, patches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, fromfile_prefix_chars="@")
    parser.add_argument("code", choices=[*LINTERS, "SERIES"])
    parser.add_argument("paths", nargs="*", type=Path)
    args = parser.parse_args()
    if args.code == "SERIES":
        patches = series.read()
        checkout_edits.read(patches)  # refuses a file that belongs to no patch
        findings = trailers(patches)
    else:
        findings = lint(LINTERS[args.code], [path.resolve() for path in args.paths])
    for found in findings:
        message = dataclasses.asdict(found) | {"path": str(found.path)}
        print(json.dumps(message | {"code": args.code, "severity": "error"}))


if __name__ == "__main__":
    sys.exit(reported(main))
