"""Find out when a gang is ready, on its first node."""

import asyncio
import contextlib
import http.client
import os
import socket
from collections.abc import Sequence

from launcher.model.plan import Layout
from launcher.model.schema import Ready
from launcher.model.values import is_loopback, join_endpoint
from launcher.node.output.pump import Pump
from launcher.node.ranks.aside import in_a_process, in_a_thread
from launcher.node.ranks.attempt import LocalAttempt
from launcher.runs import spool
from launcher.runs.transcript import plain

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_FOR_COLOURS = 1000
_FOR_AN_ANSWER, _FOR_A_COMMAND = 10, 120


class Probe:
    def __init__(self, ready: Ready, attempt: LocalAttempt, layout: Layout) -> None:
        self.ready, self.attempt, self.address = ready, attempt, layout.nodes[0].address
        self.port = int(attempt.plan.ports.get(ready.port or "") or ready.port or 0)
        self.searched: dict[Pump, int] = {}
        self.has_printed = not ready.log

    async def wait(self) -> None:
        """Until all that `ready` asks for holds. Raises OSError if its command cannot be run."""
        loop = asyncio.get_running_loop()
        began = loop.time()
        while not await self.holds():
            # A server may log each request, so one that takes minutes is asked less often.
            await asyncio.sleep(min(_SHORTEST_PAUSE + (loop.time() - began) / 50, _LONGEST_PAUSE))

    async def holds(self) -> bool:
        problem = self._about_its_output() or await self._about_its_port()
        self.attempt.unready_because = problem or await self._about_its_command()
        return not self.attempt.unready_because

    # Each of these returns what is still amiss, or nothing.

    def _about_its_output(self) -> str:
        pumps = [pump for rank in self.attempt.ranks for pump in rank.pumps]
        self.has_printed = self.has_printed or self._is_in(pumps, os.fsencode(self.ready.log or ""))
        return "" if self.has_printed else "it has not printed that"

    def _is_in(self, pumps: Sequence[Pump], text: bytes) -> bool:
        for pump in pumps:
            pump.drain()
            while self.searched.get(pump, 0) < pump.log.size:
                offset = max(0, self.searched.get(pump, 0) - len(text) - _FOR_COLOURS)
                data = _read(pump, offset)
                if text in plain(os.fsdecode(data)):
                    return True
                if offset + len(data) <= self.searched.get(pump, 0):
                    break
                self.searched[pump] = offset + len(data)
        return False

    async def _about_its_port(self) -> str:
        """At the address that the others use, so one that listens only on loopback is not ready."""
        if not self.port:
            return ""
        where = join_endpoint(self.address, self.port)
        self.attempt.unready_because = self.attempt.unready_because or f"{where} has not answered"
        try:
            status = await in_a_thread(lambda: self._knock(self.address), None)
        except (OSError, http.client.HTTPException) as error:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if isinstance(error, ConnectionRefusedError) and not is_loopback(self.address):
                    await in_a_thread(lambda: self._knock("127.0.0.1"), None)
                    return f"it listens only on loopback, and other nodes reach it as {where}"
            return f"{where} gives: {getattr(error, 'strerror', None) or error}"
        return f"it answers with status {status}" if status >= http.HTTPStatus.BAD_REQUEST else ""

    def _knock(self, host: str) -> int:
        if not self.ready.path:
            socket.create_connection((host, self.port), _FOR_AN_ANSWER).close()
            return http.HTTPStatus.OK
        connection = http.client.HTTPConnection(host, self.port, _FOR_AN_ANSWER)
        with contextlib.closing(connection):
            connection.request("GET", self.ready.path)
            response = connection.getresponse()
            response.read(1 << 16)
            return response.status

    async def _about_its_command(self) -> str:
        attempt = self.attempt
        if not attempt.plan.ready_command:
            return ""
        attempt.unready_because = attempt.unready_because or "that command has not ended"
        env = attempt.inherited | attempt.plan.ranks[0].env
        env.pop("LAUNCH_LOG_DIR")  # it is no rank, and must not report as one
        words, cwd = attempt.plan.ready_command, attempt.plan.cwd
        done = await in_a_process(attempt.children, words, env, cwd, _FOR_A_COMMAND)
        said = (done.err.strip() or done.out.strip()).decode(errors="replace").splitlines()
        how = "takes too long" if done.code is None else f"exits with code {done.code}"
        return "" if done.code == 0 else ": ".join([f"that command {how}", *said[-1:]])[:300]


def _read(pump: Pump, offset: int) -> bytes:
    """The spool has what the file lacks so far, and may have dropped what the file has."""
    log = pump.log
    return spool.read(log.spool, offset) or log.file.read(offset, 1 << 20)
