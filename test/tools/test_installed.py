import re

import pytest
from sandbox import PATCHED, refusal, SITE, snapshot, write


# A torch that has a CPU, and tests that were made for two devices.
TORCH = """
from types import SimpleNamespace
from . import core
cpu = SimpleNamespace(is_available=lambda: True)
cuda = SimpleNamespace(is_available=lambda: False)
"""
TESTS = f"""
import expecttest
from torch.core import a, c, l

class TestCPU(expecttest.TestCase):
    device_type = "cpu"

    def test_patched(self):
        self.assertExpectedInline(f"{{a}} {{c}} {{l}}", {PATCHED!r})

    def test_listed(self):
        self.assertExpectedRaisesInline(ValueError, lambda: int(a), "another text")

class TestCUDA(expecttest.TestCase):
    device_type = "cuda"

    def test_other_device(self):
        raise AssertionError
"""
PORT = """
releases = ["2.11.0"]

[[failing]]
reason = "Why."
tests = ["test/dynamo/test_c.py::*::{}"]
"""
PYTEST = "_pytest pytest py.py pluggy* iniconfig packaging pygments *xdist* execnet"


@pytest.fixture
def machine(box):
    """It has torch 2.11.0, pytest and xdist, and neither the tool nor expecttest."""
    for version in ("2.16.0", "2.11.0"):
        box.install_torch(version, __init__=TORCH)
        files = {
            p: data.decode() for p, data in snapshot(box.site, "torch*/**/*").items()
        }
        write(box.checkout / f"build/releases/{version}", files)
    benchmark = "import sys, torch; print(__file__, torch.core.a, *sys.argv[1:])"
    files = {f"benchmarks/{name}_speed.py": benchmark for name in ("training", "step")}
    files["test/dynamo/test_c.py"] = TESTS
    files["backports/2.11/port.toml"] = PORT.format("test_listed")
    write(box.checkout, files)
    box.tool("port")
    box.copy("tools/checks")
    box.editable.unlink()
    box.share(path.name for pattern in PYTEST.split() for path in SITE.glob(pattern))
    return box


def installed(box, *args):
    env = {"PYTHONPATH": str(box.checkout / "tools"), "PYTHONDONTWRITEBYTECODE": "1"}
    command = "-m", "checks.installed", "--pytest=-n0", *args
    return box.run(*command, env=env, check=False)


def test_tests_then_benchmarks(machine):
    before = snapshot(machine.site, "*", "torch/**/*")
    result = installed(machine, "--device", "cpu", "--benchmark=--variants 'a b'")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "1 passed, 1 xfailed" in result.stdout
    assert result.stdout.count("py first --device cpu --part 1/1 --variants a b") == 2
    assert snapshot(machine.site, "*", "torch/**/*") == before


def test_listed_test_that_passes_fails_the_run(machine):
    write(machine.checkout, {"backports/2.11/port.toml": PORT.format("test_*")})
    result = installed(machine, "--device", "cpu")
    assert result.returncode == 1 and "1 failed, 1 xfailed" in result.stdout
    assert "step_speed.py first" in result.stdout


def test_parts_have_each_file_once(machine):
    clients = {f"test/clients/test_{n}.py": "def test_it(): pass" for n in "de"}
    write(machine.checkout, clients)
    options = "--device", "cpu", "--only", "tests", "--part"
    results = [installed(machine, *options, f"{k}/2") for k in (1, 2)]
    assert [result.returncode for result in results] == [0, 0]
    ran = [re.findall(r"(\w+)\.py [.x]", result.stdout) for result in results]
    assert ran == [["test_c", "test_d"], ["test_e"]]
    assert not any("_speed.py" in result.stdout for result in results)
    assert "is not a part" in installed(machine, *options, "3/2").stderr


def test_riskiest_file_is_first(machine):
    name = "test_compiled_autograd_training"
    write(machine.checkout, {f"test/clients/{name}.py": "def test_it(): pass"})
    write(machine.checkout, {"test/clients/test_a.py": "def test_it(): pass"})
    result = installed(machine, "--device", "cpu", "--only", "tests")
    assert re.findall(r"(\w+)\.py [.x]", result.stdout) == ["test_c", name, "test_a"]


def test_run_that_selects_no_test_fails(machine):
    result = installed(machine, "--device", "cpu", "--only", "tests", "--part", "2/2")
    assert "no test for cpu was selected" in refusal(result)


def test_without_a_gpu(machine):
    assert "torch sees no cuda device" in refusal(installed(machine))


def test_release_that_is_not_supported(machine):
    env = {"PYTHONPATH": str(machine.checkout / "tools")}
    result = machine.run("-m", "checks.release", "2.10.0", env=env, check=False)
    assert "the series is for 2.11.0, 2.16.0" in refusal(result)
    assert not list(machine.checkout.glob(".venv*"))
