import importlib.util
from pathlib import Path

import pytest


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


def pytest_terminal_summary(terminalreporter, exitstatus):
    if exitstatus != pytest.ExitCode.OK and not series_is_on():
        terminalreporter.write_line(
            "The series is off, so its tests fail: this is stock torch. Unset "
            "TORCH_PATCHES, and run `make setup` or `torch-patches enable`.",
            red=True,
            bold=True,
        )
