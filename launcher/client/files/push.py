"""Give a resumed job the files that its run directory has now."""

import dataclasses
import os
import re
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from launcher.client.files import home as homes
from launcher.client.files.home import Placed
from launcher.client.files.progress import Progress
from launcher.client.files.sources import Source, Sources
from launcher.errors import LaunchError
from launcher.files import contents, listing, merge, names
from launcher.files.contents import Stamp
from launcher.files.stream import Refusal
from launcher.model import file_protocol as f
from launcher.model import gangs
from launcher.model.files import RUN, Version
from launcher.model.program import RECORD
from launcher.runs import fetched, removal
from launcher.runs.directory import RunDir
from launcher.runs.earlier import HIDDEN
from launcher.shipping.credentials import looks_like_a_credential

_DISK = "home"
_NOT_THE_JOBS = (RECORD, names.SET_ASIDE, "code", "code-elsewhere", ".gitignore", *HIDDEN)
_OURS_IN_AN_ATTEMPT = re.compile(
    rf"attempt_\d+/({gangs.NAME}/)?(dumps|report\.json|config\.yaml|.*\.log\.end)"
)
_AN_ATTEMPTS_FOLDER = re.compile(rf"attempt_\d+(/{gangs.NAME})?(/\d+)?")
_MOST_REFUSALS = 3


class Push:
    """The set is the job's files as last heard of, with whatever has been done to them here: the
    user may have removed a bad checkpoint, or have run the job on this machine meanwhile."""

    def __init__(self, run: RunDir, start: int) -> None:
        self.run, self.home = run, homes.load(run)
        self.stamps: dict[str, Stamp] = {}
        known, is_known = self.home.round, {p.path or t for t, p in self.home.placed.items()}
        fetched_ids = [each.id for each in self.home.placed.values()]
        versions = [self._as_now(*each) for each in homes.layout(known.versions).items()]
        versions += self._new_files(is_known)
        self.round = dataclasses.replace(
            known,
            id=secrets.token_hex(8),
            start=start,
            generation=0,
            versions=merge.without_repeats(filter(None, versions)),
            disks=(),
            is_protected=False,
            supersedes=(known.id, *known.supersedes) if known.id else (),
            dropped=(*known.dropped, *fetched_ids),
        )
        self.is_needed = bool(self.round.versions or known.versions)

    def _as_now(self, target: str, version: Version) -> Version | None:
        if not self.home.has(target, version):
            return version  # which is still on some node
        placed = self.home.placed[target]
        path = f"{self.run.path}/{placed.path or target}"
        try:
            status = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if version.kind == "folder":
            return version
        found = version.name, path, status
        if homes.stamp(status) != placed.stamp:
            changed = self._own_version(target, found)
            return dataclasses.replace(changed, writer=version.writer, host=version.host)
        self.stamps[version.id] = listing.stamp_of(found)
        return version

    def _new_files(self, known: set[str]) -> list[Version]:
        before = set(removal.found_there(self.run))
        created = self.run.info().get("created", 0)

        def is_skipped(name: str, path: str) -> bool:
            inner = name.removeprefix(f"{RUN}/")
            if inner in _NOT_THE_JOBS or ("/" not in inner and self.run.is_our_copy(inner)):
                return True
            if inner in before and inner.startswith("."):  # such as .git, if run.dir is a project
                return True
            is_ours = fetched.is_written_by_us(inner) or _OURS_IN_AN_ATTEMPT.fullmatch(inner)
            is_private = looks_like_a_credential(Path(inner))
            return bool(is_ours) or is_private or os.path.isdir(f"{path}/{RECORD}")

        versions = []
        for found in listing.walk(str(self.run.path), RUN, is_skipped):
            target = names.shown(found[0])
            is_the_users = target.partition("/")[0] in before and found[2].st_mtime < created
            is_ours = _AN_ATTEMPTS_FOLDER.fullmatch(target) and os.path.isdir(found[1])
            if not (target in known or is_the_users or is_ours):
                versions.append(self._own_version(target, found))
        return versions

    def _own_version(self, target: str, found: listing.Found) -> Version:
        version = listing.version_of(_DISK, found, str(self.run.path), "this machine")
        self.stamps[version.id] = listing.stamp_of(found)
        stamp = "" if version.kind == "folder" else homes.stamp(found[2])
        path = os.path.relpath(found[1], self.run.path)
        self.home.placed[target] = Placed(version.id, stamp, path * (path != target), True)
        # It wins over a version of that name that we know of, and over no other.
        known = self.home.round
        return dataclasses.replace(version, generation=known.generation + 1 if known.id else 0)

    # Sending it.

    def send(
        self,
        sources: Sources,
        find: Callable[[], Sequence[Source]],
        secret: str,
        progress: Progress,
    ) -> None:
        """Keeps trying until some node has it. Raises LaunchError or Interrupted."""
        self.home.round = self.round
        homes.save(self.run, self.home)
        refusals: list[str] = []
        try:
            while len(refusals) < _MOST_REFUSALS:
                sources.open(find())
                current = [each for each in sources.answering if each.start == self.round.start]
                if current:
                    target = current[len(refusals) % len(current)]
                    try:
                        return self._send_to(target, sources.answering, secret, progress)
                    except Refusal as refusal:
                        refusals.append(f"{target.route.name}: {refusal}")
                    except OSError:
                        pass
                sources.pause(0.5)
            raise LaunchError(f"the run's files could not be sent to {refusals[-1]}")
        finally:
            progress.end()
            sources.close()

    def _send_to(
        self, target: Source, sources: Sequence[Source], secret: str, progress: Progress
    ) -> None:
        assert target.stream
        current = [each for each in sources if each.start == self.round.start]
        there = {id for s in current if s.holdings for id in (*s.holdings.live, *s.holdings.copies)}
        needed = merge.contents(self.round.versions)
        versions = [each for id, each in needed.items() if id not in there and id in self.stamps]
        progress.begin("sending", sum(each.size for each in versions))
        contents.put(target.stream, versions, self.stamps.get, progress.add)
        # The nodes go on as soon as any has the round, so all else comes before it.
        for source in sources:
            if source.stream and source not in current:
                source.stream.ask(f.HandIn(secret=secret), f.Done)
        target.stream.ask(f.HandIn((self.round,)), f.Done)
