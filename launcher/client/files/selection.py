"""Which of a job's files to fetch now. This is pure."""

from collections import Counter
from collections.abc import Mapping, Sequence

from launcher.errors import LaunchError
from launcher.model.files import Version


def matching(targets: Mapping[str, Version], patterns: Sequence[str]) -> dict[str, Version]:
    """The patterns are those of a .gitignore file, for paths in the run directory."""
    import pathspec

    try:
        spec = pathspec.GitIgnoreSpec.from_lines(each.removeprefix("./") for each in patterns)
    except ValueError as error:
        raise LaunchError(f"{error}. Write patterns as in a .gitignore file.") from None
    return {
        target: version
        for target, version in targets.items()
        if spec.match_file(target + "/" * (version.kind == "folder"))
    }


def within(targets: Mapping[str, Version], limit: int) -> dict[str, Version]:
    """A checkpoint is of no use in part, and a part would pass for the whole. So each folder at
    the top comes with all that it has, or not at all. The smallest go first."""
    sizes = Counter[str]()
    for target, version in targets.items():
        sizes[_unit(target)] += version.size
    if sum(sizes.values()) <= limit:
        return dict(targets)
    chosen = set()
    for unit, size in reversed(sizes.most_common()):
        limit -= size
        if limit >= 0:
            chosen.add(unit)
    return {target: version for target, version in targets.items() if _unit(target) in chosen}


def _unit(target: str) -> str:
    parts = target.split("/", 2)
    return "/".join(parts[: 2 if parts[0] == "code" else 1])
