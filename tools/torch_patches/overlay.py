"""Turns a patched tree on and off for this environment.

site-packages/torch-patches.pth     starts the hook
site-packages/torch-patches/
    current -> ID                   the switch: moving this link is the only step
    ID/manifest.json                that changes what `import torch` gives
    ID/torch/                       absent if the manifest names a work tree
"""

import compileall
import contextlib
import json
import shutil
import site
import sysconfig
import uuid
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from . import hook, install, ports, series, tree
from .errors import Refusal
from .files import locked, replace_file


# The file outlives an uninstall of the tool, as by `uv sync`. What it does then stays a
# string, so that no other start-up pays for compiling it.
_START_UP = """\
try:
    from torch_patches.hook import install
except Exception as error:
    exec({orphaned!a}, {{"home": {home!a}, "cause": str(error)}})
else:
    install({home!a})
"""

_ORPHANED = f"""\
import os, sys

class TorchPatchesWarner:
    done = False

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self.done:
            return None
        self.done = True
        switch = os.environ.get("TORCH_PATCHES", "").strip().lower()
        if switch not in {hook.OFF!a} and os.path.lexists(home + "/current"):
            import warnings

            warnings.warn_explicit(
                f"torch-patches: the series is enabled but cannot load ({{cause}}), so "
                "this is stock torch. Install torch-patches again, or delete "
                f"{{home}}.pth.",
                UserWarning, "torch-patches", 0,
            )

if not any(type(finder).__name__ == "TorchPatchesWarner" for finder in sys.meta_path):
    sys.meta_path.insert(0, TorchPatchesWarner())
"""


def _site_packages() -> Path:
    user_site = site.getusersitepackages()
    if Path(__file__).is_relative_to(user_site):
        return Path(user_site)
    return Path(sysconfig.get_path("purelib"))


HOME = _site_packages() / "torch-patches"
_PTH = HOME.with_suffix(".pth")
_CURRENT = HOME / "current"


def enable() -> list[series.Patch]:
    """Returns the patches that are on."""
    (stock, port), patches = install.supported(), series.read()
    patched = port.sources(patches, stock.read)
    with _changing():
        folder = _new_folder()
        tree.build(folder, stock, patched)
        _switch(folder, folder, stock, port.digest(patches), contents(port, patches))
    return port.kept(patches)


def enable_work_tree(path: Path, stock: install.Install) -> None:
    with _changing():
        _switch(_new_folder(), path, stock, None, {"patches": []})


def disable() -> None:
    if HOME.exists() or _PTH.exists():
        with _changing():
            _CURRENT.unlink(missing_ok=True)


def manifest() -> dict[str, Any] | None:
    try:
        return json.loads((HOME / hook.MANIFEST).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        raise Refusal(f"{HOME} is damaged: run `torch-patches enable` again") from None


def contents(port: ports.Port, patches: Sequence[series.Patch]) -> dict[str, Any]:
    """What the manifest and `status` say of the patches."""
    kept = [{"name": p.name, "subject": p.subject} for p in port.kept(patches)]
    return {"patches": kept, **port.lacks()}


def why_off() -> str | None:
    """Why `import torch` would give stock torch in this process, if it would."""
    state = manifest()
    if state is None or not _PTH.exists():
        return "the series is not enabled"
    return "TORCH_PATCHES is off" if hook.switched_off() else hook.obstacle(state)


@contextlib.contextmanager
def _changing() -> Generator[None]:
    with locked(HOME.parent):
        HOME.mkdir(exist_ok=True)
        try:
            yield
        finally:
            _sweep()


def _new_folder() -> Path:
    folder = HOME / uuid.uuid4().hex[:8]
    folder.mkdir()
    return folder


def _switch(
    folder: Path,
    patched: Path,
    stock: install.Install,
    digest: str | None,
    listed: dict[str, Any],
) -> None:
    (record,) = (path for path in stock.hashes if path.endswith(".dist-info/RECORD"))
    state = {
        "format": hook.FORMAT,
        "tree": str(patched),
        "site": str(stock.site),
        "metadata": str(stock.site / record),
        "version": stock.version,
        "version_py": (stock.site / "torch/version.py").read_text(encoding="utf-8"),
        # None for a work tree, whose patches are whichever commits it has.
        "series": digest,
        **listed,
    }
    replace_file(folder / "manifest.json", json.dumps(state, indent=2).encode())
    # Under PYTHONDONTWRITEBYTECODE, every interpreter would compile the hook again.
    for module in ("__init__.py", "hook.py"):
        compileall.compile_file(Path(__file__).with_name(module), quiet=2)
    start_up = _START_UP.format(home=str(HOME), orphaned=_ORPHANED)
    replace_file(_PTH, f"import sys; exec({start_up!a}, {{}})\n".encode())
    link = folder / "link"
    link.symlink_to(folder.name)
    link.replace(_CURRENT)


def _sweep() -> None:
    """Deletes what is neither current nor in use, be it old or left by a failure."""
    for folder in HOME.iterdir():
        if folder.is_dir() and folder.resolve() != _CURRENT.resolve():
            with contextlib.suppress(BlockingIOError), locked(folder, wait=False):
                shutil.rmtree(folder)
    if not _CURRENT.exists():
        _PTH.unlink(missing_ok=True)
    if not any(HOME.iterdir()):
        HOME.rmdir()
