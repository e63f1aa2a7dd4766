"""Own the template process, and have it fork ranks. See worker/template.py for its side."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from launcher.agent.children import Children
from launcher.agent.rank import Rank
from launcher.planning.command import PythonCommand, as_python
from launcher.planning.model import Plan
from launcher.worker.kernel import memory_file

_BATCH = 100  # one message carries at most 253 descriptors
# These change with the attempt or the nodes present, which must not cost us the template.
_CHANGING = {
    "RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_RANK", "WORLD_SIZE", "ROLE_WORLD_SIZE",
    "GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME",
}  # fmt: skip


class Cold(Exception):
    """These ranks have to start cold, for the reason given."""


class Template:
    def __init__(self, children: Children, late_imports: Mapping[str, str]) -> None:
        self.loop = asyncio.get_running_loop()
        self.children, self.late_imports = children, dict(late_imports)
        self.pid: int | None = None
        self.link: socket.socket | None = None
        self.made_for: object = None
        self.ready: dict[str, Any] = {}
        self.printed: dict[int, bytearray] = {}

    async def start(
        self,
        plan: Plan,
        later: Plan,
        ranks: Sequence[Rank],
        inherited: Mapping[str, str],
        started: Callable[[Rank, int], None],
    ) -> None:
        """`later` is the plan of the next attempt, which shows what will not stay the same."""
        words = ranks[0].plan.command
        command = as_python(words, plan.python)
        assert command is not None
        _check_interpreter(command, plan.cwd, {**inherited, **ranks[0].plan.env})
        everyone = (*plan.ranks, *later.ranks)
        common = dict(set.intersection(*(set(rank.env.items()) for rank in everyone)))
        common = {name: value for name, value in common.items() if name not in _CHANGING}
        varying = sorted({name for rank in everyone for name in rank.env} - common.keys())
        same_argv = all(rank.command == words for rank in everyone)
        env = {k: v for k, v in inherited.items() if k not in varying} | common
        settings = {
            "target": command.target,
            "is_module": command.is_module,
            "varying": varying,
            "argv": not same_argv,
            "late": self.late_imports,
        }
        todo, fresh = list(ranks), False
        while todo:
            try:
                if self.link is None or self.made_for != (env, settings):
                    fresh = True
                    await self._prepare(words, env, plan.cwd, settings)
                await self._fork(todo[:_BATCH], varying, command.first_argument, started)
                del todo[:_BATCH]
            except (OSError, EOFError) as error:
                self.close()
                if fresh:  # else it was killed, or the script has been edited: make another
                    raise Cold(f"the template process failed ({error})") from None

    async def _prepare(
        self, words: Sequence[str], env: dict[str, str], cwd: str, settings: dict[str, Any]
    ) -> None:
        reply: dict[str, Any] = {"limit": None, "why": None}
        while "preloaded" not in reply:
            if reply["limit"] is not None and reply["limit"] == self.ready.get("limit"):
                raise EOFError(reply["why"])
            self.close()
            self.ready = reply
            self.link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self.link.setblocking(False)
            with theirs, contextlib.ExitStack() as stack:
                output = self._capture(stack), self._capture(stack)
                order = json.dumps(settings | reply | {"fd": theirs.fileno()})
                pid = self.pid = self.children.spawn(
                    words, env | {"LAUNCH_TEMPLATE": order}, cwd, output, keep=[theirs.fileno()]
                )
                self.children.watch(pid, lambda code, pid=pid: self._exited(pid))  # type: ignore[misc]
            reply = await self._receive()
        for fd in self.printed:
            self._keep(fd)
        self.ready, self.made_for = reply, (env, settings)

    def _exited(self, pid: int) -> None:
        if self.pid == pid:
            self.pid = None

    def _capture(self, stack: contextlib.ExitStack) -> int:
        reader, writer = os.pipe()
        stack.callback(os.close, writer)
        os.set_blocking(reader, False)
        self.printed[reader] = bytearray()
        self.loop.add_reader(reader, self._keep, reader)
        return writer

    def _keep(self, fd: int) -> None:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(fd, 65536):
                self.printed[fd] += data
            self.loop.remove_reader(fd)

    async def _receive(self) -> dict[str, Any]:
        assert self.link
        if not (data := await self.loop.sock_recv(self.link, 1 << 18)):
            raise EOFError("it exited")
        return dict(json.loads(data))

    async def _fork(
        self,
        ranks: Sequence[Rank],
        varying: list[str],
        first_argument: int,
        started: Callable[[Rank, int], None],
    ) -> None:
        assert self.link
        requests = [
            {
                "env": {name: rank.plan.env[name] for name in varying if name in rank.plan.env},
                "args": rank.plan.command[first_argument:],
                "cpus": rank.plan.cpus,
            }
            for rank in ranks
        ]
        with contextlib.ExitStack() as stack:
            file, (gate, opener) = memory_file("launch-ranks"), os.pipe()
            for fd in (file, gate, opener):
                stack.callback(os.close, fd)
            os.pwrite(file, json.dumps(requests).encode(), 0)
            self.children.unclaimed = {}
            stack.callback(setattr, self.children, "unclaimed", None)
            outputs = [fd for rank in ranks for fd in rank.output]
            socket.send_fds(self.link, [b"fork"], [file, gate, *outputs])
            for rank, pid in zip(ranks, (await self._receive())["pids"], strict=True):
                # What the imports printed, each rank would have printed had it started cold.
                for pump, data in zip(rank.pumps, self.printed.values(), strict=True):
                    pump.write(bytes(data))
                started(rank, pid)
            os.write(opener, b"." * len(ranks))

    def close(self) -> None:
        if self.pid is not None:
            os.kill(self.pid, signal.SIGKILL)  # our child, and not yet collected
        if self.link:
            self.loop.remove_reader(self.link)
            self.link.close()
        for fd in self.printed:
            self.loop.remove_reader(fd)
            os.close(fd)
        self.pid, self.link, self.printed = None, None, {}


def _check_interpreter(command: PythonCommand, cwd: str, env: Mapping[str, str]) -> None:
    if sys.platform != "linux":
        raise Cold("warm start needs Linux")
    name = os.path.join(cwd, command.python) if "/" in command.python else command.python
    path = shutil.which(name, path=env.get("PATH"))
    with contextlib.suppress(OSError), open(path or "", "rb") as file:
        if file.read(4) == b"\x7fELF":
            return
    raise Cold(f"{command.python} is a script, not the interpreter itself")
