"""The `torch-patches` command."""

import argparse
import json
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from . import (
    branches,
    install,
    overlay,
    porting,
    rebase,
    series,
    stack,
    status,
    wheel,
    worktree,
)
from .errors import reported


def _enable(args: argparse.Namespace) -> None:
    patches = overlay.enable()
    print(
        f"The series is on: {len(patches)} patches on torch {install.find().release}."
    )


def _disable(args: argparse.Namespace) -> None:
    overlay.disable()
    print("The series is off.")


def _status(args: argparse.Namespace) -> None:
    state = status.collect()
    print(json.dumps(state, indent=2) if args.json else status.describe(state))


def _develop(args: argparse.Namespace) -> None:
    if install.find().release == series.BASE:
        worktree.develop()
        path = worktree.PATH
    else:
        path = porting.develop()
    print(f"The series is on, and edits to {path} are live.")


def _save(args: argparse.Namespace) -> None:
    print("\n".join(f"Saved {path}" for path in worktree.save()) or "Nothing to save.")


def _port(args: argparse.Namespace) -> None:
    changed = porting.port(check=args.check, edit=args.edit)
    print("\n".join(f"Updated {p}" for p in changed) or "The ports are up to date.")


def _rebase(args: argparse.Namespace) -> None:
    print(f"The work tree's commits are on torch {rebase.rebase(args.torch)}.")


def _wheel(args: argparse.Namespace) -> None:
    print(wheel.build(args.torch_wheel, args.output))


def _stack(args: argparse.Namespace) -> None:
    patches = stack.stack(args.checkout, args.patches, args.branch, args.upstream)
    print(f"The branch {args.branch} of {args.checkout} now has:")
    print("\n".join(f"  {patch.subject}" for patch in patches))


def _branches(args: argparse.Namespace) -> None:
    texts = branches.branches(args.checkout, args.patches, args.prefix, args.upstream)
    print(f"The title and body of each pull request are in {texts}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-patches",
        description=f"Puts a series of patches for torch.compile on torch {series.BASE}, "
        "and on the releases of the year before it.",
        epilog="With TORCH_PATCHES=off in its environment, a process gets stock torch.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(
        run: Callable[[argparse.Namespace], None], text: str
    ) -> Callable[..., object]:
        command = commands.add_parser(run.__name__[1:], help=text, description=text)
        command.set_defaults(run=run)
        return command.add_argument

    add(_enable, "make `import torch` give the patched torch in this environment")
    add(_disable, "go back to stock torch")

    argument = add(_status, "show whether the series is on, its base and its patches")
    argument("--json", action="store_true", help="print JSON")

    argument = add(_wheel, "write a patched copy of a torch wheel")
    argument("torch_wheel", type=Path, metavar="TORCH_WHEEL")
    argument("-o", "--output", type=Path, default=Path(), help="the folder to write to")

    def add_sender(
        run: Callable[[argparse.Namespace], None], text: str
    ) -> Callable[..., object]:
        argument = add(run, text)
        argument("checkout", type=Path, metavar="CHECKOUT")
        argument(
            "patches", nargs="*", metavar="PATCH", help="only these, and what they need"
        )
        argument(
            "--upstream", action="store_true", help="only patches with `Upstream: yes`"
        )
        return argument

    argument = add_sender(
        _stack, "make a branch with a commit per patch in a PyTorch checkout"
    )
    argument("--branch", default="torch-patches", help="default: %(default)s")

    argument = add_sender(
        _branches, "make a branch and a pull request text per patch, for a fork"
    )
    argument("--prefix", default="pr/", help="of their names; default: %(default)s")

    add(_develop, "make or refresh the work tree; `python setup.py develop` runs this")
    add(_save, "write the work tree's commits back to patches/, torch/ and test/")

    argument = add(_port, "carry the series to each older release in backports/")
    argument("--check", action="store_true", help="write nothing, and fail if stale")
    argument("--edit", metavar="RELEASE", help="also make a work tree for its port")

    argument = add(_rebase, "move the work tree's commits onto another torch release")
    argument(
        "torch",
        nargs="?",
        type=Path,
        metavar="TORCH",
        help="a wheel, or a folder that torch is installed in; default: this environment",
    )
    return parser


def main() -> int:
    parser = _parser()
    args, rest = parser.parse_known_args()
    # argparse does not take the names in `CHECKOUT --upstream PATCH`.
    if "patches" in args and not any(word.startswith("-") for word in rest):
        args.patches += rest
    else:
        parser.parse_args()
    # Unwind as for Ctrl-C, so that partial files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    return reported(lambda: args.run(args))
