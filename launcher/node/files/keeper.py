"""A keeper: a process with no ranks, which holds a job's files beyond the life of its nodes.

Also the other half of that: how a node whose disk ends with it hands its files in.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from launcher.files import contents, merge
from launcher.files.names import amount
from launcher.files.stream import Refusal, Stream, dial, reason
from launcher.model import file_protocol as f
from launcher.model.files import FilePeer, Holdings, Version
from launcher.model.job import Job, Placement
from launcher.model.values import endpoint
from launcher.node.files import leftovers, server, staging
from launcher.node.files.holder import Holder
from launcher.node.files.workspace import Workspace
from launcher.runs.directory import RunDir
from launcher.runs.start import Start
from launcher.shipping import KEEPER_PORT
from launcher.store.listen import listen

_IDLE_WITH_NOTHING = 7 * 24 * 3600
_FOR_A_KEEPER_TO_COME_UP = 10
_BETWEEN_TRIES = 0.3


class _Keeper(Holder):
    def __init__(self, workspace: Workspace, secret: str) -> None:
        super().__init__(workspace, os.environ.get("LAUNCH_MACHINE", ""), secret)
        self.heard_at = time.monotonic()
        self.is_needless = threading.Event()

    def serve(self, stream: Stream, is_trusted: bool = False) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.secret = self.stash.secret_file.read_text()
        self.heard_at = time.monotonic()
        super().serve(stream, is_trusted)

    def answer(self, request: f.FileMessage) -> f.FileMessage:
        self.heard_at = time.monotonic()
        return super().answer(request)

    def after_hand_in(self, request: f.HandIn) -> None:
        heard_from = {part.disk for part in self.stash.parts()}
        has_heard_all = any(heard_from.issuperset(each.disks) for each in request.rounds)
        if request.job_is_over and has_heard_all and self.has_nothing():
            self.is_needless.set()

    def has_nothing(self) -> bool:
        stash = self.stash
        is_described = any(part.written or part.unfinished for part in stash.parts())
        is_described = is_described or any(round.versions for round in stash.rounds())
        return not (is_described or stash.ids() or stash.aside())


def serve(source: str, run_dir: str, number: str) -> int:
    """See `shipping.keeper_script`. It ends by itself only while it keeps nothing."""
    start = Start(RunDir(run_dir), int(number))
    leftovers.make_privately(start)
    workspace = Workspace(start.run)
    workspace.make("")
    keeper = _Keeper(workspace, Path(source, "secret").read_text())
    server.serve(listen(None, KEEPER_PORT), keeper)
    staging.leave_a_way_in(start)
    signal.signal(signal.SIGTERM, lambda number, frame: os._exit(128 + number))
    while not keeper.is_needless.wait(60):
        if time.monotonic() - keeper.heard_at > _IDLE_WITH_NOTHING and keeper.has_nothing():
            break
    return 0


class HandingIn:
    def __init__(self, job: Job, placement: Placement, say: Callable[[str], None]) -> None:
        self.job, self.placement, self.say = job, placement, say
        self.start = Start.of(job)
        host = placement.host or os.uname().nodename
        self.holder = Holder(Workspace(self.start.run), host, job.secret)

    def run(self, job_is_over: bool) -> None:
        """Once the job is over, this does not return while its files would be lost."""
        held = self.holder.holdings()
        own = self._own_versions(held)
        is_only_here = bool(own) and job_is_over and not self.placement.disk_outlives_it
        began, has_said, problem = time.monotonic(), False, "it has no keeper"
        while not self.holder.stash.fetched_mark.exists():
            try:
                if self.placement.keepers:
                    return self._hand_in(held, own, job_is_over)
            except (OSError, Refusal) as error:
                problem = f"its keeper does not take them: {reason(error)}"
            is_late = time.monotonic() - began > _FOR_A_KEEPER_TO_COME_UP
            is_in_vain = is_late or not self.placement.keepers or self.start.collected.exists()
            if is_in_vain and not is_only_here:
                return
            if is_late and not has_said:
                self.say(f"waiting for `launch pull` to fetch {amount(own)}, since {problem}")
                has_said = True
            time.sleep(10 * _BETWEEN_TRIES if is_late else _BETWEEN_TRIES)

    def _own_versions(self, held: Holdings) -> list[Version]:
        described = [each for round in held.rounds for each in round.versions]
        described += [each for part in held.parts for each in (*part.written, *part.unfinished)]
        here = {*held.copies, *held.live}
        return [v for id, v in merge.contents([*described, *held.aside]).items() if id in here]

    def _hand_in(self, held: Holdings, own: list[Version], job_is_over: bool) -> None:
        limit = self.start.run.info().get("max_fetch")
        if self.placement.disk_outlives_it and limit is not None:
            if sum(each.size for each in own) > limit:
                own = []  # they are safe where they are
        keeper = FilePeer("the keeper", *endpoint(self.placement.keepers[0]))
        with contextlib.closing(dial(keeper, self.job.secret)) as stream:
            contents.put(stream, own, self.holder.stamp_of)
            stream.ask(f.HandIn(held.rounds, held.parts, held.aside, job_is_over), f.Done)
            if own:  # a round that was committed in between has dropped what it did not know of
                contents.put(stream, own, self.holder.stamp_of)
