"""Notice a rank whose main thread sleeps on its connection to another gang."""

import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from launcher.model.values import join_endpoint
from launcher.worker.debug import swallow

_WORTH_A_LOOK = 1
_MOST_DESCRIPTORS = 1 << 20


class Blockage:
    """The kernel counts each time that a thread wakes, and shows the call that it sleeps in. So
    this is fooled neither by one answer after another, nor by a connection that is only open."""

    def __init__(self, others: Mapping[str, str]) -> None:
        """See `Layout.others`."""
        self.others = others
        self.switches: object = None
        self.asleep = 0.0
        self.gang: str | None = None
        """Empty if it sleeps on anything else, and None until we have looked."""

    @property
    def seconds(self) -> float:
        return self.asleep if self.gang else 0

    def tick(self, process: psutil.Process | None, seconds: float) -> None:
        before, self.switches = self.switches, None
        with swallow(psutil.Error, NotImplementedError):
            self.switches = process and process.num_ctx_switches()
        if self.switches is None or self.switches != before:
            self.asleep, self.gang = 0, None
            return
        self.asleep += seconds
        if process and self.gang is None and self.asleep >= _WORTH_A_LOOK:
            self.gang = ""
            with swallow(psutil.Error, OSError, ValueError):
                self.gang = self._awaited_by(process)

    def _awaited_by(self, process: psutil.Process) -> str:
        if (descriptor := _awaited_descriptor(process.pid)) is None:
            return ""
        for each in process.net_connections("tcp"):
            if each.fd == descriptor and each.raddr:
                return self._gang_at(each.raddr.ip, each.raddr.port)
        return ""

    def _gang_at(self, host: str, port: int) -> str:
        """A node may be reached by another of its addresses, and the port must then do."""
        on_that_port = {gang for at, gang in self.others.items() if at.endswith(f":{port}")}
        only = on_that_port.pop() if len(on_that_port) == 1 else ""
        return self.others.get(join_endpoint(host, port), only)


def _awaited_descriptor(pid: int) -> int | None:
    """`recv` and `read` take it first. A socket with a timeout waits in a `poll` of it alone."""
    call = Path(f"/proc/{pid}/syscall").read_text().split()
    if len(call) < 4:  # it is running after all
        return None
    first, second = int(call[1], 16), int(call[2], 16)
    if first < _MOST_DESCRIPTORS:
        return first
    if second != 1:
        return None
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        memory.seek(first)
        return int.from_bytes(memory.read(4), sys.byteorder)
