"""Sent code and forwarded variables, on nodes that cannot see the client's files."""

import subprocess

import pytest

TOKEN = "hf_MadeUp123456789abcdefgh"


@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("hosts", "kube")]
)
def cluster(request, launch):
    launch.write(".gitignore", "*.bin\nrun*/\n.console*\n")
    subprocess.run(["git", "init", "-q"], check=True)
    return request.getfixturevalue(request.param)


def test_a_project_runs_as_it_does_here_with_its_variables(launch, cluster):
    launch.write("src/mypkg/__init__.py", "WORD = 'sent'")
    launch.write("conf/base.yaml", "base")
    launch.write(".env", "KEY=made-up")
    (launch.folder / "current.yaml").symlink_to(launch.folder / "conf/base.yaml")
    source = """
        import os, sys, mypkg
        print(mypkg.WORD, open("current.yaml").read(), os.listdir(sys.argv[1]))
        print(os.path.exists(".env"), os.environ["HF_TOKEN"][::-1])
    """
    command = [launch.write("scripts/t.py", source), launch.folder / "conf"]
    setup = f"backend.setup=['true {TOKEN}']"
    words = [*cluster.two, "framework=none", "job.forward_env=[HF_*]", setup, "--", *command]
    run = launch(*words, env={"HF_TOKEN": TOKEN})
    assert run.log(0) == run.log(1) == f"sent base ['base.yaml']\nFalse {TOKEN[::-1]}\n"
    files = [path for path in run.dir.rglob("*") if path.is_file() and path.stat().st_mode & 0o044]
    assert not [path for path in files if TOKEN.encode() in path.read_bytes()]


def test_a_whole_path_that_the_node_lacks_is_explained(launch, cluster):
    data = launch.folder / launch.write("data/1.bin", "")
    script = launch.write("t.py", "import sys; open(sys.argv[1])")
    run = launch(*cluster.one, "framework=none", "--", script, data, code=1)
    assert "data was not sent to the nodes, because git ignores it" in run.cause["advice"]
