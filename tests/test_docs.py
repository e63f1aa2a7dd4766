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
    for link in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


def test_the_table_of_keys_is_current():
    generator = runpy.run_path(str(ROOT / "docs/generate.py"))
    assert generator["page"]() == generator["PAGE"].read_text(), "run ./dev docs"


def test_help_and_completion(launch, monkeypatch):
    usage = launch.cli("--help").out
    assert len(usage.splitlines()) < 24 and max(map(len, usage.splitlines())) < 80
    assert all(name in usage for name in SUBCOMMANDS)
    assert "timeouts.hang=null" in launch.cli("help", "timeouts").out
    assert "One of: space, equals, hydra" in launch.cli("help", "job.arg_style").out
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
