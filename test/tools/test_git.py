"""Repositories and versions of git that are not the usual ones."""

import os
import shutil

import pytest
from sandbox import commit, git, log, PATCHED, run, write


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_repositories_of_another_user(box):
    box.tool("develop")
    commit(box.work, "Edit\n\nPatch: edit", {"torch/lazy.py": ""})
    pytorch = box.pytorch()
    run("chown", "-R", "-h", "12345", box.work, pytorch)
    for folder, command in ((box.work, ["save"]), (pytorch, ["stack", pytorch])):
        advice = box.refused(*command).split("`")[1]
        assert not (box.checkout / "patches/edit.patch").exists() or folder == pytorch
        run("sh", "-c", advice)
        box.tool(*command)
    box.tool("develop")
    assert box.status()["patches"][-1]["name"] == "edit"
    assert log(pytorch)[-1] == git(box.work, "log", "-1", "--format=%s") == "Edit"


def test_old_git_can_only_enable(box, tmp_path):
    script = f"""#!/bin/sh
        [ "$1" = version ] && echo git version 2.31.8 || exec {shutil.which("git")} "$@"
    """
    write(tmp_path, {"bin/git": script})
    (tmp_path / "bin/git").chmod(0o755)
    env = {"PATH": str(tmp_path / "bin")}
    for command in (["develop"], ["stack", box.pytorch()]):
        assert "2.31.8: install git 2.32 or later" in box.refused(*command, env=env)
    assert list(box.checkout.glob("worktree*")) == []
    box.tool("enable", env=env)
    assert box.core() == PATCHED
