"""The command line of a rank: how it is put together, and what Python would make of it."""

import dataclasses
import json
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from launcher import interpreter, uv_run
from launcher.model.schema import Program
from launcher.worker.debug import swallow

NOT_PYTHON = "the command is not a plain Python script or module"
_PYTHON_FLAG = re.compile(r"-([uOBbsqPEIS]+|[WX].*)")
# pip writes this in place of a `#!` line that would be too long, or would hold a space.
_EXEC_BY_SHELL = re.compile(r"""#!/bin/sh\n'''exec' (.+) "\$0" "\$@"\n""")
# Read by the interpreter, the loader or a native library, where the template cannot see it happen.
_READ_AT_START = re.compile(
    r"PYTHON|LD_|LC_|LANG$|TZ$|MALLOC_|GLIBC_|G?OMP_|KMP_|MKL_|OPENBLAS_|ATEN_|(PY)?TORCH_|GLOG_|TF_"
)
_VARIES = r"\0(rank|local_rank|node_rank|world_size|attempt)\0"
_NEEDS_NO_QUOTES = re.compile(r"[\w./:+@%*-]+", re.ASCII)


@dataclass(frozen=True)
class PythonCommand:
    python: str
    flags: tuple[str, ...]
    target: str
    is_module: bool
    first_argument: int
    """Where the program's own arguments start."""
    by_shebang: bool = False
    """The command is the script itself, such as a console script, and names its own Python."""

    @property
    def deaf_flag(self) -> str | None:
        """A flag that makes Python skip our hook."""
        return next((flag for flag in self.flags if re.fullmatch(r"-[^WX]*[EIS].*", flag)), None)


def assemble(job: Program) -> list[str]:
    """The command without its wrapper. It may still hold placeholders."""
    words = list(job.command)
    if words[0].startswith("-") or (job.interpret and words[0].endswith((".py", ".pyz"))):
        if words[0] == "-u":
            del words[0]
        words = [str(job.python), "-u", *words]
    write = {"space": _with_a_space, "equals": _with_equals, "hydra": _for_hydra}[job.arg_style]
    return words + [word for name, value in job.args.items() for word in write(name, value)]


Argument = str | list[str] | bool | None


def _flag(name: str) -> str:
    return name if name.startswith("-") else f"--{name}"


def _with_a_space(name: str, value: Argument) -> list[str]:
    if value is None or isinstance(value, bool):
        return [_flag(name)] if value else []
    if isinstance(value, list):
        return [_flag(name), *value]
    if value.startswith("-") and _flag(name).startswith("--"):
        return [f"{_flag(name)}={value}"]  # or argparse would take the value for a flag
    return [_flag(name), value]


def _with_equals(name: str, value: Argument) -> list[str]:
    """Booleans are spelt as in Python, which suits parsers that evaluate a value, and the rest."""
    if isinstance(value, list):
        value = f"[{','.join(value)}]"
    return [] if value is None else [f"{_flag(name)}={value}"]


def _for_hydra(name: str, value: Argument) -> list[str]:
    if name.startswith("-"):  # one of Hydra's own flags
        return _with_a_space(name, value)
    if isinstance(value, list):
        return [f"{name}=[{','.join(map(_hydra_text, value))}]"]
    return [f"{name}={_hydra_text(value) if isinstance(value, str) else json.dumps(value)}"]


def _hydra_text(text: str) -> str:
    if _NEEDS_NO_QUOTES.fullmatch(re.sub(_VARIES, "0", text)):
        return text
    # Backslashes stand for themselves, except before a quote.
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + (m[2] and "\\'"), text) + "'"


def is_python(word: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", os.path.basename(word)))


def is_left_to_path(word: str, settled_python: str | None) -> bool:
    """Whether a settled command still starts with a bare `python`, because job.python was not set.
    Setting that, as a stored config otherwise would, puts another interpreter in its place."""
    return is_python(word) and "/" not in word and word != settled_python


def as_python(
    words: Sequence[str], python: str | None, shebang: Sequence[str] = ()
) -> PythonCommand | None:
    """None unless this runs a Python script or module. `shebang` is what `read_shebang` found."""
    if shebang:
        return PythonCommand(shebang[0], tuple(shebang[1:-1]), shebang[-1], False, 1, True)
    if words[0] != python and not is_python(words[0]):
        return None
    index = 1
    while index < len(words):
        word, flags = words[index], tuple(words[1:index])
        if word == "-m" and index + 1 < len(words):
            return PythonCommand(words[0], flags, words[index + 1], True, index + 2)
        if not word.startswith("-"):
            return PythonCommand(words[0], flags, word, False, index + 1)
        if not _PYTHON_FLAG.fullmatch(word):
            return None
        index += 2 if word in ("-W", "-X") else 1
    return None


def environment(job: Program, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that every rank inherits or is given by the user."""
    merged = {**environ, **job.env}
    return {
        name: value for name, value in merged.items() if value is not None and "\0" not in value
    }


def which(name: str, cwd: str, environ: Mapping[str, str]) -> str | None:
    """The file that a rank's command would run."""
    if "/" in name:
        return shutil.which(os.path.join(cwd, name))
    return shutil.which(name, path=environ.get("PATH"))


def read_shebang(word: str, cwd: str, environ: Mapping[str, str]) -> tuple[str, ...]:
    """If this program is a Python script, what runs it: the interpreter, its flags, the script."""
    path = None if "\0" in word else which(word, cwd, environ)
    head = ""
    with swallow(OSError), open(path or "", "rb") as file:
        head = os.fsdecode(file.read(4096))
    words: list[str] = []
    if by_shell := _EXEC_BY_SHELL.match(head):
        with swallow(ValueError):
            words = shlex.split(by_shell[1])
    elif head.startswith("#!") and "\r" not in head.partition("\n")[0]:
        words = head[2:].partition("\n")[0].split()
    if words and os.path.basename(words[0]) == "env":
        words = words[2:] if words[1:2] == ["-S"] else words[1:]
    if not (path and words and is_python(words[0]) and all(map(_PYTHON_FLAG.fullmatch, words[1:]))):
        return ()
    return (*words, word if "/" in word else path)


def why_cold(job: Program, shebang: Sequence[str] = ()) -> str | None:
    """Why ranks cannot be forked from a template, as far as the config tells."""
    words = assemble(job)
    command = as_python(words, job.python, shebang)
    if job.warm_start == "false":
        return "job.warm_start is false"
    if not job.observe:
        return "job.observe is false"
    if job.wrapper:
        return "job.wrapper has to start each rank itself"
    varying = [name for name, value in job.env.items() if value and re.search(_VARIES, value)]
    if run := uv_run.parse(words):
        if refusal := run.refusal(varying):
            return refusal
        command = behind_uv(run)
    if command is None:
        return NOT_PYTHON
    if command.deaf_flag:
        return f"Python is run with {command.deaf_flag}"
    if any(re.search(_VARIES, word) for word in words[: command.first_argument]):
        return "ranks run different programs"
    for name in filter(_READ_AT_START.match, varying):
        return f"{name} is read when a process starts, and differs between ranks"
    return None


def behind_uv(run: uv_run.UvRun) -> PythonCommand | None:
    """What `uv run` is to run, as far as the words tell. Only uv knows which Python that gets, and
    whether a bare name is a console script. `first_argument` counts uv's own words too."""
    words, before = run.program, run.first_word
    if is_python(words[0]):
        command = as_python(words, None)
        if command is None:
            return None
        return dataclasses.replace(command, first_argument=before + command.first_argument)
    is_command = not (run.is_module or run.is_script)
    return PythonCommand("python", (), words[0], run.is_module, before + 1, is_command)


def ask_ranks_python(job: Program, package: str) -> interpreter.Installed | None:
    """What the ranks' Python says of itself. None if the command does not show which that is.

    That includes `uv run`, which may yet make the environment or change what is in it.
    """
    environ, words = environment(job, os.environ), assemble(job)
    command = as_python(words, job.python)
    command = command or as_python(words, None, read_shebang(words[0], job.cwd, environ))
    if command is None or "\0" in "".join([command.python, *command.flags]):
        return None
    python = which(command.python, job.cwd, environ)
    return interpreter.ask([python, *command.flags], environ, job.cwd, package) if python else None
