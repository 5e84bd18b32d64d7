"""Fetches PyTorch 2.8.0's tests, the newest that are published outside its repository."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from torch_patches.errors import Refusal


PACKAGE = "pytorch=2.8.0=cpu_generic_py311_h63106fc_0"
SHA256 = "7fbfc7db0906848bb82e595068926a635a90bf2f123a9a2a22a86cfa98f7935b"

# File, pattern and replacement of each edit that the tests need to run on the base.
EDITS = (
    # The base has no named tensors, and so none of their overloads.
    ("export/testing.py", r"^    aten\.\w+\.\w*(?:[Dd]imname|names)\w*,\n", ""),
    # These take a device, but are only instantiated for accelerators.
    ("dynamo/test_activation_checkpointing.py", r"^devices = \[", r'\g<0>"cpu", '),
    ("dynamo/test_activation_checkpointing.py", r"^    @requires_cuda\n", ""),
)


def fetch(cache: Path) -> Path:
    """The folder of tests, downloaded into `cache` unless it is there already."""
    key = hashlib.sha256(repr((SHA256, EDITS)).encode()).hexdigest()[:16]
    suite = cache / f"tests-{key}"
    if not suite.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            tests = _download(Path(scratch))
            for name, pattern, replacement in EDITS:
                text = (tests / name).read_text(encoding="utf-8")
                text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
                (tests / name).write_text(text, encoding="utf-8")
            tests.parent.rename(suite)
    return suite / "test"


def _download(scratch: Path) -> Path:
    if shutil.which("micromamba") is None:
        raise Refusal(
            "micromamba is needed to fetch PyTorch's tests: install it, or name a "
            "checkout with PYTORCH=path"
        )
    print(f"Fetching {PACKAGE} from conda-forge", flush=True)
    packages = scratch / "packages"
    command = [
        *("micromamba", "create", "--yes", "--quiet", "--no-deps", PACKAGE),
        *("--prefix", str(scratch / "env"), "--platform", "linux-64"),
        *("--override-channels", "--channel", "conda-forge"),
    ]
    env = {**os.environ, "CONDA_PKGS_DIRS": str(packages)}
    if subprocess.run(command, env=env).returncode:
        raise Refusal(f"micromamba could not fetch {PACKAGE}: see its error above")
    (archive,) = packages.rglob("pytorch-*.conda")
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    if digest != SHA256:
        raise Refusal(f"{archive.name} has the sha256 {digest}, not {SHA256}")
    return archive.with_suffix("") / "info/test/test"
