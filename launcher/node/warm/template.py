"""Own the template process, and have it fork ranks. See worker/warm/template.py for its side."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import psutil

from launcher import interpreter, uv_run
from launcher.diagnosis import pytext
from launcher.model.evidence import Frame
from launcher.model.job import Job
from launcher.model.plan import Plan
from launcher.node.inspect import links
from launcher.node.output.early_output import EarlyOutput
from launcher.node.ranks.children import Children
from launcher.node.ranks.rank import Rank
from launcher.node.warm.uv import Uv
from launcher.planning import warm
from launcher.planning.recipe import Cold, Recipe, Shared, direct_recipe
from launcher.planning.warm import Preloaded, Scan
from launcher.registry import Registry
from launcher.worker import debug
from launcher.worker.kernel import memory_file

_BATCH = 100  # one message carries at most 253 descriptors


class Template:
    def __init__(self, children: Children, job: Job, registry: Registry) -> None:
        self.loop = asyncio.get_running_loop()
        self.children, self.job, self.registry = children, job, registry
        self.pid: int | None = None
        self.link: socket.socket | None = None
        self.stacks: int | None = None
        self.output: EarlyOutput | None = None
        self.made_from: Recipe | None = None
        self.files: interpreter.Stamps = {}
        """Of the user's files that it has imported."""
        self.scan: Scan | None = None
        self.scanned: interpreter.Stamps = {}
        self.scanner: int | None = None
        self.preloaded = Preloaded([], None)
        self.messages = 0
        self.uv = Uv(children)
        self.printed_by_uv = [0, 0]

    @property
    def progress(self) -> int:
        """A number that changes whenever the template shows a sign of life."""
        return self.messages + self.uv.progress + (self.output.received if self.output else 0)

    async def start(
        self,
        plan: Plan,
        later: Plan,
        ranks: Sequence[Rank],
        inherited: Mapping[str, str],
        started: Callable[[Rank, int], None] | None,
    ) -> None:
        """Fork the ranks, or raise Cold. Without `started`, only get ready to. `later` is the next
        attempt's plan, which shows what will not stay the same."""
        shared = Shared.of(plan, later, inherited)
        if run := uv_run.parse(plan.ranks[0].command):
            try:
                recipe = await self.uv.recipe(run, shared, ranks)
            except Cold:
                self.close()
                raise
        else:
            recipe = direct_recipe(self.job, plan, shared)
        self.printed_by_uv = [pump.moved for pump in ranks[0].pumps]
        if self.output:
            self.output.preceded_by = self.printed_by_uv
        if (
            recipe != self.made_from
            or interpreter.stamps(self.files) != self.files
            or (self.link and not await self._still_serves(recipe))
        ):
            self.close()
        todo, fresh = list(ranks), False
        while todo:
            try:
                if self.link is None:
                    fresh = True
                    await self._prepare(recipe, todo)
                if started is None:
                    return
                await self._fork(todo[:_BATCH], recipe, started)
                del todo[:_BATCH]
            except (OSError, EOFError) as error:
                said = self.output.printed(2)[-2000:] if self.output else b""
                debug.log(f"the template failed ({error}), and printed {said!r}")
                self.close()
                if fresh:  # else it was killed while it waited: make another
                    raise Cold(f"the template process failed ({error})") from None
            except Cold:
                self.close()
                raise

    async def _still_serves(self, recipe: Recipe) -> bool:
        """Whether a new one would be the same, though files may have been edited or installed."""
        assert self.link and self.output and self.scan
        is_unedited = interpreter.stamps(self.scanned) == self.scanned
        if not self.job.config.job.watch:
            return is_unedited
        try:
            self.link.send(b"check")
            if (await self._receive())["is_stale"]:
                return False
            if is_unedited:
                return True
            # A warning that it has printed would show the old lines.
            printed = self.output.printed(1) + self.output.printed(2)
            shows_lines = any(os.fsencode(file) in printed for file in self.scanned)
            before, now = self.scan, await self._scan(recipe)
        except (OSError, EOFError, Cold):
            return False
        return warm.differs_only_in_lines(before, now) and (
            before.steps == now.steps or not shows_lines
        )

    # Making one.

    async def _prepare(self, recipe: Recipe, ranks: Sequence[Rank]) -> None:
        order = warm.Order(self.job, self.registry, recipe, await self._scan(recipe))
        while True:
            self._spawn(recipe, ranks, order.content())
            reply = await self._receive()
            if preloaded := order.take(reply):
                break
        self.files = interpreter.stamps(reply["files"])
        self.preloaded, self.made_from = preloaded, recipe

    async def _scan(self, recipe: Recipe) -> Scan:
        words, env = warm.scan_request(self.job, self.registry, recipe)
        with _scratch_file() as answer, _scratch_file() as errors:
            began = time.time_ns()
            self.scanner = self.children.spawn(words, env, recipe.cwd, (answer, errors))
            await self._watch(self.scanner)
            if said := os.pread(errors, 2000, 0):
                debug.log(f"the scan printed {said!r}")
            self.scan = warm.read_scan(os.pread(answer, os.fstat(answer).st_size, 0))
        # One that was saved during the scan is scanned again the next time.
        stamps = interpreter.stamps(self.scan.files).items()
        self.scanned = {
            file: None if stamp and stamp[-1] > began else stamp for file, stamp in stamps
        }
        return self.scan

    def _watch(self, pid: int) -> asyncio.Future[None]:
        """For the template or the scanner. The future is done when it has exited."""
        ended: asyncio.Future[None] = self.loop.create_future()

        def exited(code: int) -> None:
            if self.pid == pid:
                self.pid = None
            if self.scanner == pid:
                self.scanner = None
            if not ended.done():
                ended.set_result(None)

        self.children.watch(pid, exited)
        return ended

    def _spawn(self, recipe: Recipe, ranks: Sequence[Rank], order: dict[str, Any]) -> None:
        self.close()
        self.link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.link.setblocking(False)
        self.stacks = memory_file("launch-stacks")
        self.output = EarlyOutput(ranks)
        self.output.preceded_by = self.printed_by_uv
        env = recipe.env | {"LAUNCH_TEMPLATE": str(theirs.fileno())}
        with theirs, self.output.writers() as output, _scratch_file(order) as order_file:
            words, keep = recipe.command_for(ranks[0].plan), [theirs.fileno()]
            self.pid = self.children.spawn(words, env, recipe.cwd, output, recipe.cpus, keep)
            self._watch(self.pid)
            socket.send_fds(self.link, [b"order"], [order_file, self.stacks])

    async def _receive(self) -> dict[str, Any]:
        assert self.link
        while data := await self.loop.sock_recv(self.link, 1 << 18):
            self.messages += 1
            message: dict[str, Any] = json.loads(data)
            if message["type"] != "progress":
                return message
        raise EOFError("it exited")

    # Using it.

    async def _fork(
        self, ranks: Sequence[Rank], recipe: Recipe, started: Callable[[Rank, int], None]
    ) -> None:
        assert self.link and self.output
        requests = [
            {
                "env": {k: rank.plan.env[k] for k in recipe.varying if k in rank.plan.env},
                "args": rank.plan.command[recipe.first_argument :],
                "cpus": rank.plan.cpus,
            }
            for rank in ranks
        ]
        with _scratch_file(requests) as file, contextlib.ExitStack() as stack:
            gate, opener = os.pipe()
            for fd in (gate, opener):
                stack.callback(os.close, fd)
            stack.enter_context(self.children.expecting_forks())
            outputs = [fd for rank in ranks for fd in rank.output]
            socket.send_fds(self.link, [b"fork"], [file, gate, *outputs])
            for rank, pid in zip(ranks, (await self._receive())["pids"], strict=True):
                self.output.copy_to(rank)
                started(rank, pid)
            os.write(opener, b"." * len(ranks))

    async def stack(self) -> tuple[Frame, ...]:
        """Where it is in its imports, on behalf of the ranks that wait for it."""
        if self.output:
            self.output.show()
        with debug.swallow(psutil.Error, OSError):
            if self.pid is not None and self.stacks is not None:
                dumped = await links.stacks_by_signal(psutil.Process(self.pid), self.stacks)
                return pytext.dumped_stack(dumped.partition("warm/steps.py")[0], crashed=False)
        return ()

    def abandon(self) -> None:
        """The attempt is ending before its ranks have started."""
        self.uv.show_output()
        if self.output:
            self.output.show()
        self.close()

    def close_and_wait(self) -> None:
        pid = self.pid or self.scanner
        self.close()
        with contextlib.suppress(ChildProcessError):
            if pid:
                os.waitpid(pid, 0)

    def close(self) -> None:
        self.uv.close()
        for pid in filter(None, (self.pid, self.scanner)):
            os.kill(pid, signal.SIGKILL)  # our child, and not yet collected
        self.scanner = None
        if self.link:
            self.loop.remove_reader(self.link)
            self.link.close()
        if self.stacks is not None:
            os.close(self.stacks)
        if self.output:
            self.output.close()
        self.pid = self.link = self.stacks = self.output = self.made_from = None


@contextlib.contextmanager
def _scratch_file(content: object = None) -> Iterator[int]:
    """A file in memory, which holds `content` as JSON if there is any."""
    file = memory_file("launch-warm")
    try:
        if content is not None:
            os.pwrite(file, json.dumps(content).encode(), 0)
        yield file
    finally:
        os.close(file)
