"""Find the paths in a job's arguments and variables. The client and the node both do, alike."""

import dataclasses
import re
from collections.abc import Callable

from launcher.model.schema import Program

_ASSIGNMENT = re.compile(r"([-+]{0,2}[\w.@-]+=)(.*)", re.DOTALL)
_BETWEEN_ITEMS = re.compile(r"""([:,\[\]'"])""")
_SEARCHED_FOR_CODE = ("PYTHONPATH", "PATH")

Change = Callable[[str, bool], str | None]
"""It is given a text that may be a path, and whether that is a folder to search for code. It
returns the text to use, or None if it knows no such path."""


def changed(program: Program, change: Change) -> Program:
    """A path may be a whole word, follow `NAME=`, or be an item of a list such as `A:B` or
    `[A,B]`. One inside a longer text, such as a shell line, is not seen."""

    def word(text: str, is_for_code: bool = False) -> str:
        assignment = _ASSIGNMENT.fullmatch(text)
        name, value = assignment.groups() if assignment else ("", text)
        is_for_code = is_for_code or name[:-1] in _SEARCHED_FOR_CODE
        if (whole := change(value, is_for_code)) is not None:
            return name + whole
        if "://" in value:
            return text
        parts = _BETWEEN_ITEMS.split(value)
        if len(parts) > 1:
            parts[::2] = [change(item, is_for_code) or item for item in parts[::2]]
        return name + "".join(parts)

    def argument(value: object) -> object:
        if isinstance(value, list):
            return [word(item) for item in value]
        return word(value) if isinstance(value, str) else value

    env = dict(program.env)
    for name, value in program.env.items():
        if value:
            env[name] = word(value, name in _SEARCHED_FOR_CODE)
    return dataclasses.replace(
        program,
        command=[word(each) for each in program.command],
        wrapper=[word(each) for each in program.wrapper],
        args={name: argument(value) for name, value in program.args.items()},
        env=env,
    )


def is_a_list(text: str) -> bool:
    return bool(_BETWEEN_ITEMS.search(text))
