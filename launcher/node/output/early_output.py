"""What the template prints while it imports, which a cold rank would have printed itself."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Sequence

from launcher.node.ranks.rank import Rank

# Output is held back at first, because an import that is backed out will print it again.
_HOLD = 5


class EarlyOutput:
    def __init__(self, ranks: Sequence[Rank]) -> None:
        self.loop = asyncio.get_running_loop()
        self.ranks = ranks
        self.readers: list[int] = []
        self.data = [bytearray(), bytearray()]
        self.preceded_by = [0, 0]
        """How many bytes each rank's stdout and stderr had before any of this."""
        self.timer: asyncio.TimerHandle | None = None

    @property
    def received(self) -> int:
        return sum(map(len, self.data))

    def printed(self, stream: int) -> bytes:
        self._read_all()
        return bytes(self.data[stream - 1])

    @contextlib.contextmanager
    def writers(self) -> Iterator[tuple[int, int]]:
        """A stdout and a stderr of the kind that the ranks have, since libraries look at that."""
        with contextlib.ExitStack() as stack:
            writers = []
            for pump in self.ranks[0].pumps:
                reader, writer = pump.open_channel()
                stack.callback(os.close, writer)
                self.readers.append(reader)
                self.loop.add_reader(reader, self._ready)
                writers.append(writer)
            yield writers[0], writers[1]

    def _ready(self) -> None:
        self._read_all()
        self.timer = self.timer or self.loop.call_later(_HOLD, self.show)

    def _read_all(self) -> None:
        for reader, data in zip(self.readers, self.data, strict=False):
            try:
                while chunk := os.read(reader, 65536):
                    data += chunk
            except BlockingIOError:
                continue
            except OSError:
                pass  # how a terminal's stream ends
            self.loop.remove_reader(reader)

    def show(self) -> None:
        """Put what there is so far in the logs of the ranks that are still to be forked."""
        self.timer = None
        for rank in self.ranks:
            if rank.pid is None:
                self.copy_to(rank)

    def copy_to(self, rank: Rank) -> None:
        self._read_all()
        for pump, data, earlier in zip(rank.pumps, self.data, self.preceded_by, strict=True):
            pump.write(bytes(data[pump.moved - earlier :]))

    def close(self) -> None:
        if self.timer:
            self.timer.cancel()
        while self.readers:
            self.loop.remove_reader(self.readers[-1])
            os.close(self.readers.pop())
