"""Keeps each patch's pull request when its commit is made again.

ghstack finds a commit's pull request through trailers that it adds to the message. One
of them changes at each submit, and ghstack rejects a commit that has an older value.
So the trailers are collected from every branch that `stack` made, and the newest win.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from . import records
from .git import Git
from .records import Record
from .series import Patch


_GHSTACK_TRAILER = re.compile(
    r"^(?:ghstack-[\w-]+|Pull[- ]Request(?:[- ]resolved)?): .*", re.M
)


@dataclass
class _Shared:
    """What holds for all branches. Both fields go by a pull request's address."""

    newest: dict[str, list[str]] = field(default_factory=dict)  # its trailers
    left_over: list[str] = field(default_factory=list)  # the user has been told
    format: int = 1


def carry_over(
    git: Git,
    branch: str,
    stacks: Mapping[str, Record],
    patches: Sequence[Patch],
    everything: Sequence[Patch],
) -> None:
    """Puts the trailers for `patches` in the branch's record, which the caller saves."""
    file = records.folder(git) / ".pull-requests.json"
    shared = records.read(file, _Shared)
    for name, record in stacks.items():
        for _, patch, body in records.log(git, name, record):
            found = _GHSTACK_TRAILER.findall(body)
            # What differs from the record was written by ghstack since.
            if patch and found and found != record.trailers.get(patch):
                record.trailers[patch] = shared.newest[_address(found)] = found

    own = stacks[branch]
    known = {
        name: trailers
        for record in (*stacks.values(), own)
        for name, trailers in record.trailers.items()
    }
    taken = {_address(known[p.name]) for p in everything if p.name in known}
    for name, trailers in known.items():
        if (address := _address(trailers)) not in (*taken, *shared.left_over):
            shared.left_over.append(address)
            print(f"No patch has the pull request of {name} now: close {address}")
    for patch in patches:
        if trailers := known.get(patch.name):
            own.trailers[patch.name] = shared.newest.get(_address(trailers), trailers)

    records.write(file, shared)
    for name, record in stacks.items():
        if name != branch:
            records.write(records.path(git, name), record)


def _address(trailers: Sequence[str]) -> str:
    line = next((line for line in trailers if line.startswith("Pull")), trailers[0])
    return line.partition(": ")[2].strip()
