"""An installed torch, found by its metadata: importing it would be slow, or find ours."""

import base64
import csv
import hashlib
import importlib.metadata
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from . import ports
from .errors import Refusal
from .series import BASE


# How a patched wheel's local version begins its last segment.
WHEEL_MARK = "patches"

# What the build made. It differs from build to build and no patch can edit it.
_BUILT = {"bin", "include", "lib", "share", "version.py"}


@dataclass(frozen=True)
class Install:
    site: Path  # the folder that holds torch/
    version: str
    hashes: dict[str, str]  # RECORD: the hash of each file, by its path from `site`

    @property
    def release(self) -> str:
        return self.version.partition("+")[0]

    def sources(self) -> list[str]:
        return [path for path in self.hashes if is_source(path)]

    def built(self) -> set[str]:
        """The files and whole folders that a patched tree links as they are."""
        paths = set(filter(None, map(_built_part, self.hashes)))
        # The libraries reach these two through paths relative to their own.
        beside = {"nvidia", "torch.libs"}
        return paths | {name for name in beside if (self.site / name).exists()}

    def read(self, path: str) -> bytes | None:
        return (self.site / path).read_bytes() if path in self.hashes else None

    def verify(self) -> None:
        for path in filter(self.hashes.__getitem__, self.sources()):
            file = self.site / path
            algorithm = self.hashes[path].partition("=")[0]
            if not file.is_file() or self.hashes[path] != record_hash(
                algorithm, hashlib.new(algorithm, file.read_bytes()).digest()
            ):
                raise Refusal(
                    f"{file} was edited or removed after torch was installed: restore "
                    f"it with `pip install --force-reinstall --no-deps torch=={self.version}`"
                )


def find(folder: Path | None = None) -> Install:
    """The torch in a folder, or else this interpreter's, of whichever version."""
    search = sys.path if folder is None else [str(folder)]
    for found in importlib.metadata.distributions(name="torch", path=search):
        record = csv.reader((found.read_text("RECORD") or "").splitlines())
        hashes = {row[0]: row[1] for row in record if row}
        site = Path(str(found.locate_file(""))).absolute()
        if "torch/__init__.py" not in hashes:
            raise Refusal(
                f"the torch in {site} was not installed from a wheel: install "
                f"torch=={BASE}, or use `torch-patches stack` on its checkout"
            )
        return Install(site, found.version, hashes)
    if folder is not None:
        raise Refusal(
            f"{folder} holds no torch: name a site-packages folder or a wheel"
        )
    raise Refusal(f"torch is not installed: run `pip install torch=={BASE}` first")


def base() -> Install:
    """The installed torch, if it is the very one that the series patches."""
    found = find()
    require_base(found.version, f"the torch in {found.site}")
    found.verify()
    return found


def supported() -> tuple[Install, ports.Port]:
    """The installed torch and its port, if it is an unchanged release that has one."""
    found = find()
    port = require_supported(found.version, f"the torch in {found.site}")
    found.verify()
    return found, port


def require_supported(version: str, what: str) -> ports.Port:
    port = ports.require(version, what)
    require_stock(version, what)
    return port


def require_base(version: str, what: str) -> None:
    if version.partition("+")[0] != BASE:
        raise Refusal(
            f"{what} is {version}, but this needs the series' base: use torch=={BASE}"
        )
    require_stock(version, what)


def require_stock(version: str, what: str) -> None:
    if version.partition("+")[2].rpartition(".")[2].startswith(WHEEL_MARK):
        raise Refusal(f"{what} is already patched ({version}): start from stock torch")


def is_source(path: str) -> bool:
    inside = path.startswith("torch/") and "/__pycache__/" not in path
    return inside and _built_part(path) is None


def record_hash(algorithm: str, digest: bytes) -> str:
    return f"{algorithm}={base64.urlsafe_b64encode(digest).decode().rstrip('=')}"


def _built_part(path: str) -> str | None:
    if not path.startswith("torch/"):
        return None
    if (top := path.split("/")[1]) in _BUILT:
        return f"torch/{top}"
    return path if PurePosixPath(path).suffix in (".so", ".dylib") else None
