"""`launch diff`"""

import difflib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher import git
from launcher.cli.parsers import Parser
from launcher.client import finding, trust
from launcher.config import yamlfile
from launcher.diagnosis import render
from launcher.model import records
from launcher.model.schema import Config
from launcher.runs.directory import CONFIG, SOURCE, RunDir
from launcher.runs.files import read_json
from launcher.runs.start import Start

_MOST_LINES_OF_A_FILE, _MOST_FILES = 200, 50
_ABSENT = "(not set)"


def main(arguments: list[str]) -> int:
    parser = Parser("diff")
    parser.add_argument("runs", nargs=2, metavar="RUN_DIR")
    one, other = map(finding.directory, parser.parse_args(arguments).runs)
    lines = [f"- {render.short(one.path)}", f"+ {render.short(other.path)}"]
    for title, compare in (("config", _config), ("code", _code), ("versions", _versions)):
        found = [f"  {line}" for line in compare(one, other)]
        lines += ["", f"{title}:", *found] if found else ["", f"{title}: the same"]
    print(render.printable("\n".join(lines)))
    return 0


def _changes(one: dict[str, Any], other: dict[str, Any]) -> Iterator[str]:
    for key in one | other:
        if one.get(key, _ABSENT) != other.get(key, _ABSENT):
            yield f"{key}: {_spelt(one.get(key, _ABSENT))} -> {_spelt(other.get(key, _ABSENT))}"


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _flat(tree: dict[str, Any], above: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        is_a_branch = isinstance(value, dict)
        flat |= _flat(value, f"{above}{name}.") if is_a_branch else {f"{above}{name}": value}
    return flat


def _config(one: RunDir, other: RunDir) -> Iterator[str]:
    """A key that a run's release did not have counts as being at its default."""
    defaults = _flat(records.dump(Config()))
    configs = (_flat(yamlfile.read(run.record / CONFIG).data) for run in (one, other))
    return _changes(*(defaults | config for config in configs))


def _versions(one: RunDir, other: RunDir) -> Iterator[str]:
    def of(run: RunDir) -> dict[str, str] | None:
        latest_first = map(run.attempt, reversed(run.attempts()))
        folders = (each for top in latest_first for each in (top, *sorted(top.glob("[a-zA-Z]*/"))))
        files = (read_json(folder / "versions.json") for folder in folders)
        return next((dict(each["versions"]) for each in files if each), None)

    before, after = of(one), of(other)
    if before and after:
        yield from _changes(before, after)
    for run in (run for run, found in ((one, before), (other, after)) if not found):
        yield f"not recorded for {render.short(run.path)}"


class _Code:
    def __init__(self, run: RunDir) -> None:
        self.run, self.commit = run, run.info().get("code", {}).get("commit")
        self.stored = read_json(run.record / SOURCE)
        self.files: dict[str, str | None] = self.stored["files"] if self.stored else {}

    def text(self, name: str, checkout: str) -> str:
        if name in self.files:
            return self.files[name] or ""
        committed = self.commit and git.ask(
            checkout, "cat-file", "blob", "--end-of-options", f"{self.commit}:{name}"
        )
        return (committed or b"").decode(errors="replace")


def _code(one: RunDir, other: RunDir) -> Iterator[str]:
    before, after = sides = _Code(one), _Code(other)
    # git runs what a checkout's config says, so only a run of our own may name the checkout.
    ours = [side for side in sides if trust.load(Start.latest(side.run))[1]]
    tops = (side.stored.get("top") for side in ours if side.stored)
    checkout = next((top for top in tops if top and Path(top).is_dir()), ".")
    names = [*before.files, *after.files]
    if before.commit != after.commit:
        yield f"commit: {(before.commit or 'none')[:10]} -> {(after.commit or 'none')[:10]}"
        if before.commit and after.commit:
            between = "--end-of-options", before.commit, after.commit
            names += git.names(checkout, "diff", "--name-only", "--no-renames", "-z", *between)
    if unrecorded := [side for side in sides if side.stored is None]:
        for side in unrecorded:
            yield f"uncommitted changes are not recorded for {render.short(side.run.path)}"
        names = [name for name in names if not any(name in side.files for side in sides)]
    names = sorted(set(names))
    for name in names[:_MOST_FILES]:
        yield from _file(name, before.text(name, checkout), after.text(name, checkout))
    if names[_MOST_FILES:]:
        yield f"{len(names) - _MOST_FILES} more files may differ"


def _file(name: str, before: str, after: str) -> Iterator[str]:
    if before != after and "\0" in before + after:
        yield f"{name} differs"
        return
    texts = before.splitlines(), after.splitlines()
    lines = list(difflib.unified_diff(*texts, name, name, n=2, lineterm=""))
    yield from lines[:_MOST_LINES_OF_A_FILE]
    if lines[_MOST_LINES_OF_A_FILE:]:
        yield f"... and {len(lines) - _MOST_LINES_OF_A_FILE} more lines"
