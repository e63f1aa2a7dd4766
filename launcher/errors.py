"""The one exception that is shown to users without a traceback."""

from collections.abc import Iterable

NO_MORE_PROCESSES = "no more processes are allowed. Raise `ulimit -u`, or the container's limit"


class LaunchError(Exception):
    """Bad input, or a machine that cannot run the job. The message names the cause and the fix."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or all of them when none is near."""
    import difflib

    choices = sorted(known)
    near = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.55)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(choices)}."
