import gc
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest


# A kernel without vector instructions compiles faster, and the series does not change the
# C++ code generator. The checks that run without this file use the CPU's own instructions.
os.environ.setdefault("ATEN_CPU_CAPABILITY", "default")


def series_is_on():
    """Whichever route brought it: an overlay, a work tree, a wheel or a checkout."""
    root = Path(__file__).parents[1]
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    installed = Path(spec.origin).parents[1]
    new_modules = (path.relative_to(root) for path in root.glob("torch/**/*.py"))
    return any((installed / path).exists() for path in new_modules)


def pytest_report_header():
    return f"torch-patches: the series is {'on' if series_is_on() else 'OFF'}"


def pytest_collection_finish():
    # Tracing allocates a lot, and a collection walks every module that the tests import.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def compile_cache():
    """One for each process, where Inductor's TestCase would make one for each test."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", folder)
        patch.setenv("INDUCTOR_TEST_DISABLE_FRESH_CACHE", "1")
        # Each new process would compile a probe for each of the CPU's vector units.
        patch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
        yield Path(folder)


@pytest.fixture(autouse=True)
def only_kernels_are_cached(compile_cache):
    """
    Kernels take most of the time to compile. They are kept, in folders of two letters,
    since their key is their source. A cached graph would skip the code under test.
    """
    for graphs in compile_cache.glob("???*"):
        shutil.rmtree(graphs)
    if utils := sys.modules.get("torch._inductor.utils"):
        utils.clear_caches()


def pytest_terminal_summary(terminalreporter, exitstatus):
    if exitstatus != pytest.ExitCode.OK and not series_is_on():
        terminalreporter.write_line(
            "The series is off, so its tests fail: this is stock torch. Unset "
            "TORCH_PATCHES, and run `make setup` or `torch-patches enable`.",
            red=True,
            bold=True,
        )
