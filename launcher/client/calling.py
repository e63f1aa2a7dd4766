"""Turn a function into a script that ranks can run, and read back what it returned."""

import contextlib
import dis
import inspect
import io
import json
import linecache
import pickle
import re
import sys
import tokenize
import types
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from launcher.diagnosis.render import short
from launcher.errors import LaunchError
from launcher.model.report import Report
from launcher.runs.directory import RunDir
from launcher.worker.call import CELLS
from launcher.worker.debug import swallow

# What a function may be using, and the names in its code that suggest so.
_SIGNS = {
    "os.environ.update": {"environ", "update"},
    "os.putenv": {"putenv"},
    "os.chdir": {"chdir"},
    "sys.path": {"sys", "path"},
    "logging.config.dictConfig": {"dictConfig"},
    "exec": {"exec"},
}


@dataclass(frozen=True)
class Packed:
    files: dict[str, bytes]
    modules: frozenset[str]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the modules that unpickling will import."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: dict[str, None] = {}
        self.code: list[types.CodeType] = []
        self.cells: dict[str, list[str]] = {}
        """The lines of that code, by the name that ranks know its cell or file by. The other
        lines are blank, since they may hold secrets."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, types.CodeType):
            self.code.append(value)
            # Some versions of cloudpickle blank the file's name, and a verdict needs it.
            rebuild, parts = self.dispatch_table[types.CodeType](value)
            names, name = ("<dynamic-code>", value.co_filename), self._name(value)
            return rebuild, tuple(name if part in names else part for part in parts)
        if isinstance(value, types.ModuleType):
            self.modules[value.__name__] = None
        elif reduced is NotImplemented and isinstance(value, type | types.FunctionType):
            self.modules[value.__module__] = None
        return reduced

    def _name(self, code: types.CodeType) -> str:
        """What a verdict calls its file. Its source is noted, since the nodes may lack that."""
        file = code.co_filename
        cell = _name_of_a_cell(file)
        if lines := linecache.getlines(file):
            kept = self.cells.setdefault(cell or file, ["\n"] * len(lines))
            own = slice(code.co_firstlineno - 1, _last_line(code, lines))
            kept[own] = lines[own]
        return cell or file


def _last_line(code: types.CodeType, lines: list[str]) -> int:
    first = code.co_firstlineno
    last = max([first, *(line for _, _, line in code.co_lines() if line)])
    # A closing bracket has no bytecode, and a program that reads its own source needs it.
    if code.co_name == "<lambda>" or code.co_name.isidentifier():
        with contextlib.suppress(tokenize.TokenError, SyntaxError):
            last = max(last, first - 1 + len(inspect.getblock(lines[first - 1 :])))
    return last


def _name_of_a_cell(file: str) -> str | None:
    """As IPython's own tracebacks have it, such as `Cell In[3]`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    describe = getattr(getattr(shell, "compile", None), "format_code_name", None)
    words = describe(file) if describe else None
    return " ".join(words) if words else None


def _imports(code: types.CodeType, leading: bool) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            yield instruction.argval
        elif leading and instruction.opname.startswith(
            ("CALL", "STORE_SUBSCR", "STORE_ATTR", "POP_JUMP")
        ):
            return


def _outline(functions: list[types.CodeType], envs: dict[int, dict[str, str]]) -> str:
    """A function that is never called, and does all that the pickled ones might do before a late
    import. Warm start reads the script, and cannot read a pickle."""
    names = {name for code in functions for name in code.co_names}
    constants = [value for code in functions for value in code.co_consts]
    variables = {name for env in envs.values() for name in env}
    if "environ" in names:
        variables |= {c for c in constants if isinstance(c, str) and re.fullmatch(r"[A-Z_\d]+", c)}
    imported = {name for code in functions for name in _imports(code, leading=False)}
    lines = ["import logging, os, sys", repr(" ".join(sorted(names)))]
    lines += [f"import {name}" for name in sorted(imported) if name]
    lines += [f"os.environ[{name!r}] = ''" for name in sorted(variables)]
    lines += [use for use, signs in _SIGNS.items() if names >= signs]
    return "\n    ".join(["def outline():", *lines])


def pack(call: dict[str, Any]) -> Packed:
    """`call` is what worker/call.py reads."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    try:
        pickler.dump(call)
    except Exception as error:
        raise LaunchError(
            f"the function or its arguments cannot be sent to the ranks: {error}. Make such "
            "objects inside the function instead."
        ) from None
    code = getattr(call.get("function"), "__code__", None) or compile("", "", "exec")
    local = [*_imports(code, leading=True)]
    names = [name for name in (*pickler.modules, *local) if name != "__main__"]
    # The script is read by warm start, which preloads what it imports and judges by what it names.
    lines = [
        f"try:\n    import {name}\nexcept ImportError:\n    pass"
        for name in names
        if all(part.isidentifier() for part in name.split(".")) and "cloudpickle" not in name
    ]
    lines.append(_outline(pickler.code, call.get("envs", {})))
    # A function's bytecode suits only the version of Python that made it.
    needs = tuple(sys.version_info[:2]) if pickler.code else None
    lines.append("from _launch_worker.call import main")
    lines.append(f"main(__file__, {cloudpickle.__file__!r}, {needs})")
    modules = frozenset(name.partition(".")[0] for name in (*names, *_imports(code, leading=False)))
    files = {"main.py": "\n".join(lines).encode() + b"\n", "call.pkl": buffer.getvalue()}
    if pickler.cells:
        files[CELLS] = json.dumps(pickler.cells).encode()
    return Packed(files, modules)


def forget(run: RunDir) -> None:
    """Remove the function and the arguments of a run that has ended. They may be large."""
    for name in ("call.pkl", CELLS):
        with swallow(OSError):
            (run.own / "call" / name).unlink()


def _file_of(run: RunDir, report: Report, rank: int) -> Path:
    return run.attempt(report.attempts - 1) / str(rank) / "result.pkl"


def has_values(run: RunDir, report: Report) -> bool:
    return any(_file_of(run, report, each.rank).exists() for each in report.ranks if not each.role)


def collect(run: RunDir, report: Report, keep: bool = False) -> dict[int, Any]:
    """By rank. A rank that called sys.exit(0), or ran on a node with another disk, has none.
    Unless we `keep` their files, the values can be collected only once."""
    collected = run.own / f"values-collected-{report.attempts - 1}"
    if collected.exists():
        raise LaunchError(
            f"the values of {short(run.path)} went to the call that ran it, and are not kept. Use "
            "launcher.submit for values that another process can find."
        )
    values: dict[int, Any] = {}
    for number, rank in enumerate(report.ranks):
        if rank.role:
            values[number] = None
            continue
        path = _file_of(run, report, rank.rank)
        try:
            with path.open("rb") as file:
                values[rank.rank] = pickle.load(file)
            if not keep:
                with swallow(OSError):
                    collected.touch()
                    path.unlink()
        except FileNotFoundError:
            values[rank.rank] = None
        except Exception as error:
            raise LaunchError(
                f"what rank {rank.rank} returned cannot be loaded here: {error!r}. It is in {path}."
            ) from error
    return values
