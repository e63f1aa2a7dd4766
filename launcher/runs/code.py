"""Which code a run was submitted with, and a copy of it for `job.snapshot`."""

import dataclasses
import hashlib
import os
import shutil
from pathlib import Path

from launcher import git
from launcher.errors import LaunchError
from launcher.model.schema import Config, Program
from launcher.runs import catalog, removal
from launcher.runs.directory import RunDir
from launcher.runs.files import is_a_real_folder
from launcher.worker import relocation


def state(program: Program, with_changes: bool) -> dict[str, str]:
    """The commit, and a digest of the script and of uncommitted changes."""
    commit = git.ask(program.cwd, "rev-parse", "HEAD")
    found = {"commit": commit.decode().strip()} if commit else {}
    if with_changes:
        digest = hashlib.sha256(git.ask(program.cwd, "diff", "HEAD") or b"" if commit else b"")
        for word in program.command:
            if word.endswith(".py") and os.path.isfile(path := os.path.join(program.cwd, word)):
                digest.update(Path(path).read_bytes())
        found["changes"] = digest.hexdigest()[:16]
    return found


def drift(program: Program, submitted: dict[str, str]) -> str | None:
    if program.snapshot or "changes" not in submitted:
        return None
    now = state(program, with_changes=True)
    if now == submitted or now.keys() != submitted.keys():  # this node may have no git
        return None
    commit = f" at commit {submitted['commit'][:10]}" if "commit" in submitted else ""
    return (
        f"the code has changed since this job was submitted{commit}, and the new code runs; "
        "job.snapshot=true would keep a copy"
    )


def checkout(program: Program) -> Path:
    top = git.top(program.cwd)
    if top is None:
        raise LaunchError(
            f"job.snapshot=true copies a git checkout, and {program.cwd} is not in one. "
            "Run `git init` there, or leave job.snapshot out."
        )
    return Path(top)


def _copy(root: Path, run_dir: Path, copy: Path) -> None:
    """Copy what git tracks or would track, and link what it ignores, such as data. What has not
    been committed may hold a secret, so only its owner can read the copy."""

    def listed(*flags: str) -> list[Path]:
        paths = (
            root / name for name in git.names(root, "ls-files", "-z", "--exclude-standard", *flags)
        )
        return [path for path in paths if not run_dir.is_relative_to(path)]

    changed = git.names(root, "diff", "HEAD", "--name-only", "--no-renames", "-z")
    committed = {*git.names(root, "ls-tree", "-r", "--name-only", "-z", "HEAD")}.difference(changed)
    runs = {run_dir, *(path for path in run_dir.parent.iterdir() if catalog.is_a_run(path))}
    for path in listed("--cached", "--others"):
        if runs.isdisjoint(path.parents) and os.path.lexists(path):
            target = copy / path.relative_to(root)
            target.parent.mkdir(parents=True, exist_ok=True)
            if is_a_real_folder(path):  # a submodule
                shutil.copytree(path, target, symlinks=True, ignore=shutil.ignore_patterns(".git"))
            else:
                shutil.copy2(path, target, follow_symlinks=False)
                if str(path.relative_to(root)) not in committed and not target.is_symlink():
                    target.chmod(target.stat().st_mode & 0o700)
    for path in listed("--others", "--ignored", "--directory"):
        target = copy / path.relative_to(root)
        if path.name != "__pycache__" and runs.isdisjoint(path.parents) and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.symlink_to(path)


def snapshot(config: Config, run_dir: Path) -> Config:
    """The job as it runs from the copy. A run that is resumed has its copy already."""
    root, run = checkout(config.job), RunDir(run_dir)
    copy = run_dir / "code"
    if "code" in removal.found_there(run):  # the user's own
        copy = run.own / "code"
    if not (copy.exists() and run.attempts()):
        _copy(root, run_dir, copy)
    return config.with_programs(lambda program: _in_the_copy(program, root, copy))


def _in_the_copy(program: Program, root: Path, copy: Path) -> Program:
    def moved(word: str) -> str:
        inside = os.path.isabs(word) and Path(word).is_relative_to(root)
        return str(copy / Path(word).relative_to(root)) if inside else word

    os.makedirs(moved(program.cwd), exist_ok=True)
    env = program.env | {relocation.VARIABLE: relocation.setting({str(root): str(copy)})}
    if search_path := env.get("PYTHONPATH", os.environ.get("PYTHONPATH")):
        env["PYTHONPATH"] = os.pathsep.join(map(moved, search_path.split(os.pathsep)))
    command = [moved(word) if word.endswith((".py", ".sh")) else word for word in program.command]
    return dataclasses.replace(program, cwd=moved(program.cwd), command=command, env=env)
