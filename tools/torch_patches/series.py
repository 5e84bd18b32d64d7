"""The series as it is stored: `patches/`, and the new files in `torch/` and `test/`."""

import email
import email.policy
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from . import trailers
from .errors import Refusal
from .git import EMAIL, NAME
from .revisions import replay
from .trailers import split_trailers


BASE = "2.16.0"

# A wheel carries the series as package data. An editable install reads its checkout.
_PACKAGED = Path(__file__).with_name("data")
IS_CHECKOUT = not _PACKAGED.exists()
ROOT = Path(__file__).resolve().parents[2] if IS_CHECKOUT else _PACKAGED

ORDER = "patches/series"


@dataclass(frozen=True)
class Patch:
    name: str
    subject: str
    body: str  # without our trailers
    needs: tuple[str, ...]
    edits: str  # a diff of files that PyTorch has, or that an earlier patch adds
    new_files: Mapping[str, bytes]  # before the edits of later patches
    upstream: str = ""  # "yes", "no, REASON", or "" if the message does not say

    @classmethod
    def parse(
        cls, name: str, subject: str, text: str, edits: str, files: Mapping[str, bytes]
    ) -> "Patch":
        """From the body of a message that still has our trailers."""
        body, found = split_trailers(text)
        upstream = trailers.upstream(name, text)
        return cls(name, subject, body, tuple(found["Needs"]), edits, files, upstream)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise Refusal(
                f"{self.name!r} cannot name a patch: use letters, digits and hyphens"
            )
        for path in self.new_files:
            _check_new_file(path, self.name)

    def message(self, trailers: Iterable[str] = ()) -> str:
        parts = self.subject, self.body, "\n".join(trailers)
        return "\n\n".join(filter(None, parts)) + "\n"

    def needs_trailers(self) -> list[str]:
        return [f"Needs: {name}" for name in self.needs]

    def own_trailers(self) -> list[str]:
        """Those that both its commit in the work tree and its .patch file have."""
        upstream = [f"Upstream: {self.upstream}"] if self.upstream else []
        return upstream + self.needs_trailers()

    def text(self) -> str:
        lines = self.own_trailers() + [f"New-File: {p}" for p in self.new_files]
        return mail(f"{NAME} <{EMAIL}>", self.message(lines), self.edits)


def mail(author: str, message: str, diff: str) -> str:
    """A commit in the form that `git am` reads."""
    return f"From: {author}\nSubject: {message}\n---\n{diff}"


def is_test(path: str) -> bool:
    """Whether it holds tests, as opposed to source or helpers of tests."""
    return path.startswith("test/") and PurePosixPath(path).match("test_*.py")


def read_file(path: str) -> bytes | None:
    """A file of the series, the same whichever editor saved it."""
    try:
        content = (ROOT / path).read_bytes()
    except FileNotFoundError:
        return None
    return content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def read() -> list[Patch]:
    patches = [_read_patch(name) for name in order(read_text(ORDER, "the series"))]
    check(patches)
    added = _new_files(patches, undo=True)
    return [replace(p, new_files={f: added[f] for f in p.new_files}) for p in patches]


def order(text: str) -> list[str]:
    return [name for line in text.splitlines() if (name := _name_on(line))]


def reorder(text: str, names: Sequence[str]) -> str:
    """`text` with its names replaced. Comments stay above the name that they preceded."""
    blocks, pending = {}, ""
    for line in text.splitlines():
        pending += f"{line}\n"
        if (name := _name_on(line)) in names:
            blocks[name], pending = pending, ""
        elif name:
            pending = pending.removesuffix(f"{line}\n")
    return "".join(blocks.get(name, f"{name}\n") for name in names) + pending


def check(patches: Sequence[Patch]) -> None:
    earlier: set[str] = set()
    owners: dict[str, str] = {}
    for patch in patches:
        if patch.name in earlier:
            raise Refusal(f"two patches are named {patch.name}: rename or drop one")
        for name in set(patch.needs) - earlier:
            raise Refusal(
                f"{patch.name} needs {name}, which is not before it in the series: "
                "correct its Needs trailer or the order"
            )
        for path in patch.new_files:
            if (owner := owners.setdefault(path, patch.name)) != patch.name:
                raise Refusal(f"{owner} and {patch.name} both add {path}: choose one")
        earlier.add(patch.name)


def select(patches: Sequence[Patch], names: Iterable[str]) -> list[Patch]:
    """The named patches and all that they need, in the order of the series."""
    return closure(patches, named(patches, names))


def named(patches: Sequence[Patch], names: Iterable[str]) -> list[Patch]:
    wanted = {name.removesuffix(".patch") for name in names}
    for name in wanted - {patch.name for patch in patches}:
        known = ", ".join(patch.name for patch in patches)
        raise Refusal(f"the series has no patch {name}: choose from {known}")
    return [patch for patch in patches if patch.name in wanted]


def closure(patches: Sequence[Patch], chosen: Iterable[Patch]) -> list[Patch]:
    """The chosen patches and all that they need, in the order of the series."""
    wanted = {patch.name for patch in chosen}
    found = []
    for patch in reversed(patches):
        if patch.name in wanted:
            wanted.update(patch.needs)
            found.append(patch)
    return found[::-1]


def new_files(patches: Sequence[Patch]) -> dict[str, bytes]:
    """The files that the patches add, as the last patch leaves them."""
    return _new_files(patches, undo=False)


def contents(patches: Sequence[Patch]) -> dict[str, bytes]:
    """Every file that stores these patches, by its path from the root."""
    files = new_files(patches)
    files |= {f"patches/{p.name}.patch": p.text().encode() for p in patches}
    files[ORDER] = "".join(f"{patch.name}\n" for patch in patches).encode()
    return files


def digest(patches: Sequence[Patch]) -> str:
    return hashlib.sha256(repr(contents(patches)).encode()).hexdigest()[:8]


def _new_files(patches: Sequence[Patch], *, undo: bool) -> dict[str, bytes]:
    files = {path: new for patch in patches for path, new in patch.new_files.items()}
    return replay(files, {patch.name: patch.edits for patch in patches}, undo=undo)


def _name_on(line: str) -> str:
    return line.partition("#")[0].strip().removesuffix(".patch")


def _check_new_file(path: str, patch: str) -> None:
    parts = PurePosixPath(path).parts
    if len(parts) < 2 or parts[0] not in ("torch", "test") or ".." in parts:
        raise Refusal(f"{patch} adds {path}: keep new files in torch/ or test/")


def _require(path: str, user: str) -> bytes:
    content = read_file(path)
    if content is None:
        raise Refusal(f"{ROOT / path} is missing, and {user} needs it: restore it")
    return content


def read_text(path: str, user: str) -> str:
    try:
        return _require(path, user).decode()
    except UnicodeDecodeError:
        raise Refusal(f"{ROOT / path} is not UTF-8: save it as UTF-8") from None


def _read_patch(name: str) -> Patch:
    path = f"patches/{name}.patch"
    head, _, rest = read_text(path, ORDER).lstrip("\n").partition("\n\n")
    subject = email.message_from_string(head, policy=email.policy.default)["Subject"]
    if not subject:
        raise Refusal(f"{ROOT / path} has no Subject line: add one at its top")
    message, *edits = re.split(r"^---\n|^(?=diff --git )", rest, maxsplit=1, flags=re.M)
    added = split_trailers(message)[1]["New-File"]
    for new in added:
        _check_new_file(new, name)
    return Patch.parse(
        name,
        str(subject),
        message,
        "".join(edits) if "".join(edits).strip() else "",
        {new: _require(new, path) for new in added},
    )
