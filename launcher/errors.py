"""The one exception that is shown to users without a traceback."""

from collections.abc import Iterable

NO_MORE_PROCESSES = "no more processes are allowed. Raise `ulimit -u`, or the container's limit"


class LaunchError(Exception):
    """Bad input, or a machine that cannot run the job. The message names the cause and the fix."""


class Unconfirmed(LaunchError):
    """A backend cannot tell whether its scheduler has taken a job. The run directory is then kept,
    so that `launch status` and `launch cancel` can find the job by its foreseen handle."""


def suggest(word: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """A sentence that offers the nearest known word. If none is near it is `otherwise`, which by
    default lists them all."""
    import difflib

    choices = sorted(known)
    likely = [each for each in choices if _differ_in_one_place(word, each)] or [
        each for each in choices if is_a_slip_for(word, each.partition("_")[0])
    ]
    if len(likely) == 1:
        return f"Did you mean {likely[0]}?"
    if near := difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.55):
        return f"Did you mean {near[0]}?"
    return otherwise or f"Choose from: {', '.join(choices)}."


def _differ_in_one_place(typed: str, word: str) -> bool:
    return len(typed) == len(word) and sum(a != b for a, b in zip(typed, word, strict=True)) == 1


def is_a_slip_for(typed: str, word: str) -> bool:
    """Whether one character is missing or extra, or two have changed places. A different character
    does not count, since that is how --num_cpus differs from --num_gpus."""
    for index in range(max(len(typed), len(word))):
        before, rest = typed[:index], typed[index:]
        swapped = before + rest[:2][::-1] + rest[2:]
        if word in (before + rest[1:], swapped) or typed == word[:index] + word[index + 1 :]:
            return True
    return False
