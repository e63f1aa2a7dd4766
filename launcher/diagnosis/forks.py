"""Where ranks part inside one call of a library, such as a trainer's `fit`."""

import itertools
import re
from collections.abc import Mapping, Sequence

from launcher.model.evidence import Frame

_UP_TO_THE_PACKAGE = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python\d[\d.t]*)/")
_ONLY_PASSES_ON = re.compile(r"wrap|decorat|^_*(call|call_impl|inner)_*$|^<")
_FIRST_CALLS, _LAST_CALLS = 3, 3


def inside_one_call(stacks: Mapping[int, Sequence[Frame]]) -> dict[int, str]:
    """For each rank whose own lines are all shared with the others: the way that it has gone from
    the library's frame at which they part. It is empty if they part in the user's code, or not at
    all."""
    python = {n: [frame for frame in stack if not frame.library] for n, stack in stacks.items()}
    python = {number: stack for number, stack in python.items() if stack}
    shared = _shared_depth(list(python.values()))
    ways = {}
    for number, stack in python.items():
        common, own = stack[:shared], stack[shared:]
        if own and any(f.user for f in common) and not any(f.user for f in own):
            ways[number] = _way(own)
    return ways


def _shared_depth(stacks: Sequence[Sequence[Frame]]) -> int:
    depth = 0
    for frames in zip(*stacks, strict=False):
        if len({(frame.file, frame.line) for frame in frames}) > 1:
            break
        depth += 1
    return depth


def _file(frame: Frame) -> str:
    return _UP_TO_THE_PACKAGE.sub("", frame.file)


def _package(frame: Frame) -> str:
    return _file(frame).partition("/")[0]


def _way(frames: Sequence[Frame]) -> str:
    """The first frame and the last of the same package have their lines, and the rest their names.
    Of what that package has called in turn, only the innermost function is given."""
    fork, *called = frames
    called = [frame for frame in called if not _ONLY_PASSES_ON.search(frame.function)]
    inside = [frame for frame in called if _package(frame) == _package(fork)]
    steps = [name for name, _ in itertools.groupby(frame.function for frame in inside)]
    if inside:
        steps[-1] += f" ({_file(inside[-1])}:{inside[-1].line})"
    if called and called[-1] not in inside:
        steps.append(called[-1].function)
    if len(steps) > _FIRST_CALLS + _LAST_CALLS + 1:
        steps = [*steps[:_FIRST_CALLS], "...", *steps[-_LAST_CALLS:]]
    return " > ".join([f"{_file(fork)}:{fork.line}, in {fork.function}", *steps])
