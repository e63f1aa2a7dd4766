"""The code that runs on a node is the code that was meant, and what a rank lacks is explained."""

import json
import os
import sys

import pytest
from stand_in_ssh import Project

import launcher

FINDER = """
import importlib.machinery, importlib.util, sys
MAPPING = {mapping!r}
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in MAPPING:
            return importlib.util.spec_from_file_location(name, MAPPING[name] + "/__init__.py")
        if (parent := name.rpartition(".")[0]) in MAPPING:
            return importlib.machinery.PathFinder.find_spec(name, [MAPPING[parent]])
sys.meta_path.append(Finder)
"""
SHOWS_ITS_PACKAGE = """
    import importlib.util, mypkg
    print(mypkg.VERSION, importlib.util.find_spec("mypkg.deleted"), "homes" in mypkg.__file__)
"""


@pytest.fixture
def project(launch):
    return Project(launch)


def installed(project, name, how, source):
    """An environment that has mypkg from the folder `source`."""
    if how == "finder":
        finder = FINDER.format(mapping={"mypkg": f"{source}/mypkg"})
        files = {"__editable___demo_finder.py": finder}
        return project.environment(name, "import __editable___demo_finder", **files)
    if how == "wheel":
        return project.environment(name, **{"mypkg/__init__.py": "VERSION = 'old'"})
    return project.environment(name, *[source] * (how == "path"))


def active(python):
    return {"VIRTUAL_ENV": str(python.parent.parent)}


@pytest.mark.parametrize(
    ("here", "there", "warm"),
    [
        ("path", "finder", "true"),
        ("path", "path", "false"),
        ("finder", "path", "true"),
        ("finder", "wheel", "false"),
        ("finder", "nothing", "true"),
        ("nothing", "path", "true"),
        ("nothing", "finder", "false"),
    ],
)
def test_a_package_of_the_project_comes_from_what_was_sent(launch, project, here, there, warm):
    project.write("src/mypkg/__init__.py", "VERSION = 'new'")
    launch.write("old/mypkg/__init__.py", "VERSION = 'old'")
    launch.write("old/mypkg/deleted.py", "")
    laptop = installed(project, "laptop", here, project.folder / "src")
    host = installed(project, "host", there, launch.folder / "old")
    words = [f"job.python={host}", f"job.warm_start={warm}"]
    script = project.write("scripts/t.py", SHOWS_ITS_PACKAGE)
    assert project.remotely(*words, "--", script, env=active(laptop)).log() == "new None True\n"


def test_a_folder_of_the_project_hides_no_package_that_the_host_has_installed(launch, project):
    project.write("src/mypkg/__init__.py", "VERSION = 'only a guess'")
    project.write("logger/run1.txt", "")
    laptop = project.environment("laptop", project.folder)
    files = {"mypkg/__init__.py": "VERSION = 'installed'", "logger.py": "VERSION = 'installed'"}
    host = project.environment("host", **files)
    project.write("scripts/t.py", "import mypkg, logger; print(mypkg.VERSION, logger.VERSION)")
    words = [f"job.python={host}", "--", "scripts/t.py"]
    assert project.remotely(*words, env=active(laptop)).log() == "installed installed\n"
    project.write("pyproject.toml", '[project]\nname = "MyPkg"\n')
    assert project.remotely(*words, env=active(laptop)).log() == "only a guess installed\n"


def test_a_namespace_package_and_its_version_come_along(launch, project):
    project.write("lib/company/tool/__init__.py", "WORD = 'new'")
    launch.write("old/company/tool/__init__.py", "WORD = 'old'")
    launch.write("old/company/other.py", "WORD = 'theirs'")
    origin = {"url": project.folder.as_uri(), "dir_info": {"editable": True}}
    files = {
        "tool-1.2.dist-info/METADATA": "Name: company-tool\nVersion: 1.2\n",
        "tool-1.2.dist-info/direct_url.json": json.dumps(origin),
    }
    laptop = project.environment("laptop", project.folder / "lib", **files)
    host = project.environment("host", launch.folder / "old")
    source = """
        from importlib.metadata import version
        from company import other, tool
        print(tool.WORD, other.WORD, version("company-tool"))
    """
    words = [f"job.python={host}", "--", project.write("t.py", source)]
    assert project.remotely(*words, env=active(laptop)).log() == "new theirs 1.2\n"


def test_an_editable_package_outside_the_project_is_named_and_can_be_sent(launch, project):
    launch.write("other/mypkg/__init__.py", "VERSION = 'new'")
    env = active(installed(project, "laptop", "path", launch.folder / "other"))
    script = project.write("t.py", SHOWS_ITS_PACKAGE)
    run = project.remotely("--", script, env=env, code=1)
    assert f"not sent: mypkg ({launch.folder}/other/mypkg)" in run.err
    assert f"job.send=[{launch.folder}/other/mypkg]" in run.cause["advice"]
    run = project.remotely(f"job.send=[{launch.folder}/other/mypkg]", "--", script, env=env)
    assert run.log() == "new None True\n" and "not sent" not in run.err


def test_only_a_path_to_what_was_sent_whole_is_changed(launch, project):
    project.ignore("*.bin", "*.so")
    for name in ("conf/a.yaml", "data/index.txt", "data/1.bin", "empty/.gitkeep", "lib/a.so"):
        project.write(name, "")
    project.write("lib/helper.py", "")
    project.write("conf/__pycache__/a.pyc", "")
    (launch.folder / "alias").symlink_to(project.folder)
    top = project.folder
    moved = [f"{top}/conf/", f"--c={top}/conf/a.yaml", f"+c={top}/data/index.txt"]
    moved += [f"c=[x,{top}/conf/a.yaml]", f"{launch.folder}/alias/conf"]
    kept = [f"{top}/data", f"--d={top}/data/1.bin", f"{top}/empty", f"{top}/conf/out", str(top)]
    source = """
        import helper, json, os, sys
        print(json.dumps([__file__, helper.__file__, os.environ["CONF"], *sys.argv[1:]]))
    """
    words = [f"job.env.PYTHONPATH={top}/lib", f"job.env.CONF={top}/conf"]
    run = project.remotely(*words, "--", top / project.write("t.py", source), *moved, *kept)
    seen = json.loads(run.log())
    assert seen[-len(kept) :] == kept
    assert all(str(project.homes) in word for word in seen[: -len(kept)]), seen
    assert f"node's own: {top}/data, {top}/data/1.bin, {top}/empty, {top}/conf/out" in run.err


def test_links_lead_where_they_do_on_the_client(launch, project):
    project.write("conf/base.yaml", "base ")
    launch.write("outside/file.txt", "file ")
    launch.write("outside/folder/a.txt", "folder")
    links = {
        "absolute": project.folder / "conf/base.yaml",
        "conf/chained": "../absolute",
        "whole": project.folder / "conf",
        "out_and_back": "../project/conf/base.yaml",
        "file": launch.folder / "outside/file.txt",
        "data": "../outside/folder",
        "loop": "loop",
    }
    for name, target in links.items():
        (project.folder / name).symlink_to(target)
    line = "cat absolute conf/chained whole/base.yaml out_and_back file data/a.txt; echo; realpath whole"
    contents, folder = project.remotely("--", "sh", "-c", line).log().splitlines()
    assert contents == "base base base base file folder" and folder.startswith(str(project.homes))


def test_a_script_that_is_a_link_brings_the_modules_beside_it(launch, project):
    launch.write("tools/helper.py", "")
    launch.write("tools/t.py", "import helper; print(helper.__file__)")
    (project.folder / "t.py").symlink_to(launch.folder / "tools/t.py")
    assert project.remotely("--", "t.py").log().startswith(str(project.homes))


def test_a_folder_that_is_named_by_way_of_a_link_can_be_sent(launch, project):
    launch.write("tools/t.py", "import os; print(os.path.realpath('data/a.txt', strict=True))")
    launch.write("shared/a.txt", "")
    (project.folder / "tools").symlink_to("../tools")
    (project.folder / "data").symlink_to(launch.folder / "shared")
    run = project.remotely("job.send=[data]", "--", "tools/t.py")
    assert run.log().startswith(str(project.homes))


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["python", "-c", "open('data/x.txt')"], "data was not sent to the nodes, because git ignores it"),
        (["sh", "-c", "cat .env"], ".env was not sent to the nodes, because it looks like a credential"),
        (["python", "-c", "open('current')"], "current was not sent to the nodes, because it is a link"),
        (["python", "-c", "open('../shared.txt')"], "because it is outside the project"),
        (["python", "-c", "from pkg import _version"], "pkg/_version.py was not sent"),
        (["-m", "pkg._version"], "pkg/_version.py was not sent"),
        (["python", "-c", "import data"], f"ran in {sys.executable}, which has no data"),
        (["sh", "-c", f"{sys.executable} -c 'import absent'"], f"ran in {sys.executable}"),
        (["python", "-c", "open('typo.txt')"], "Fix this error first"),
        (["python", "-c", "raise KeyError('data')"], "Fix this error first"),
    ],
    ids="ignored credential link outside name module package in_a_shell typo other".split(),  # noqa: SIM905
)  # fmt: skip
def test_the_verdict_says_what_a_rank_lacks(launch, project, command, said):
    project.ignore("data/", "_version.py")
    for name in ("data/x.txt", ".env", "pkg/__init__.py", "pkg/_version.py", "../shared.txt"):
        project.write(name, "")
    (project.folder / "current").symlink_to("data/x.txt")
    run = project.remotely(f"job.python={sys.executable}", "--", *command, code=1)
    assert said in run.cause["advice"]


def test_what_the_verdict_advises_sends_the_file(project):
    project.ignore("data/")
    project.write("data/x.txt", "found\n")
    words = ["--", "cat", "data/x.txt"]
    run = project.remotely(*words, code=1)
    assert "named by the job, but not sent whole: data/x.txt" in run.err
    assert project.remotely(run.cause["advice"].split("'")[1], *words).log() == "found\n"


def test_a_second_job_from_one_python_process_has_the_edited_code(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    for word in ("one", "two"):
        project.write("t.py", f"print('{word}')")
        folder = launcher.run(["t.py"], overrides=project.host).run_dir
        with open(os.path.join(folder, "attempt_0/0/stdout.log")) as log:
            assert log.read() == f"{word}\n"
