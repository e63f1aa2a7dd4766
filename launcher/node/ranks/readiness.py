"""Find out when a gang is ready, on its first node."""

import asyncio
import contextlib
import http.client
import os
import socket
from collections.abc import Sequence

from launcher.model.plan import Layout
from launcher.model.schema import Ready
from launcher.node.output.pump import Pump
from launcher.node.ranks.aside import in_a_process, in_a_thread
from launcher.node.ranks.attempt import LocalAttempt
from launcher.runs import spool

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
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
        while not (
            self._has_printed() and await self._answers() and await self._command_succeeds()
        ):
            # A server may log each request, so one that takes minutes is asked less often.
            await asyncio.sleep(min(_SHORTEST_PAUSE + (loop.time() - began) / 50, _LONGEST_PAUSE))

    def _has_printed(self) -> bool:
        pumps = [pump for rank in self.attempt.ranks for pump in rank.pumps]
        self.has_printed = self.has_printed or self._is_in(pumps, os.fsencode(self.ready.log or ""))
        return self.has_printed

    def _is_in(self, pumps: Sequence[Pump], text: bytes) -> bool:
        for pump in pumps:
            pump.drain()
            offset = max(0, self.searched.get(pump, 0) - len(text) + 1)
            while len(data := _read(pump, offset)) >= len(text):
                if text in data:
                    return True
                self.searched[pump] = offset + len(data)
                offset += len(data) - len(text) + 1
        return False

    async def _answers(self) -> bool:
        """At the address that the others use, so one that listens only on loopback is not ready."""
        if not self.port:
            return True
        with contextlib.suppress(OSError, http.client.HTTPException):
            return await in_a_thread(self._knock, None)
        return False

    def _knock(self) -> bool:
        if not self.ready.path:
            socket.create_connection((self.address, self.port), _FOR_AN_ANSWER).close()
            return True
        connection = http.client.HTTPConnection(self.address, self.port, _FOR_AN_ANSWER)
        with contextlib.closing(connection):
            connection.request("GET", self.ready.path)
            response = connection.getresponse()
            response.read(1 << 16)
            return response.status < http.HTTPStatus.BAD_REQUEST

    async def _command_succeeds(self) -> bool:
        attempt = self.attempt
        if not attempt.plan.ready_command:
            return True
        env = attempt.inherited | attempt.plan.ranks[0].env
        env.pop("LAUNCH_LOG_DIR")  # it is no rank, and must not report as one
        words, cwd = attempt.plan.ready_command, attempt.plan.cwd
        return (await in_a_process(attempt.children, words, env, cwd, _FOR_A_COMMAND)).code == 0


def _read(pump: Pump, offset: int) -> bytes:
    """The spool has what the file lacks so far, and may have dropped what the file has."""
    log = pump.log
    return spool.read(log.spool, offset) or log.file.read(offset, 1 << 20)
