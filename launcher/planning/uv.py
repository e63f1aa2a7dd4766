"""Learn from uv how `uv run` starts a program, so that a template can be started the same way.

uv is run with the user's own options. It finds the project, syncs it, reads any script metadata
and `.env` file, and starts Python. There, worker/boot/ask_uv/_launch_answer.py reports what it was
given, and exits. So nothing here has to know how uv decides.
"""

import dataclasses
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from launcher import command, interpreter
from launcher.model import records
from launcher.planning import boot
from launcher.planning.recipe import Cold, Recipe, Shared
from launcher.uv_run import UvRun

_MARK = "--launch-asks-uv"
_OURS_BY_DEFAULT = (
    "PYTHONPATH", "PYTHONHASHSEED", "PYTHONWARNINGS", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
)  # fmt: skip


@dataclass(frozen=True)
class Answer:
    words: list[str]
    """The command that uv has run."""
    env: dict[str, str]
    cwd: str
    open_files: list[int]
    python: str


def question(run: UvRun, cwd: str, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The command and the variables that print an answer, and that never run the program."""
    if "UV_WORKING_DIR" in env:
        raise Cold("UV_WORKING_DIR is set")
    own_words = list(run.words[: run.first_word])
    if run.is_script:
        # uv has to see the script itself, for its metadata and for the project that it is in.
        # It would take a name that is no file for a program on PATH, or for an address.
        if not os.path.isfile(os.path.join(run.folder(cwd), run.program[0])):
            raise Cold(f"{run.program[0]} is not a file")
        words = [*own_words, run.program[0]]
    else:
        words = [word for word in own_words if word not in ("-m", "--module")]
        words += ["python", "-c", ""]
    return [*words, _MARK], {**env, **_our_variables(env)}


def _our_variables(env: Mapping[str, str]) -> dict[str, str]:
    """They put the hook that answers in the place of the one that starts a rank."""
    hook = os.path.join(boot.path_entry(), "ask_uv")
    entries = env.get("PYTHONPATH", "").split(os.pathsep)
    others = [entry for entry in entries if entry and entry != boot.path_entry()]
    return {
        "PYTHONPATH": os.pathsep.join([hook, *others]),
        "LAUNCH_BOOT": hook,
        "PYTHONWARNINGS": "ignore::_launch_answer.Never",
    }


def read_answer(output: bytes, env: Mapping[str, str]) -> Answer:
    """`env` is what `question` was given."""
    try:
        answer = records.load(Answer, interpreter.last_json(output))
    except TypeError:
        raise Cold("`uv run` did not get as far as starting Python") from None
    if not os.path.exists(answer.words[0]) and os.path.isabs(answer.words[0]):
        raise Cold("`uv run` gives each process a temporary environment of its own")
    variables = dict(answer.env)
    for name, value in _our_variables(env).items():
        if variables.pop(name, None) != value:
            raise Cold(f"`uv run` changes {name}")
        if name in env:
            variables[name] = env[name]
    return dataclasses.replace(answer, env=variables)


def check_same_for_rank(shared: Answer, of_rank: Answer, own_env: Mapping[str, str]) -> None:
    """Raise Cold unless a rank gets what all share, with its own variables on top."""
    expected = {**shared.env, **own_env}
    for name in sorted(expected.keys() | of_rank.env.keys()):
        if expected.get(name) != of_rank.env.get(name):
            raise Cold(f"`uv run` sets {name} from a variable that differs between ranks")
    if (shared.words, shared.cwd) != (of_rank.words, of_rank.cwd):
        raise Cold("`uv run` does not choose the same Python for every rank")


def recipe(run: UvRun, shared: Shared, answer: Answer) -> Recipe:
    outline = command.behind_uv(run)
    assert outline is not None  # or the plan would be a cold one
    program = run.words[run.first_word : outline.first_argument]
    interpreter_path = answer.words[0]
    if run.is_script:
        words = tuple(answer.words)
    elif run.is_module:
        words = (interpreter_path, "-m", *program)
    elif program[0] == "python":
        words = (interpreter_path, *program[1:])
    else:  # uv looks for any other name on the PATH that it gives
        words = program
        # Ahead of PATH, uv takes the name for a package in the working directory.
        if os.path.exists(os.path.join(answer.cwd, program[0], "__main__.py")):
            raise Cold(f"{program[0]} is also a folder that Python can run")
    shebang: tuple[str, ...] = ()
    if outline.by_shebang:
        shebang = command.read_shebang(words[0], answer.cwd, answer.env)
    python = command.as_python(words, interpreter_path, shebang)
    if python is None:
        raise Cold(command.NOT_PYTHON)
    if python.deaf_flag:
        raise Cold(f"Python is run with {python.deaf_flag}")
    env = {name: value for name, value in answer.env.items() if name not in shared.varying}
    environment = Path(answer.python).parent.parent
    return Recipe(
        env=env,
        varying=shared.varying,
        cwd=answer.cwd,
        cpus=shared.cpus,
        python=python,
        words=words,
        first_argument=outline.first_argument,
        open_files=(answer.open_files[0], answer.open_files[1]) if answer.open_files else None,
        installed=interpreter.stamps(map(str, environment.glob("lib/*/*-packages/*.dist-info"))),
    )


def foresee(run: UvRun, shared: Shared) -> Answer | None:
    """The likely answer, for `launch plan`, which must not have uv make or sync anything. None if
    there is no environment yet."""
    cwd = run.folder(shared.cwd)
    program = command.which(run.words[0], shared.cwd, shared.env)
    if program is None:
        raise Cold(f"{run.words[0]} is not installed")
    words = [program, "python", "find"]
    if run.is_script and _has_metadata(os.path.join(cwd, run.program[0])):
        words += ["--script", run.program[0]]
    elif "--no-project" in run.options:
        words += ["--no-project"]
    elif "--project" in run.options:
        words += ["--project", run.options["--project"]]
    elif run.is_script:
        words += ["--project", os.path.dirname(run.program[0]) or "."]
    if asked := run.options.get("--python") or run.options.get("-p"):
        words.append(asked)
    env = dict(shared.env)
    searched = env
    if not run.options.keys() & {"--active", "--no-project"}:
        env.pop("VIRTUAL_ENV", None)  # in a project, `uv run` ignores an active environment
        searched = env | {"PATH": os.defpath}
    python = os.fsdecode(interpreter.output_of(words, searched, cwd)).strip()
    programs = os.path.dirname(python)
    if not python or not os.path.exists(os.path.join(programs, os.pardir, "pyvenv.cfg")):
        return None
    env["PATH"] = os.pathsep.join([programs, env.get("PATH", os.defpath)])
    return Answer([python, run.program[0]], env, cwd, [], python)


def hidden_by_ours(run: UvRun, cwd: str, env: Mapping[str, str]) -> dict[str, str]:
    """What the `.env` files give for variables that we set by default. uv would keep ours."""
    if not (run.env_files or "UV_ENV_FILE" in env) or "--no-env-file" in run.options:
        return {}
    words = [run.words[0], "run", "--no-project", "--offline", "--python", sys.executable]
    words += [f"--env-file={file}" for file in run.env_files]
    output = interpreter.output_of([*words, "env", "-0"], env, run.folder(cwd))
    found = dict(entry.partition("=")[::2] for entry in os.fsdecode(output).split("\0"))
    return {name: found[name] for name in _OURS_BY_DEFAULT if name in found and name not in env}


def _has_metadata(script: str) -> bool:
    try:
        with open(script, "rb") as file:
            return any(line.rstrip() == b"# /// script" for line in file)
    except OSError:
        return False
