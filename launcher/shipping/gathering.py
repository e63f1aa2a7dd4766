"""Go through a project's folders, and sort what is in them into sent and left out."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from launcher.errors import LaunchError
from launcher.shipping.credentials import looks_like_a_credential
from launcher.shipping.rules import OWN_RULES, Rules, is_never_missed, is_private, why_no_code
from launcher.shipping.selection import Selection, real

_MOST_FILES = 100_000
_PLACEHOLDERS = (".gitignore", ".gitkeep", ".keep", OWN_RULES, "README")
"""How the names start of files that hold a folder's place in git, while its data is elsewhere."""


def gather(roots: Sequence[str], listed: Sequence[str], megabytes: float) -> Selection:
    """Raises LaunchError as soon as it has found more than `megabytes`."""
    return _Gatherer(Selection(roots), megabytes).run(listed)


def _with_real_folders(path: str | Path) -> Path:
    """The path itself may still be a link."""
    return real(Path(path).parent) / Path(path).name


class _Gatherer:
    def __init__(self, found: Selection, megabytes: float) -> None:
        self.found, self.megabytes = found, megabytes

    def run(self, listed: Sequence[str]) -> Selection:
        for root in self.found.roots:
            if root in self.found.projects:
                self._add_tree(root)
            else:
                self._add_folder(root)
                self.found.reasons[root] = "home"
        for path in listed:
            self._add_listed(path)
        for link in self.found.links:
            self.found.links[link] = self._on_a_node(link)
        return self.found

    def _add_tree(self, root: Path) -> None:
        self._add_folder(root)
        self._walk(root, Rules.above(root))

    def _add_listed(self, path: str) -> None:
        if os.path.isdir(path):
            if real(path) not in self.found.roots:
                self._forget_left_out(real(path))
                self._add_tree(real(path))
            return
        file, target = _with_real_folders(path), real(path)
        if self.found.is_in_a_project(target) and file != target:
            self._add_link(file)
            file = target
        self._forget_left_out(file)
        self._add_file(file, target)

    def _forget_left_out(self, top: Path) -> None:
        self.found.reasons = {
            p: why for p, why in self.found.reasons.items() if not p.is_relative_to(top)
        }

    def _walk(self, folder: Path, rules: Rules) -> None:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            raise cannot_send(self.found.spelt(folder), error) from None
        rules = rules.inside(folder)
        for entry in entries:
            path = folder / entry.name
            if is_never_missed(path):
                continue
            if entry.is_dir(follow_symlinks=False):
                self._consider_folder(path, rules)
            elif reason := rules.why_not(path, is_folder=False):
                self.found.reasons[path] = reason
            elif entry.is_symlink():
                self._consider_link(path, rules)
            elif entry.is_file():
                self._add_file(path, path)

    def _consider_folder(self, folder: Path, rules: Rules) -> None:
        if not os.access(folder, os.R_OK | os.X_OK):
            return
        if reason := why_no_code(folder):
            self.found.reasons[folder] = reason
        elif not (reason := rules.why_not(folder, is_folder=True)):
            self._add_folder(folder)
            self._walk(folder, rules)
        elif reason == "ignored" and _is_empty(folder):  # git lists none, and a job may write there
            self._add_folder(folder)
        else:
            if rules.may_send_from(folder):
                self._walk(folder, rules)
            if folder not in self.found.folders:
                self.found.reasons[folder] = reason

    def _consider_link(self, link: Path, rules: Rules) -> None:
        """A link to a file outside the project is sent as that file. That git tracks the link says
        nothing about the file."""
        target = real(link)
        if self.found.is_in_a_project(target) or not os.path.isfile(target):
            self._add_link(link)
            return
        first_step = _with_real_folders(link.parent / os.readlink(link))
        is_a_secret = is_private(first_step) or is_private(target)
        if (is_a_secret or looks_like_a_credential(Path(link.name))) and not rules.is_named(link):
            self.found.reasons[link] = "credential"
        else:
            self._add_file(link, target)

    def _add_folder(self, folder: Path) -> None:
        """With those above it, as far as its root."""
        while folder not in self.found.folders and any(
            map(folder.is_relative_to, self.found.roots)
        ):
            self.found.folders.add(folder)
            folder = folder.parent

    def _add_folders_of(self, path: Path) -> None:
        folder = path.parent
        self._add_folder(folder)
        if not path.name.startswith(_PLACEHOLDERS):
            while folder in self.found.folders and folder not in self.found.filled:
                self.found.filled.add(folder)
                folder = folder.parent

    def _add_link(self, link: Path) -> None:
        self.found.links[link] = ""  # until it is known what else is sent
        self._add_folders_of(link)

    def _add_file(self, path: Path, source: Path) -> None:
        if path in self.found.files:
            return
        try:
            size = source.stat().st_size
        except OSError as error:
            raise cannot_send(self.found.spelt(path), error) from None
        self.found.files[path] = source
        self._add_folders_of(path)
        self.found.size += size
        if self.found.size > self.megabytes * 1e6:
            raise self._too_much(f"backend.max_code_mb ({self.megabytes:g} MB)", path)
        if self.found.count > _MOST_FILES:
            raise self._too_much(f"{_MOST_FILES:,} files", path)

    def _root_of(self, path: Path) -> Path:
        return next((root for root in self.found.roots if path.is_relative_to(root)), path.parent)

    def _too_much(self, limit: str, last: Path) -> LaunchError:
        sizes = Counter[Path]()
        for path, source in self.found.files.items():
            part = Path(*path.parts[: len(self._root_of(path).parts) + 1])
            sizes[self.found.spelt(part)] += source.stat().st_size
        largest = ", ".join(f"{part} ({size / 1e6:.1f} MB)" for part, size in sizes.most_common(3))
        rules = self.found.spelt(self._root_of(last)) / OWN_RULES
        return LaunchError(
            f"the code to send to the nodes is more than {limit}. The largest parts so far are "
            f"{largest}. List what is not needed in {rules}, or raise the limit."
        )

    def _on_a_node(self, link: Path) -> str:
        """Where a link has to lead there: into the copy for what is sent, and else to the node's
        own file at the path that the client knows."""
        written, target = os.readlink(link), real(link)
        is_yet_to_be_made = self.found.is_in_a_project(target) and not os.path.exists(target)
        if target in self.found.files or target in self.found.filled or is_yet_to_be_made:
            first_step = _with_real_folders(link.parent / written)
            if first_step in self.found.links:  # so that replacing that one has the same effect
                target = first_step
            return os.path.relpath(self.found.spelt(target), self.found.spelt(link).parent)
        if target not in self.found.folders:
            self.found.reasons[link] = "link"
        if os.path.isabs(written) or self.found.has_a_place_for(target):
            return written
        return os.path.normpath(link.parent / written)


def _is_empty(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        return next(entries, None) is None


def cannot_send(path: Path, error: OSError) -> LaunchError:
    return LaunchError(
        f"cannot send {path} to the nodes: {error.strerror}. List it in {OWN_RULES}."
    )
