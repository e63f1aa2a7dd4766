"""Boil an error's message down to one line."""

import re

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\a\x1b\n]*(?:\a|\x1b\\)")
_AN_ERROR = re.compile(r"[\w.]*(?:Error|Exception): \S")
_LONGEST = 300
_LONGEST_INTRODUCTION = 100


def without_colours(text: str) -> str:
    """Links and the other codes for a terminal go too."""
    return _ESCAPES.sub("", text)


def gist(message: str, reason: str = "") -> str:
    """The first line, followed by the one that says why, if that is another. `reason` is that
    line where a plugin has recognised it."""
    lines = [line.strip() for line in without_colours(message).splitlines()]
    lines = [line for line in lines if any(map(str.isalnum, line))] or lines[:1]
    if not lines:
        return ""
    first, *rest = lines
    reason = reason or _reason(first, rest)
    if not reason or reason in first[:_LONGEST]:
        return first[:_LONGEST]
    if len(first) > _LONGEST_INTRODUCTION:
        first = first[:_LONGEST_INTRODUCTION].rsplit(" ", 1)[0]
    between = " " if first.endswith(":") and rest[:1] == [reason] else " ... "
    return f"{first}{between}{reason[:_LONGEST]}"


def _reason(first: str, rest: list[str]) -> str:
    """The last error that the message quotes, or else what its first line introduces."""
    if quoted := [line for line in rest if _AN_ERROR.match(line)]:
        return quoted[-1]
    return rest[0] if rest and first.endswith(":") else ""
