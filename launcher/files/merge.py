"""What one shared disk would hold, given what each node has done to its own. This is pure."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from launcher.model.files import Move, Part, Round, Version

_CLOCKS_DIFFER_BY = 2 * 10**9


def merge(base: Round, parts: Sequence[Part], id: str) -> Round:
    """The round that follows `base`. Each of the parts must be relative to that."""
    generation = base.generation + 1
    found = _what_is_left_of(base, parts)
    for part in parts:
        others = [other for other in parts if other is not part and other.moves]
        for version in part.written:
            name: str | None = version.name
            for other in others:
                name = name and _after_moves_since_writing(name, version.modified, other.moves)
            if name:
                found.append(dataclasses.replace(version, name=name, generation=generation))
    versions = without_repeats(found)
    kept = {version.id for version in versions}
    dropped = {version.id for part in parts for version in part.written}
    supersedes: tuple[str, ...] = (base.id,)
    if not base.disks:  # it has come from the client, so no node has acted on these yet
        dropped.update(base.dropped)
        supersedes += base.supersedes
    return dataclasses.replace(
        base,
        id=id,
        generation=generation,
        versions=versions,
        supersedes=supersedes,
        dropped=tuple(sorted(dropped - kept)),
    )


def _what_is_left_of(base: Round, parts: Sequence[Part]) -> list[Version]:
    """A node does away only with the version that it had. It never saw another node's."""
    replaced = {pair for part in parts for pair in part.replaced.items()}
    moves = [move for part in parts for move in part.moves]
    left = []
    for version in base.versions:
        if (version.name, version.id) not in replaced:
            if name := _after_moves(version.name, moves):
                left.append(dataclasses.replace(version, name=name) if moves else version)
    return left


def _is_in(name: str, folder: str) -> bool:
    return f"{name}/".startswith(f"{folder}/")


def _after_moves(name: str, moves: Iterable[Move]) -> str | None:
    for move in moves:
        if _is_in(name, move.source):
            if move.target is None:
                return None
            name = move.target + name[len(move.source) :]
    return name


def _after_moves_since_writing(name: str, modified: int, moves: Sequence[Move]) -> str | None:
    """Clocks are too coarse to order a write on one node and a rename on another. But a folder
    that its mover has made again is one that the job is writing to afresh."""
    for index, move in reversed(list(enumerate(moves))):
        if _is_in(name, move.source) and move.is_vacated:
            if modified < move.time + _CLOCKS_DIFFER_BY:
                return _after_moves(name, moves[index:])
    return name


def without_repeats(versions: Iterable[Version]) -> tuple[Version, ...]:
    """Sorted by name, so that a folder comes before what is in it. A folder that several nodes
    have is as private as any of them has made it."""
    distinct: dict[tuple[str, str], Version] = {}
    for version in versions:
        key = version.name, version.id
        first = distinct.setdefault(key, version)
        if version.kind == "folder" and first.mode != version.mode:
            distinct[key] = dataclasses.replace(first, mode=first.mode & version.mode)
    return tuple(distinct[key] for key in sorted(distinct))


def view(versions: Iterable[Version], rank: int) -> dict[str, Version]:
    """One version for each name, as the node of that rank gets them: the newest, and of several
    that are as new, its own. It always keeps its own log."""

    def preference(version: Version) -> tuple[bool, int, bool, int]:
        is_own = version.writer == rank
        return version.is_log and is_own, version.generation, is_own, -version.writer

    chosen: dict[str, Version] = {}
    for version in versions:
        rival = chosen.get(version.name)
        if rival is None or preference(version) > preference(rival):
            chosen[version.name] = version
    not_folders = {name for name, version in chosen.items() if version.kind != "folder"}
    return {
        name: chosen[name] for name in sorted(chosen) if not_folders.isdisjoint(folders_above(name))
    }


def folders_above(name: str) -> Iterator[str]:
    """For a/b/c, that is a/b and then a."""
    while name := name.rpartition("/")[0]:
        yield name


def rivals(versions: Iterable[Version]) -> list[list[Version]]:
    """The groups of files that have one name."""
    by_name = defaultdict(list)
    for version in versions:
        if version.kind == "file":
            by_name[version.name].append(version)
    return [group for group in by_name.values() if len(group) > 1]


def ids_of_rivals(versions: Iterable[Version]) -> set[str]:
    """A node has only one file of each name, so the others may exist only as copies."""
    return {each.id for group in rivals(versions) for each in group}


def contents(versions: Iterable[Version]) -> dict[str, Version]:
    """Those that have bytes to copy, by id."""
    return {version.id: version for version in versions if version.kind == "file"}
