"""The run directory is the user's too. Nothing of theirs is overwritten, misread or removed."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from harness import ROOT, wait_until

NAMES = [
    "config.yaml", "report.json", "run.json", "events.jsonl", "source.json", "sweep.json",
    "report.html", "requests", "call", "code",
]  # fmt: skip
THEIRS = '{"format": 1, "state": "succeeded", "event": "attempt_started"}\n'
HOLD = "until [ -e go ]; do sleep .05; done"


def backdate(folder, days, spare=()):
    """As if all that is known of the run were so much older."""
    then = time.time() - days * 86400
    for path in Path(folder).rglob("*"):
        if path.name in ("run.json", "events.jsonl"):
            text = path.read_text()
            lines = [text] if path.suffix == ".json" else text.splitlines()
            key = "created" if path.suffix == ".json" else "time"
            path.write_text("".join(json.dumps(json.loads(n) | {key: then}) + "\n" for n in lines))
        if path.name not in spare:
            os.utime(path, (then, then))


def clean(launch, *words, **options):
    return launch.cli("clean", "--yes", *(words or ["--older-than=0s"]), **options).out


@pytest.mark.parametrize("when", ["before the run", "by the script"])
def test_files_with_the_names_of_ours_are_kept_and_break_no_command(launch, when):
    launch.write("theirs", THEIRS)
    # Not while an event is being added: no file can be checked and appended to in one step.
    copy = 'until grep -qs ranks_started "$LAUNCH_RUN_DIR/events.jsonl"; do sleep .05; done; '
    copy += "; ".join(f'cp theirs "$LAUNCH_RUN_DIR/{name}"' for name in NAMES)
    if when == "before the run":
        copy = ":"
        for name in NAMES:
            launch.write(f"runs/a/{name}", THEIRS)
    script = f'echo hello; [ "$LAUNCH_ATTEMPT" = 1 ] || {{ {copy}; exit 3; }}'
    launch("--", "sh", "-c", script, run_dir="runs/a", code=3)
    assert "runs/a: failed" in launch.cli("status", "runs/a").out
    assert "failed" in launch.cli("runs").out and "code 3" in launch.cli("report").out
    assert "code 3" in Path(launch.cli("report", "--html").out.strip()).read_text()
    launch.cli("resume", "runs/a")
    launch.cli("diff", "runs/a", "runs/a")
    assert launch.cli("logs", "runs/a").out.count("hello") == 2
    assert {Path("runs/a", name).read_text() for name in NAMES} == {THEIRS}


def test_a_script_that_appends_to_its_events_file_gets_no_more_of_ours(launch):
    script = 'until grep -q ranks_started "$F"; do sleep .05; done; echo mine >>"$F"'
    run = launch("--", "sh", "-c", f'F="$LAUNCH_RUN_DIR/events.jsonl"; {script}')
    assert (run.dir / "events.jsonl").read_text().endswith("mine\n")


def test_a_script_may_empty_its_folder(launch):
    run = launch("--", "sh", "-c", 'find "$LAUNCH_RUN_DIR" -mindepth 1 -delete; exit 3', code=3)
    assert ": failed" in launch.cli("status", run.dir).out


def test_a_job_that_is_refused_leaves_the_users_folder_as_it_was(launch, monkeypatch):
    launch.write("bin/sbatch", "#!/bin/sh\necho 'sbatch: error: invalid partition' >&2; exit 1")
    launch.write("bin/scontrol", "#!/bin/sh\necho 'ClusterName = a'")
    monkeypatch.setenv("PATH", str(launch.folder / "bin"), prepend=":")
    launch.write("exp/config.yaml", "job: {command: ['true']}")
    launch.write("exp/job.sbatch", "mine")
    assert "invalid partition" in launch.refuses("exp/config.yaml", "backend=slurm", "run.dir=exp")
    assert sorted(os.listdir("exp")) == ["config.yaml", "job.sbatch"]
    assert Path("exp/job.sbatch").read_text() == "mine"


def test_clean_takes_only_our_files_from_a_folder_that_was_the_users(launch):
    launch.write("runs/mine/notes/thesis.txt", "years of work")
    launch.write("runs/mine/attempt_0/old.txt", "also mine")
    launch("--", "true", run_dir="runs/mine")
    launch.write("runs/mine/later.txt", "added since")
    assert "only launch's own" in clean(launch)
    assert sorted(os.listdir("runs/mine")) == ["attempt_0", "later.txt", "notes"]


def test_clean_spares_what_was_there_before_a_run_of_an_earlier_release(launch):
    shutil.copytree(ROOT / "tests/data/format-1", "runs/old")
    launch.write("runs/old/notes.txt", "mine")
    clean(launch)
    assert os.listdir("runs/old") == ["notes.txt"]


def test_clean_spares_a_live_run_inside_one_that_has_ended(launch):
    launch("--", "sh", "-c", 'echo weights >"$LAUNCH_RUN_DIR/model.pt"', run_dir="runs/exp")
    inner = launch.start("--", "sh", "-c", HOLD, run_dir="runs/exp/seeds/1")
    inner.pids()
    assert "Removed 1 of 1" in clean(launch) and os.listdir("runs/exp") == ["seeds"]
    Path("go").touch()
    assert inner.wait(0).report["state"] == "succeeded"


def test_clean_ages_a_run_by_its_last_sign_of_life(launch):
    launch("--", "sh", "-c", 'echo weights >"$LAUNCH_RUN_DIR/model.pt"', run_dir="runs/a")
    backdate("runs/a", 35, spare=["model.pt"])
    assert "nothing to remove" in clean(launch, "--older-than=30d")
    backdate("runs/a", 35)
    assert "Removed 1 of 1" in clean(launch, "--older-than=30d")


@pytest.mark.parametrize("what", ["a run", "a sweep"])
def test_of_several_resumes_at_once_only_one_runs(launch, what):
    script = f'[ "$LAUNCH_ATTEMPT" != 0 ] || exit 1; echo >>started; {HOLD}'
    sweep = ["--multirun", "job.args.x=1"] if what == "a sweep" else []
    launch.cli(*sweep, "--", "sh", "-c", script, code=1)
    resumes = [launch.spawn([launch.command, "resume"]) for _ in range(4)]
    wait_until(lambda: [each.process.poll() for each in resumes].count(2) == 3)
    Path("go").touch()
    assert sorted(each.wait().code for each in resumes) == [0, 2, 2, 2]
    assert Path("started").read_text() == "\n"


def test_a_run_whose_stored_command_was_changed_is_resumed_only_on_trust(launch):
    run = launch("--", "echo", "mine")
    for path in run.dir.rglob("config.yaml"):
        path.write_text(path.read_text().replace("- echo", "- touch"))
    assert "--trust" in launch.refuses("resume", run.dir) and not Path("mine").exists()
    launch.cli("resume", "--trust", run.dir)
    assert Path("mine").exists()


def test_a_remote_run_of_an_earlier_release_is_unknown_until_it_is_given_up(launch):
    shutil.copytree(ROOT / "tests/data/format-1", "runs/old")
    assert "already ended" in launch.cli("cancel", "runs/old").out
    os.remove("runs/old/report.json")
    info = json.loads(Path("runs/old/run.json").read_text()) | {"handle": {"job_id": "1"}}
    Path("runs/old/run.json").write_text(json.dumps(info))
    assert ": unknown: an earlier release" in launch.cli("status", "runs/old").out
    assert "given up" in launch.cli("cancel", "--force", "runs/old").out
    assert "cancelled" in launch.cli("runs").out


def test_a_job_is_cancelled_though_no_more_can_be_written(launch):
    run = launch("backend.detach=true", "--", "sh", "-c", HOLD)
    full = ["sh", "-c", 'trap "" XFSZ; (ulimit -f 0; exec "$@") | cat', "-"]
    assert "cancelled" in launch.spawn([*full, launch.command, "cancel", run.dir]).wait(0).out


def test_the_record_is_not_taken_for_a_run_inside_the_run(launch):
    run = launch("--", "true")
    assert "is a run, and not a folder" in launch.refuses("clean", run.dir, "--keep=0", "--yes")
    assert ".launch-run" not in launch.cli("runs", run.dir).out
