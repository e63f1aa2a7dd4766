import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from harness import BIN, ROOT

from launcher.cli.main import SUBCOMMANDS

PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_the_docs_show_works(launch, page, monkeypatch):
    monkeypatch.setenv("PATH", str(BIN), prepend=":")
    launch.write("train.py", "print('trained')")
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        named = re.match(r"# (\S+\.\w+)\n", code)
        file = launch.write(named[1] if named else f"block.{language}", code)
        if language == "bash":
            code = code.replace("launch ", "launch plan accelerator.count=8 ")
        command = {
            "sh": ["bash", "-ec", code],
            "bash": ["bash", "-ec", code],
            "python": [sys.executable, *["-m", "pytest"] * bool(named), file],
            "yaml": [launch.command, "plan", file, "--", "train.py"],
        }.get(language)
        if command:
            launch.spawn(command).wait(0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_worked_backend_and_listener_work(launch, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)
    for number, code in enumerate(blocks):
        launch.write(f"site/worked{number}.py", code)
    points = "".join(f"worked{n} = worked{n}\n" for n in range(len(blocks)))
    launch.write("site/worked-1.dist-info/METADATA", "Name: worked\nVersion: 1\n")
    launch.write("site/worked-1.dist-info/entry_points.txt", f"[launch.plugins]\n{points}")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    run = launch("backend=polite", "journal.path=endings.txt", "--", "nice")
    assert int(run.log(0)) > os.nice(0)
    assert Path("endings.txt").read_text() == f"{run.dir.absolute()} succeeded\n"


def test_the_table_of_keys_is_current():
    generator = runpy.run_path(str(ROOT / "docs/generate.py"))
    assert generator["page"]() == generator["PAGE"].read_text(), "run ./dev docs"


def test_help_and_completion(launch, monkeypatch):
    usage = launch.cli("--help").out
    assert len(usage.splitlines()) < 24 and max(map(len, usage.splitlines())) < 80
    assert all(name in usage for name in SUBCOMMANDS)
    assert "timeouts.hang=null" in launch.cli("help", "timeouts").out
    assert "space, equals, hydra" in " ".join(launch.cli("help", "job.arg_style").out.split())
    assert "--seconds" in launch.cli("help", "profile").out
    assert "Did you mean timeouts.hang?" in launch.refuses("help", "hang")
    monkeypatch.setenv("PATH", str(BIN), prepend=":")
    script = 'eval "$(launch completion)"; COMP_LINE="launch $0"; COMP_POINT=99; _launch; echo "${COMPREPLY[@]}"'
    for word, expected in (
        ("+recipe=tpu_4", "tpu_4chip"),
        ("timeouts.ha", "timeouts.hang="),
        ("backend=sl", "slurm"),
    ):
        assert launch.spawn(["bash", "-c", script, word]).wait(0).out.strip().endswith(expected)


def test_a_run_directory_of_format_1_opens(launch):
    """tests/data/format-1 is what users have on disk. Never regenerate it."""
    shutil.copytree(ROOT / "tests/data/format-1", "old")
    assert "old: failed: rank 2 raised ValueError" in launch.cli("status", "old").out
    verdict = launch.cli("report", "--full", "old").out
    assert (
        "train.py:14" in verdict
        and "after 2 attempts" in verdict
        and "ranks 0-1 in all_reduce" in verdict
    )
    assert launch.cli("logs", "old", "--rank", "0").out == "step 0\nstep 1\n" * 2
    assert "rank 2" in launch.cli("analyze", "old").out
    launch.cli("report", "old", "--html")
    assert "all_reduce" in Path("old/report.html").read_text()
    words = ["old/config.yaml", "job.cwd=.", f"job.python={sys.executable}"]
    assert launch.plan(*words)["world_size"] == 3
    Path("old/report.json").write_text('{"format": 99}')
    assert "Upgrade launch" in launch.refuses("report", "old")
