"""What is sent of a project and what is left out, and what follows from that for a path."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.model.shipment import LeftOut, Reason
from launcher.shipping.rules import holds_home

_MOST_NAMED_IN_A_FOLDER, _MOST_NAMED = 50, 1000


@dataclass(frozen=True)
class Member:
    """Of the archive."""

    name: Path
    source: Path
    link: str = ""
    """For a link, where it leads on a node."""


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


class Selection:
    """`gathering.gather` fills it in. Its own paths are real ones, so that a file has one name
    however it was reached. In the archive, a root is spelt as the job spells it."""

    def __init__(self, roots: Sequence[str]) -> None:
        self.roots = {real(root): Path(root) for root in roots}
        self.projects = [root for root in self.roots if not holds_home(root)]
        """The roots that are gone through."""
        self.files: dict[Path, Path] = {}
        """Each with the file that has its contents."""
        self.links: dict[Path, str] = {}
        """Each with where it leads on a node."""
        self.folders: set[Path] = set()
        self.filled: set[Path] = set()
        """The folders from which more is sent than placeholders."""
        self.reasons: dict[Path, Reason] = {}
        """For what is left out."""
        self.size = 0

    @property
    def count(self) -> int:
        return len(self.files) + len(self.links)

    def members(self) -> Iterator[Member]:
        """Each folder comes before what is in it."""
        # A root that is named by way of a link takes that link's place.
        replaced = {above for root in self.roots.values() for above in (root, *root.parents)}
        links = [link for link in self.links if self.spelt(link) not in replaced]
        for path in sorted({*self.folders, *self.files, *links}, key=self.spelt):
            yield Member(self.spelt(path), self.files.get(path, path), self.links.get(path, ""))

    @functools.cached_property
    def left_out(self) -> tuple[LeftOut, ...]:
        """Credentials come first. Many files of one folder are given as one entry."""
        groups: dict[tuple[Path, Reason], list[Path]] = defaultdict(list)
        for path, reason in self.reasons.items():
            groups[path.parent, reason].append(path)
        found = []
        for (folder, reason), paths in groups.items():
            if len(paths) > _MOST_NAMED_IN_A_FOLDER:
                found.append(LeftOut(str(self.spelt(folder)), reason, is_partial=True))
            else:
                for path in paths:
                    is_partial = path in self.folders
                    is_a_package = os.path.exists(path / "__init__.py")
                    found.append(LeftOut(str(self.spelt(path)), reason, is_partial, is_a_package))
        found.sort(key=lambda each: each.reason != "credential")
        return tuple(found[:_MOST_NAMED])

    def is_inside(self, path: str) -> bool:
        """Whether it is in a project's folder. It need not exist."""
        return self.is_in_a_project(self._place(path))

    def lacks_some_of(self, path: str) -> bool:
        """Whether it was left out, or something in it was."""
        place = self._place(path)
        if place in self.files or self._link_on_the_way(place):
            return False
        if place not in self.folders:
            return any(above in self.reasons for above in (place, *place.parents))
        # A link is sent, and nobody who names the whole project means its environment and runs.
        harmless = ("link", "environment", "run") if place in self.roots else ("link",)
        return any(
            reason not in harmless and each.is_relative_to(place) and not _is_a_by_product(each)
            for each, reason in self.reasons.items()
        )

    def copy_of(self, path: str) -> str | None:
        """Its name in the archive, if it is sent, or anything but placeholders in it is."""
        place = self._place(path)
        if place in self.files or place in self.filled or self._link_on_the_way(place):
            return str(self.spelt(place))
        return None

    def spelt(self, path: Path) -> Path:
        for root, spelling in self.roots.items():
            if path.is_relative_to(root):
                return path if spelling == root else spelling / path.relative_to(root)
        return path

    def _place(self, path: str) -> Path:
        """With links followed, except for one of the project's that leads out of it."""
        place = Path("/")
        for part in Path(path).parts[1:]:
            place = Path(os.path.normpath(place / part))
            if not self._link_on_the_way(place) and place not in self.files:
                place = real(place)
        return place

    def _link_on_the_way(self, place: Path) -> bool:
        """One that leads out of the project. On a node, it leads to that node's own files."""
        links = (above for above in (place, *place.parents) if above in self.links)
        return any(not self.has_a_place_for(real(link)) for link in links)

    def has_a_place_for(self, path: Path) -> bool:
        """Whether the copy has it, or would if it were not left out."""
        return path in self.files or path in self.folders or self.is_in_a_project(path)

    def is_in_a_project(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.projects))


def _is_a_by_product(path: Path) -> bool:
    return path.suffix in (".egg-info", ".pyc", ".swp")
