"""Runs test files on a torch with some of the patches, and remembers the results."""

import hashlib
import json
import queue
import shutil
from collections.abc import Mapping
from pathlib import Path

from torch_patches import series, tree
from torch_patches.apply import write
from torch_patches.files import replace_file
from torch_patches.series import Patch

from . import outcomes
from .closures import Trees
from .outcomes import Report


LOGS = series.ROOT / "build/bite"


class Runner:
    def __init__(self, trees: Trees, jobs: int, *, again: bool = False) -> None:
        self.trees, self.again = trees, again
        self.cache = outcomes.cache_folder() / "bite"
        self.environment = outcomes.environment()
        # Inductor keys its precompiled header and its kernels on the path of torch's
        # headers, so each job builds all of its trees at one path.
        self.folders: queue.SimpleQueue[Path] = queue.SimpleQueue()
        for job in range(jobs):
            self.folders.put(LOGS / f".job-{job}")

    def run(self, patch: Patch, tests: str, torch: str, side: str) -> Report:
        """Runs the patch's tests, as the tree `tests` has them, on the tree `torch`."""
        files = {p: text or b"" for p, text in self.trees.files(tests, "test").items()}
        report: Report = {}
        folder, built = self.folders.get(), False
        try:
            for path in filter(series.is_test, patch.new_files):
                used = _used_by(path, files)
                facts = self.environment, self.trees.torch_hash(torch), path, used
                key = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
                cached = self.cache / f"{key}.json"
                if cached.exists() and not self.again:
                    found = json.loads(cached.read_bytes())
                else:
                    if not built:
                        self._build(folder, torch)
                        built = True
                    log = LOGS / patch.name / f"{Path(path).stem}.{side}.log"
                    found = _run(folder, path, used, log)
                    # A failure with the patch may be the machine's, so it is run again.
                    if side != "with" or all(o != "failed" for o, _ in found.values()):
                        self.cache.mkdir(parents=True, exist_ok=True)
                        replace_file(cached, json.dumps(found, indent=0).encode())
                report |= {f"{path}::{test}": result for test, result in found.items()}
        finally:
            self.folders.put(folder)
        return report

    def _build(self, folder: Path, torch: str) -> None:
        shutil.rmtree(folder / "site", ignore_errors=True)
        tree.build(folder / "site", self.trees.stock, self.trees.files(torch, "torch"))


def _used_by(path: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A test file, and those that it names, directly or not."""
    used = [path]
    for user in used:
        names = (p for p in files if Path(p).stem.encode() in files[user])
        used += [name for name in names if name not in used]
    return {name: files[name] for name in sorted(used)}


def _run(folder: Path, path: str, files: Mapping[str, bytes], log: Path) -> Report:
    shutil.rmtree(folder / "test", ignore_errors=True)
    for name, content in files.items():
        write(folder / name, content)
    # Kernels are kept, in folders of two letters: their key is their source. A hit in
    # a cache of graphs would skip the very code that a patch changes.
    for graphs in folder.glob("compiled/???*"):
        shutil.rmtree(graphs, ignore_errors=True)
    env = {
        "TORCH_PATCHES": "off",
        "PYTHONPATH": str(folder / "site"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled"),
    }
    return outcomes.report_file(folder / path, log, env, ("-p", "no:logging"))
