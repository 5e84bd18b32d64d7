"""Runs the fine-tuning example, then each fault on stock and on patched torch."""

import argparse
import json
import os
import subprocess
import sys
import tempfile

import faults
import finetune

from torch_patches import overlay


def report_stock(model: str | None) -> None:
    print(json.dumps([faults.verdicts(), finetune.stock_backward_ratio(model)]))


def main() -> int:
    parser = finetune.parser()
    parser.description = __doc__
    parser.add_argument("--stock", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stock:
        report_stock(args.model)
        return 0
    if reason := overlay.why_off():
        sys.exit(f"The demo needs the patched torch, but {reason}: run `make demo`.")

    command = [sys.executable, __file__, "--stock", *sys.argv[1:]]
    env = {**os.environ, "TORCH_PATCHES": "off"}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log) as child,
    ):
        try:
            ratio = finetune.run(args.model)
            print("Running each fault on stock and on patched torch", flush=True)
            patched = faults.verdicts()
            output, _ = child.communicate()
        finally:
            child.kill()
        if child.returncode:
            log.seek(0)
            sys.exit(f"{log.read()}\nThe run on stock torch failed: see above.")
    stock, stock_ratio = json.loads(output.splitlines()[-1])

    rows = [
        ("Compared with eager", "Stock", "Patched"),
        *((title, stock[title], patched[title]) for title in patched),
        ("Compiled backward's time over eager's", f"{stock_ratio:.2f}", f"{ratio:.2f}"),
    ]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ("-" * widths[0], "-" * widths[1], "-" * widths[2]))
    print()
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0 if set(patched.values()) == {faults.RIGHT} else 1


if __name__ == "__main__":
    sys.exit(main())
