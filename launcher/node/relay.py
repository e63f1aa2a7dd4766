"""The node's end of a route: it takes the job from one client, and serves that client.

The job does not depend on it. There is one for each client that is attached, or none.
"""

import contextlib
import dataclasses
import io
import os
import secrets
import select
import sys
import time
from collections.abc import Callable, Iterator
from typing import IO

from launcher.errors import LaunchError
from launcher.model import protocol as p
from launcher.model.job import Job
from launcher.model.records import Garbled
from launcher.model.version import release
from launcher.node.files import leftovers
from launcher.node.files.incoming import Incoming
from launcher.node.service import BETWEEN_HEARTBEATS, Service
from launcher.runs.directory import RunDir
from launcher.runs.lock import locked
from launcher.runs.start import Start
from launcher.transport.command import Lines
from launcher.transport.mailbox import Mailbox, condition
from launcher.worker.debug import swallow

_PAUSE = 0.05


class Machine:
    """What a relay does to its node, beyond the run directory."""

    def stage(self, start: Start, order: p.Order, code: IO[bytes]) -> Job:
        from launcher.node.files import staging

        job = staging.stage(start, order, code)
        staging.leave_a_way_in(start)
        return job

    def offer_to_meet(self) -> p.Ready:
        from launcher.node.peers import addresses

        return p.Ready(*addresses.offer_to_meet())

    def start(self, job: Job) -> None:
        from launcher.node.files import staging

        staging.start(job)


class Relay:
    """It reads and writes no stream itself. `hear` and `news` return what is to be sent."""

    def __init__(self, machine: Machine, clock: Callable[[], float] = time.monotonic) -> None:
        self.machine, self.clock = machine, clock
        self.name = f"relay-{secrets.token_hex(4)}"
        self.start: Start | None = None
        self.code: Incoming | None = None
        self.staged: Job | None = None
        self.service: Service | None = None
        self.is_following = False
        self.told_at = 0.0

    def greeting(self) -> p.Listening:
        return p.Listening(p.PROTOCOL, release())

    def hear(self, message: p.ToNode) -> list[p.FromNode]:
        start = self.start
        if start is None:
            return [self._attach(message)] if isinstance(message, p.Attach) else []
        match message:
            case p.Offer() | p.Code() | p.Order() if self.code:
                return self._take(start, message, self.code)
            case p.Go() if self.staged:
                return [
                    self._go(start, dataclasses.replace(self.staged, placement=message.placement))
                ]
            case p.Follow() if self.service:
                self.service.follow(message)
                self.is_following = True
            case p.Ask() if self.service:
                self.service.agent.send(message)
            case p.Cancel() | p.Kill():
                return [self._call_off(start)]
            case p.Collected():
                with swallow(OSError):
                    start.collected.touch()
            case p.Discard():
                return [p.Discarded(leftovers.discard(start.run, message.with_files))]
        return []

    def news(self) -> Iterator[p.FromNode]:
        if self.service and self.is_following:
            for message in self.service.news():
                self.is_following = not isinstance(message, p.Over)
                yield message
        elif self.staged and self.clock() - self.told_at >= BETWEEN_HEARTBEATS:
            self.told_at = self.clock()
            yield p.Preparing()

    def close(self) -> None:
        """A job that was not started after all leaves nothing behind."""
        if self.service:
            self.service.agent.close()
        if self.code:
            self.code.close()
        if self.start and self.name in self.start.starters.names():
            with locked(self.start.run.own):
                if self.name in self.start.starters.names():
                    leftovers.take_back(self.start)

    def _attach(self, order: p.Attach) -> p.FromNode:
        path = os.path.abspath(os.path.expanduser(order.run_dir))
        self.start = start = Start(RunDir(path), order.start)
        with locked(start.run.own):
            now = condition(start)
            if not isinstance(now, p.Vacant | p.Preparing):
                return self._serve(start)
            if not order.brings_the_job:
                return now
            # Any relay that is ready to start the job has lost its client, which is ours now.
            for name in start.starters.names():
                start.starters.leave(name)
        self.code = Incoming(start.run)
        return p.Vacant()

    def _serve(self, start: Start) -> p.Holding:
        self.service = Service(start, self.clock)
        return self.service.holding()

    def _take(
        self, start: Start, message: p.Offer | p.Code | p.Order, code: Incoming
    ) -> list[p.FromNode]:
        try:
            lacks = code.hear(message)
        except LaunchError as error:
            code.close()
            self.code = None
            return [p.Unfit(str(error))]
        if lacks:
            return [lacks]
        if isinstance(message, p.Order):
            return [self._stage(start, message, code.archive)]
        return []

    def _stage(self, start: Start, order: p.Order, code: IO[bytes]) -> p.FromNode:
        for earlier in Start.all(start.run):
            if earlier.number != start.number and earlier.nodes.life().is_at_work:
                Mailbox(earlier.mail).post(p.Cancel())
                return p.Unfit(
                    "it still runs an attempt that was given up, and has now been told to end "
                    "that. Resume the run again in a moment"
                )
        code.seek(0)
        try:
            leftovers.make_privately(start)
            with locked(start.run.own):
                if not isinstance(condition(start), p.Vacant | p.Preparing):
                    return self._serve(start)
                start.starters.arrive(self.name, [os.getpid()])
                self.staged = self.machine.stage(start, order, code)
        except OSError as error:
            return p.Unfit(f"cannot write {start.run.path}: {error.strerror}")
        except LaunchError as error:
            return p.Unfit(str(error))
        self.told_at = self.clock()
        return self.machine.offer_to_meet()

    def _go(self, start: Start, job: Job) -> p.FromNode:
        self.staged = None
        with locked(start.run.own):
            if self.name not in start.starters.names():
                return p.Unfit("the job was called off")
            self.machine.start(job)
            for name in start.starters.names():
                start.starters.leave(name)
        return self._serve(start)

    def _call_off(self, start: Start) -> p.FromNode:
        """Keep another relay from starting the job on an order that is still on its way."""
        with locked(start.run.own):
            if not isinstance(condition(start), p.Vacant | p.Preparing):
                return self._serve(start)
            if start.path.exists():
                leftovers.take_back(start)
        return p.Vacant()


def _serve_files(run_dir: str) -> None:
    from launcher.files.stream import BUFFER, Stream
    from launcher.model.file_protocol import Done, Failed
    from launcher.node.files.holder import Holder
    from launcher.node.files.workspace import Workspace

    workspace = Workspace(RunDir(os.path.abspath(os.path.expanduser(run_dir))))
    stream = Stream(io.BufferedReader(io.FileIO(0)), io.BufferedWriter(io.FileIO(1, "w"), BUFFER))
    if not workspace.stash.exists():
        return stream.send(Failed("it has no folder of this run"))
    stream.send(Done())
    Holder(workspace, os.uname().nodename).serve(stream, is_trusted=True)


def serve() -> int:
    """Talk to a client on stdin and stdout, until it hangs up."""
    relay, lines = Relay(Machine()), Lines()

    def send(message: p.FromNode) -> None:
        sys.stdout.buffer.write(p.FROM_NODE.encode(message))
        sys.stdout.buffer.flush()

    def listen(timeout: float) -> None:
        if select.select([0], [], [], timeout)[0]:
            if not (data := os.read(0, 1 << 20)):
                raise EOFError
            for message in map(p.TO_NODE.decode, lines.feed(data)):
                if isinstance(message, p.OpenFiles):
                    _serve_files(message.run_dir)
                    raise EOFError
                for reply in relay.hear(message):
                    send(reply)

    with contextlib.suppress(BrokenPipeError, EOFError, Garbled), contextlib.closing(relay):
        os.write(1, b"\n")  # after whatever a login has printed
        send(relay.greeting())
        while True:
            for message in relay.news():
                send(message)
                listen(0)  # a cancel must not wait behind a long log
            listen(_PAUSE)
    return 0
