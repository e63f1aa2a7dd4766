"""The command line of a rank: how it is put together, and what Python would make of it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.config.schema import Program


@dataclass(frozen=True)
class PythonCommand:
    python: str
    target: str
    is_module: bool
    first_argument: int
    """Where the program's own arguments start."""


def assemble(job: Program) -> list[str]:
    """The command without its wrapper. It may still hold placeholders."""
    words = list(job.command)
    if words[0].startswith("-") or (job.interpret and words[0].endswith((".py", ".pyz"))):
        words = [str(job.python), "-u", *words[words[0] == "-u" :]]
    for name, value in job.args.items():
        flag = name if name.startswith("-") else f"--{name}"
        if value is True:
            words.append(flag)
        elif value is None or value is False:
            continue
        elif isinstance(value, list):
            words += [flag, *value]
        elif value.startswith("-") and flag.startswith("--"):
            words.append(f"{flag}={value}")  # or argparse would take the value for a flag
        else:
            words += [flag, value]
    return words


def is_python(word: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", os.path.basename(word)))


def as_python(words: Sequence[str], python: str | None) -> PythonCommand | None:
    """None unless this runs a script or module with flags that leave `sitecustomize` working."""
    if words[0] != python and not is_python(words[0]):
        return None
    index = 1
    while index < len(words):
        word = words[index]
        if word == "-m" and index + 1 < len(words):
            return PythonCommand(words[0], words[index + 1], True, index + 2)
        if not word.startswith("-"):
            return PythonCommand(words[0], word, False, index + 1)
        if not re.fullmatch(r"-([uOBbsq]+|[WX].*)", word):
            return None
        index += 2 if word in ("-W", "-X") else 1
    return None


def why_cold(job: Program) -> str | None:
    words = assemble(job)
    command = as_python(words, job.python)
    if job.warm_start == "false":
        return "job.warm_start is false"
    if job.wrapper:
        return "job.wrapper has to start each rank itself"
    if command is None:
        return "the command is not a plain Python script or module"
    if any(re.search(_VARIES, word) for word in words[: command.first_argument]):
        return "ranks run different programs"
    for name, value in job.env.items():
        if value and _READ_AT_START.match(name) and re.search(_VARIES, value):
            return f"{name} is read when a process starts, and differs between ranks"
    return None


# Read by the interpreter, the loader or a native library, where the template cannot see it happen.
_READ_AT_START = re.compile(
    r"PYTHON|LD_|LC_|LANG$|TZ$|MALLOC_|GLIBC_|G?OMP_|KMP_|MKL_|OPENBLAS_|ATEN_|(PY)?TORCH_|GLOG_|TF_"
)
_VARIES = r"\0(rank|local_rank|node_rank|world_size|attempt)\0"
