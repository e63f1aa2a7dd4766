"""Notice a rank whose main thread sleeps while it has a connection to another gang."""

from collections.abc import Mapping

import psutil

from launcher.worker.debug import swallow

_WORTH_A_LOOK = 1


class Blockage:
    """The kernel counts each time that a thread wakes. So this is never fooled by a rank that
    gets one answer after another."""

    def __init__(self, others: Mapping[str, str]) -> None:
        """See `Layout.others`."""
        self.others = others
        self.switches: object = None
        self.asleep = 0.0
        self.gang: str | None = None
        """Empty if it has no such connection, and None until we have looked."""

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
            self.gang = self._connected_to(process)

    def _connected_to(self, process: psutil.Process) -> str:
        """Nothing if there are several, since any of them could be the one that it waits for."""
        found = set()
        with swallow(psutil.Error, OSError):
            for each in process.net_connections("tcp"):
                if each.status == psutil.CONN_ESTABLISHED and str(each.raddr.port) in self.others:
                    found.add(self.others[str(each.raddr.port)])
        return found.pop() if len(found) == 1 else ""
