"""A pytest plugin: marks the tests that a port lists as failing, and splits a run."""

import fnmatch
from pathlib import Path

import pytest

from torch_patches import install, ports


# Time on a GPU may be short, so the files that differ most from the CPU come first.
_RISKIEST = [
    f"test_compiled_autograd_{name}.py"
    for name in (
        "training",
        "triton",
        "aot_step",
        "cuda_graphs",
        "kernels",
        "streams",
        "device_threads",
    )
]


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("device") == "cuda":
        # xdist would start with the file that has the most tests.
        config.option.loadscopereorder = False


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", help="run only the tests that were made for it")
    parser.addoption("--part", default="1/1", help="K/N: the Kth of N shares of files")


def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> None:
    device = config.getoption("device")
    chosen = [item for item in items if device in (None, _device_of(item))]
    number, shares = map(int, config.getoption("part").split("/"))
    files = sorted({item.path for item in chosen}, key=_risk)[number - 1 :: shares]
    items[:] = [item for path in files for item in chosen if item.path == path]

    port = ports.require(install.find().version, "the installed torch")
    for pattern, reason in port.failing_tests.items():
        for item in items:
            if fnmatch.fnmatchcase(item.nodeid, pattern):
                # Strict, so that the list cannot outlive its reasons.
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))


def _risk(path: Path) -> tuple[int, Path]:
    return [*_RISKIEST, path.name].index(path.name), path


def _device_of(item: pytest.Item) -> str:
    """instantiate_device_type_tests sets it. Any other test runs on the CPU."""
    return getattr(getattr(item, "cls", None), "device_type", "cpu")
