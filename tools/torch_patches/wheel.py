"""Writes a patched copy of a torch wheel, one chunk at a time."""

import contextlib
import csv
import email
import hashlib
import io
import re
import sys
import zipfile
import zlib
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import IO

from . import install, series
from .errors import Refusal
from .files import replacing


_CHUNK = 1 << 20


@contextlib.contextmanager
def opened(path: Path) -> Generator[tuple[zipfile.ZipFile, str, str]]:
    """A torch wheel, the name of its .dist-info folder, and its version."""
    if not path.is_file():
        raise Refusal(f"{path} is not a file: name a wheel, as `pip download` fetches")
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            found = re.search(
                r"^(torch-[^/]+\.dist-info)/METADATA$", "\n".join(names), re.M
            )
            if not found or f"{found[1]}/RECORD" not in names:
                raise Refusal(f"{path} is not a wheel of torch: name one that is")
            metadata = email.message_from_bytes(archive.read(found[0]))
            yield archive, found[1], metadata["Version"]
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise Refusal(
            f"{path} is truncated or damaged ({error}): download it again"
        ) from None


def build(path: Path, folder: Path) -> Path:
    patches = series.read()
    with opened(path) as (source, info, version):
        port = install.require_supported(version, path.name)
        name = re.fullmatch(r"torch-[^-]+((?:-[^-]+){3,4}\.whl)", path.name)
        if name is None:
            raise Refusal(f"{path.name} lacks a wheel's tags: give it its name back")
        local = f"{install.WHEEL_MARK}{port.digest(patches)}"
        version += f"{'.' if '+' in version else '+'}{local}"

        names = set(source.namelist())
        changes = port.sources(
            patches, lambda p: source.read(p) if p in names else None
        )
        changes[f"{info}/METADATA"] = re.sub(
            rb"(?m)^Version:[^\r\n]*",
            f"Version: {version}".encode(),
            source.read(f"{info}/METADATA"),
            count=1,
        )
        folder.mkdir(parents=True, exist_ok=True)
        result = folder / f"torch-{version}{name[1]}"
        with replacing(result) as file, zipfile.ZipFile(file, "w") as target:
            _copy(source, target, changes, info, f"torch-{version}.dist-info")
    return result


def _copy(
    source: zipfile.ZipFile,
    target: zipfile.ZipFile,
    changes: Mapping[str, bytes | None],
    old_info: str,
    new_info: str,
) -> None:
    old_record = source.read(f"{old_info}/RECORD").decode().splitlines()
    expected = {row[0]: row[1] for row in csv.reader(old_record) if row}
    entries = {
        entry.filename: entry for entry in source.infolist() if not entry.is_dir()
    }
    # Signatures of the old RECORD do not hold for the new one.
    names = [
        n for n in {**entries, **changes} if not n.startswith(f"{old_info}/RECORD")
    ]
    names.sort(key=lambda name: name.startswith(old_info))
    progress = _Progress(sum(entry.file_size for entry in entries.values()))
    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")

    def add(name: str, content: IO[bytes], size: int, attributes: int) -> str:
        """Writes a file and its row of the RECORD, and returns its hash."""
        name = _renamed(name, old_info, new_info)
        entry = zipfile.ZipInfo(name)  # dated 1980, so that every run gives these bytes
        entry.compress_type, entry.file_size = zipfile.ZIP_DEFLATED, size
        entry.external_attr = attributes
        digest = hashlib.sha256()
        with target.open(entry, "w") as file:
            while chunk := content.read(_CHUNK):
                file.write(chunk)
                digest.update(chunk)
                progress.advance(len(chunk))
        written = install.record_hash("sha256", digest.digest())
        rows.writerow([name, written, size])
        return written

    def verify(name: str, actual: str) -> None:
        if expected.get(name, "").startswith("sha256=") and expected[name] != actual:
            raise Refusal(f"{name} was edited in {source.filename}: download it again")

    regular = 0o100644 << 16
    for name in names:
        old = entries.get(name)
        if old and name not in changes:
            with source.open(old) as content:
                verify(name, add(name, content, old.file_size, old.external_attr))
            continue
        if old:
            digest = hashlib.sha256(source.read(old)).digest()
            verify(name, install.record_hash("sha256", digest))
        if (new := changes[name]) is not None:
            add(name, io.BytesIO(new), len(new), old.external_attr if old else regular)
    rows.writerow([f"{new_info}/RECORD", "", ""])
    text = record.getvalue().encode()
    add(f"{new_info}/RECORD", io.BytesIO(text), len(text), regular)


def _renamed(name: str, old_info: str, new_info: str) -> str:
    """A wheel has two folders that are named for its version."""
    old, new = (info.removesuffix(".dist-info") for info in (old_info, new_info))
    for suffix in (".dist-info/", ".data/"):
        if name.startswith(old + suffix):
            return new + name.removeprefix(old)
    return name


class _Progress:
    """Prints a line for each tenth of the way."""

    def __init__(self, total: int) -> None:
        self.total, self.done = total, 0

    def advance(self, size: int) -> None:
        before, self.done = self.done, min(self.done + size, self.total)
        # A wheel of a few files is written, or refused, before anyone waits.
        if self.total > 10 * _CHUNK and (
            10 * before // self.total < 10 * self.done // self.total
        ):
            percent = 100 * self.done // self.total
            print(f"Writing: {percent}% of {self.total >> 20} MiB", file=sys.stderr)
