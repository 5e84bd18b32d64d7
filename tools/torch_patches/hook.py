"""The start-up hook, which sends `import torch` to the patched tree.

Every interpreter of the environment runs `install`, so this module imports nothing that
Python has not loaded already, and decides nothing before torch is asked for.

Environments keep their `.pth` file and manifest across upgrades of the tool. The name
and argument of `install`, and manifests of every format, must therefore keep working.
"""

import os
import sys


TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

MANIFEST = "current/manifest.json"
FORMAT = 1
OFF = ("off", "0", "false", "no")


def install(home: str) -> None:
    # site reads the .pth files of a virtual environment twice.
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(home))


def switched_off() -> bool:
    value = os.environ.get("TORCH_PATCHES", "")
    return value.strip().lower() in OFF


def obstacle(manifest: "dict[str, Any]") -> str | None:
    """Why the tree must not be used with the torch that is installed now."""
    if manifest["format"] > FORMAT:
        return "a newer torch-patches enabled the series"
    stock = _stock_folder()
    version = os.path.join(manifest["site"], "torch", "version.py")
    if (
        stock is None
        or not os.path.exists(version)
        or not os.path.exists(manifest["metadata"])
        or os.path.realpath(f"{stock}/version.py") != os.path.realpath(version)
        or _read(version) != manifest["version_py"]
    ):
        return f"torch is no longer the {manifest['version']} that was patched"
    if not os.path.exists(os.path.join(manifest["tree"], "torch", "__init__.py")):
        return f"the patched tree {manifest['tree']} is gone"
    return None


class _Finder:
    def __init__(self, home: str) -> None:
        self.home = home
        self.decided = False
        self.tree: str | None = None

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "torch":
            return None
        if not self.decided:
            self.decided = True
            self.tree = self._choose_tree()
        return None if self.tree is None else _find_torch([self.tree])

    def _choose_tree(self) -> str | None:
        if switched_off():
            return None
        try:
            manifest = _hold(self.home)
            reason = obstacle(manifest)
            if reason is None:
                # Inductor's workers inherit their parent's tree through PYTHONPATH.
                installed = os.path.join(manifest["site"], "torch")
                inherited = not os.path.samefile(str(_stock_folder()), installed)
                return None if inherited else manifest["tree"]
        except FileNotFoundError:
            if not _still_enabled(self.home):
                return None
            reason = f"its state in {self.home} is gone"
        except (OSError, ValueError, KeyError) as error:
            reason = f"its state in {self.home} cannot be read ({error!r})"
        import warnings

        warnings.warn(
            f"torch-patches: {reason}, so this is stock torch. "
            "Run `torch-patches enable` or `torch-patches disable`.",
            stacklevel=1,
        )
        return None


def _still_enabled(home: str) -> bool:
    """Tells a deleted tree, or a moved environment, from a `disable` since start-up."""
    if os.path.exists(home):
        return os.path.lexists(os.path.join(home, "current"))
    return any(os.path.exists(f"{site}/torch-patches.pth") for site in sys.path)


def _hold(home: str) -> "dict[str, Any]":
    """Reads the manifest, and keeps its tree from being deleted until this process ends.

    torch imports much of itself lazily, long after `disable` may have run.
    """
    import fcntl
    import json

    path = os.path.join(home, MANIFEST)
    while True:
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
        fcntl.flock(folder, fcntl.LOCK_SH)
        manifest = _read(path)
        if os.path.samestat(os.fstat(folder), os.stat(os.path.dirname(path))):
            return json.loads(manifest)
        os.close(folder)  # another tree took over in the meantime


def _find_torch(search: list[str] | None) -> "ModuleSpec | None":
    from importlib.machinery import PathFinder

    return PathFinder.find_spec("torch", search)


def _stock_folder() -> str | None:
    """Where `import torch` would go without the hook."""
    spec = _find_torch(None)
    return os.path.dirname(spec.origin) if spec and spec.origin else None


def _read(path: str) -> str:
    with open(path, encoding="utf-8") as file:
        return file.read()
