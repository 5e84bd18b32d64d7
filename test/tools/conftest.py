import pytest
from sandbox import Sandbox


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    for name in (
        "TORCH_PATCHES",
        "PYTHONPATH",
        "PYTHONDONTWRITEBYTECODE",
        "VIRTUAL_ENV",
    ):
        monkeypatch.delenv(name, raising=False)
    config = tmp_path / "gitconfig"
    config.write_text("[user]\nname = Tester, Ä\nemail = tester@example.com\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))


@pytest.fixture
def box(tmp_path):
    """A miniature torch and series, under a path that needs quoting."""
    return Sandbox.miniature(tmp_path / 'it\'s a "päth" $x')


@pytest.fixture
def real(tmp_path):
    """The real torch and series."""
    return Sandbox.real(tmp_path / "real")
