"""The lines of a patch's message that are for this project, and not for PyTorch."""

import re

from .errors import Refusal


KEYS = ("Patch", "Upstream", "Needs", "New-File")
_TRAILER = re.compile(rf"^({'|'.join(KEYS)}):[ \t]*(.*?)[ \t\r]*(?:\n|\Z)", re.M)
_WRAPPED = re.compile(r"^Upstream:.*\n(?![\w-]+:|\s*$)", re.M)

UPSTREAM_FORMS = "`Upstream: yes` or `Upstream: no, REASON`"


def split_trailers(body: str) -> tuple[str, dict[str, list[str]]]:
    trailers: dict[str, list[str]] = {key: [] for key in KEYS}
    for key, value in _TRAILER.findall(body):
        trailers[key].append(value)
    return _TRAILER.sub("", body).strip("\n"), trailers


def upstream(name: str, body: str) -> str:
    """The value of the message's Upstream trailer, or "" if it has none."""
    values = split_trailers(body)[1]["Upstream"]
    if len(values) > 1:
        raise Refusal(f"{name} has {len(values)} Upstream trailers: keep one")
    if _WRAPPED.search(body):
        raise Refusal(f"the Upstream trailer of {name} is wrapped: put it on one line")
    for value in values:
        if re.fullmatch(r"no\W*", value):
            raise Refusal(
                f"{name} does not say why it is not for upstream: write "
                "`Upstream: no, REASON`"
            )
        if not re.fullmatch(r"yes|no,.+", value):
            raise Refusal(f"{name} has `Upstream: {value}`: write {UPSTREAM_FORMS}")
    return "".join(values)
