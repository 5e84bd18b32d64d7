"""What the overlay costs: to enable, to import torch through, and to have on at all."""

import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path


TOOLS = Path(__file__).parents[1] / "tools"


def environment(folder: Path) -> Path:
    """A new environment with this one's packages, and the series off."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib"))
    paths = folder / packages.relative_to(sys.prefix) / "_paths.pth"
    paths.write_text(f"{TOOLS}\n{packages}\n", encoding="utf-8")
    return folder / "bin/python"


def seconds(python: Path, *args: str) -> float:
    start = time.perf_counter()
    subprocess.run([python, *args], cwd="/", check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        stock, patched = (environment(Path(scratch, name)) for name in "ab")
        code = "-c", "import torch"
        seconds(stock, *code)
        enables, first, later = [], [], []
        for _ in range(9):
            enables.append(seconds(patched, "-m", "torch_patches", "enable"))
            overlay, plain, again = (
                seconds(p, *code) for p in (patched, stock, patched)
            )
            first.append(overlay / plain)
            later.append(again / plain)
        idle = "-c", "pass"
        start_up = [seconds(patched, *idle) - seconds(stock, *idle) for _ in range(200)]
    print("\nThe overlay, as medians")
    print(f"enable                               {statistics.median(enables):6.2f} s")
    print(f"first import torch, over stock       {statistics.median(first):6.2f}")
    print(f"later imports, over stock            {statistics.median(later):6.2f}")
    print(
        f"start-up without torch, less stock   {statistics.median(start_up) * 1e3:6.2f} ms"
    )


if __name__ == "__main__":
    main()
