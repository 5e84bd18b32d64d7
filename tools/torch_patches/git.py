"""Runs git, which does all of the patch work."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from .errors import Refusal


NAME, EMAIL = "torch-patches", "torch-patches@localhost"

# For GIT_CONFIG_GLOBAL, and for `git apply --cached --3way`. Work on plain files, which
# is all that `enable` and `wheel` do, needs neither.
OLDEST = (2, 32)

# No setting of the user's (autocrlf, hooks, signing, diff styles) may change what the
# tool makes, and the same input must give the same commit.
_NEUTRAL = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_COUNT": "0",
    "GIT_CONFIG_PARAMETERS": "",
    **{
        f"GIT_{role}_{key}": value
        for role in ("AUTHOR", "COMMITTER")
        for key, value in (("NAME", NAME), ("EMAIL", EMAIL), ("DATE", "@0 +0000"))
    },
}

# Inside a git hook these are set, and name the repository that runs the hook.
_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")


class GitError(Refusal):
    def __init__(self, command: str, output: str) -> None:
        lines = output.splitlines()
        errors = [line for line in lines if line.startswith(("error:", "fatal:"))]
        self.cause = "; ".join(errors or lines)
        super().__init__(f"git {command} failed: {self.cause}")


@dataclass(frozen=True)
class Git:
    """git in a folder, with the user's configuration and identity."""

    folder: Path
    env: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def plain(cls, folder: Path) -> "Git":
        """For files in no repository, even if the folder lies inside one."""
        nowhere = dict.fromkeys(("GIT_DIR", "HOME", "XDG_CONFIG_HOME"), os.devnull)
        return cls(folder, nowhere).neutral()

    @classmethod
    def at(cls, folder: Path, repository: Path) -> "Git":
        """For a repository that is known, so that git does not ask who owns it."""
        return cls(folder, {"GIT_DIR": str(repository), "GIT_WORK_TREE": "."})

    def neutral(self) -> "Git":
        if "GIT_DIR" in self.env:
            return self.using(**_NEUTRAL)
        # The user's configuration is asked once, since it holds safe.directory.
        found = Git.at(self.folder, Path(self("rev-parse", "--absolute-git-dir")))
        return found.using(**self.env).neutral()

    def using(self, **env: str) -> "Git":
        return replace(self, env={**self.env, **env})

    def raw(
        self, *args: str | Path, stdin: bytes = b"", status: int | range = 0
    ) -> bytes:
        if shutil.which("git") is None:
            raise Refusal("git applies the patches, but is not on PATH: install git")
        if self.env.get("GIT_DIR") != os.devnull:
            _require_recent()
        env = {key: value for key, value in os.environ.items() if key not in _INHERITED}
        result = subprocess.run(
            ["git", *args],
            cwd=self.folder,
            env={**env, **self.env},
            input=stdin,
            capture_output=True,
        )
        if result.returncode not in ([status] if isinstance(status, int) else status):
            output = (result.stderr or result.stdout).decode(errors="replace")
            if advice := re.search(r"git config .* safe\.directory .*", output):
                raise Refusal(
                    f"{self.folder} belongs to another user: if you trust it, run "
                    f"`{advice[0]}`"
                )
            raise GitError(str(args[0]), output)
        return result.stdout

    def __call__(self, *args: str | Path, stdin: str = "") -> str:
        return self.raw(*args, stdin=stdin.encode()).decode().removesuffix("\n")

    def paths(self, command: str, *args: str | Path, stdin: str = "") -> list[str]:
        return self(command, "-z", *args, stdin=stdin).split("\0")[:-1]

    def resolve(self, revision: str) -> str | None:
        try:
            return self("rev-parse", "--verify", "--quiet", revision)
        except GitError:
            return None

    def internal(self, name: str) -> Path:
        """The path of a file in the repository's own folder."""
        return self.folder / self("rev-parse", "--git-path", name)

    def conflicts(self) -> list[str]:
        return self.paths("diff", "--name-only", "--diff-filter=U")

    def require_idle(self) -> None:
        for name, operation in (
            ("rebase-apply/applying", "am"),
            ("rebase-apply", "rebase"),
            ("rebase-merge", "rebase"),
            ("CHERRY_PICK_HEAD", "cherry-pick"),
            ("MERGE_HEAD", "merge"),
        ):
            if self.internal(name).exists():
                raise Refusal(
                    f"{self.folder} is in the middle of a git {operation}: finish it "
                    f"with `git {operation} --continue`, or `git {operation} --abort`"
                )

    def require_clean(self, *, untracked: bool) -> None:
        self.require_idle()
        changes = self.paths(
            *("status", "--porcelain", "--no-renames", "--ignore-submodules"),
            f"--untracked-files={'all' if untracked else 'no'}",
        )
        if changes:
            names = ", ".join(change[3:] for change in changes[:5])
            raise Refusal(
                f"{self.folder} has uncommitted changes ({names}"
                f"{', ...' if changes[5:] else ''}): commit or stash them first"
            )


@functools.cache
def _require_recent() -> None:
    version = Git.plain(Path("/"))("version")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise Refusal(f"this is {version}: install git {oldest} or later")
