import asyncio
import shutil
from pathlib import Path

import pytest
from ghstack import test_prelude as ghstack
from sandbox import commit, CORE, edit, git, log, run, Sandbox, write

from torch_patches import series


def test_one_commit_per_patch_by_the_user(box):
    pytorch = box.pytorch()
    box.tool("stack", pytorch)
    assert git(pytorch, "branch", "--show-current") == "torch-patches"
    history = git(
        pytorch, "log", "--reverse", "--format=%an: %B", "--name-only", "main.."
    )
    assert [line for line in history.splitlines() if line] == [
        *("Tester, Ä: [core] Set a", "Why first.", "torch/core.py", "torch/extra.py"),
        *(
            "Tester, Ä: [core] Set c",
            "Why second.",
            "test/dynamo/test_c.py",
            "torch/core.py",
        ),
        *("Tester, Ä: [core] Set l", "Why third.", "torch/core.py"),
    ]


def test_chosen_patches_bring_what_they_need(box):
    pytorch = box.pytorch()
    box.tool("stack", pytorch, "second")
    assert log(pytorch) == ["[core] Set a", "[core] Set c"]
    box.tool("stack", pytorch, "third")
    assert log(pytorch) == ["[core] Set l"]
    assert git(pytorch, "branch", "--format=%(refname:short)") == "main\ntorch-patches"


@pytest.mark.parametrize("chosen", [[], ["third"]])
def test_three_way_where_the_checkout_has_moved_on(box, chosen):
    pytorch = box.pytorch()
    box.remove_torch()  # so that the base comes from the history
    commit(
        pytorch, "Moved", {"torch/core.py": CORE.replace("j = 'stock'", "j = 'moved'")}
    )
    box.tool("stack", pytorch, *chosen)
    assert (
        "j = 'moved'\nk = 'stock'\nl = 'third'"
        in (pytorch / "torch/core.py").read_text()
    )


def test_conflict_stops_as_git_does(box):
    pytorch = box.pytorch()
    commit(
        pytorch, "Moved", {"torch/core.py": CORE.replace("c = 'stock'", "c = 'moved'")}
    )
    main = git(pytorch, "rev-parse", "main")
    assert '"[core] Set c" met a conflict in torch/core.py' in box.refused(
        "stack", pytorch
    )
    assert "git am --continue" in box.refused("stack", pytorch)
    write(pytorch, {"torch/core.py": CORE})
    git(pytorch, "add", "--all")
    git(pytorch, "am", "--continue")
    assert (len(log(pytorch)), git(pytorch, "rev-parse", "main")) == (3, main)


def test_work_on_the_branch_is_kept(box):
    pytorch = box.pytorch()
    box.tool("stack", pytorch)
    commit(pytorch, "Mine", {"mine.txt": ""})
    tip = git(pytorch, "rev-parse", "HEAD")
    assert "is kept as" in box.tool("stack", pytorch).stdout
    assert git(pytorch, "rev-parse", f"torch-patches-before-{tip[:10]}") == tip
    assert len(log(pytorch)) == 3


@pytest.mark.parametrize(
    "prepare, arguments, message",
    [
        (
            lambda p: write(p, {"torch/lazy.py": ""}),
            [],
            "uncommitted changes (torch/lazy.py)",
        ),
        (
            lambda p: write(p, {"torch/extra.py": ""}),
            [],
            "torch/extra.py, which is untracked",
        ),
        (lambda p: git(p, "branch", "torch-patches"), [], "name another with --branch"),
        (
            lambda p: None,
            ["fourth"],
            "no patch fourth: choose from first, second, third",
        ),
    ],
)
def test_refusals(box, prepare, arguments, message):
    pytorch = box.pytorch()
    prepare(pytorch)
    before = git(pytorch, "status", "--porcelain", "--branch"), git(pytorch, "show-ref")
    assert message in box.refused("stack", pytorch, *arguments)
    assert (
        git(pytorch, "status", "--porcelain", "--branch"),
        git(pytorch, "show-ref"),
    ) == before


@pytest.mark.parametrize("name", ["pytorch/torch", "missing", "other"])
def test_folder_that_is_not_pytorch(box, name):
    box.pytorch()
    run("git", "init", box.folder / "other")
    assert "not a git checkout of PyTorch" in box.refused("stack", box.folder / name)


@pytest.mark.skipif(shutil.which("cmake") is None, reason="needs CMake")
def test_cmake_stacks_builds_and_tests(tmp_path):
    box = Sandbox.miniature(tmp_path / "a folder")
    pytorch, build = box.pytorch(), box.folder / "build"
    setup = "import sys, torch.extra; open('built', 'w').write(sys.argv[1])"
    commit(pytorch, "Build", {"setup.py": setup})
    options = f"-DPYTORCH={pytorch}", f"-DPython_EXECUTABLE={box.python}"
    run("cmake", "-S", box.checkout, "-B", build, *options)
    for _ in range(2):
        run("cmake", "--build", build)
    assert ((pytorch / "built").read_text(), len(log(pytorch))) == ("develop", 3)
    report = run("ctest", "--test-dir", build).stdout
    assert "test/dynamo/test_c.py" in report and "0 tests failed out of 1" in report


async def pull_requests():
    query = """{ repository(name: "pytorch", owner: "pytorch") {
        pullRequests { nodes { number title headRefName } } } }"""
    reply = await ghstack.get_github().graphql(query)
    return reply["data"]["repository"]["pullRequests"]["nodes"]


def test_real_series_is_stacked(real):
    pytorch = real.pytorch()
    real.tool("stack", pytorch)
    subjects = git(pytorch, "log", "--reverse", "--format=%s").splitlines()
    assert subjects[1:] == [patch.subject for patch in series.read()]


def test_ghstack_opens_a_pull_request_per_patch_and_updates_them(real):
    patches = series.read()[:10]
    names = [patch.name for patch in patches]
    edited = patches[1]
    test_file = next(iter(edited.new_files))

    async def scenario():
        async with ghstack.scoped_test(direct=False):
            pytorch, remote = Path(ghstack.get_sh().cwd), ghstack.get_upstream_sh().cwd
            commit(pytorch, "PyTorch", real.pytorch_files())
            git(pytorch, "push", "origin", "HEAD")
            real.tool("stack", pytorch, *names)
            await ghstack.gh_submit("Initial")
            first = await pull_requests()
            assert [pull["title"] for pull in first] == [p.subject for p in patches]

            edit(
                real.checkout / test_file, "import torch\n", "import torch  # edited\n"
            )
            edit(
                real.checkout / f"patches/{edited.name}.patch",
                edited.subject,
                "Reworded",
            )
            real.tool("stack", pytorch, *names)
            await ghstack.gh_submit("Update")
            assert await pull_requests() == first
            assert "# edited" in git(
                remote, "show", f"{first[1]['headRefName']}:{test_file}"
            )

    asyncio.run(scenario())


def test_branches_that_share_a_patch_share_its_pull_request(box):
    box.mark("third", "Needs: first")

    async def scenario():
        async with ghstack.scoped_test(direct=False):
            pytorch, remote = Path(ghstack.get_sh().cwd), ghstack.get_upstream_sh().cwd
            commit(pytorch, "PyTorch", box.pytorch_files())
            git(pytorch, "push", "origin", "HEAD")
            # ghstack rejects a commit that has missed an update of its pull request.
            for number, name in enumerate(["second", "third", "second"]):
                write(box.checkout, {"torch/extra.py": f"x = {number}\n"})
                git(pytorch, "switch", "main")
                box.tool("stack", pytorch, "--branch", name, name)
                await ghstack.gh_submit("Update")
            pulls = await pull_requests()
            assert [pull["title"][-1] for pull in pulls] == ["a", "c", "l"]
            shared = pulls[0]["headRefName"]
            assert git(remote, "show", f"{shared}:torch/extra.py") == "x = 2"

    asyncio.run(scenario())
