"""Run what may never return, such as a call into a sick driver, without waiting for ever."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from launcher.node.ranks.children import Children
from launcher.worker.debug import swallow
from launcher.worker.kernel import memory_file

T = TypeVar("T")
_MOST_OUTPUT = 1 << 26


async def in_a_thread(work: Callable[[], T], patience: float | None) -> T:
    """Raises asyncio.TimeoutError. An executor's thread would be waited for at exit."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wait_for(asyncio.wrap_future(result), patience)


@dataclass(frozen=True)
class Outcome:
    code: int | None
    """None if it took too long."""
    out: bytes
    err: bytes


async def in_a_process(
    children: Children, words: Sequence[str], env: Mapping[str, str], cwd: str, patience: float
) -> Outcome:
    """Raises OSError. Nothing that it starts outlives it."""
    ended: asyncio.Future[int] = asyncio.get_running_loop().create_future()
    with open(memory_file("out"), "rb") as out, open(memory_file("err"), "rb") as err:
        pid = children.spawn(words, env, cwd, (out.fileno(), err.fileno()), has_input=False)
        children.watch(pid, ended.set_result)
        try:
            await asyncio.wait([ended], timeout=patience)
        finally:
            with swallow(OSError):
                os.killpg(pid, signal.SIGKILL)
        printed = (os.pread(each.fileno(), _MOST_OUTPUT, 0) for each in (out, err))
        return Outcome(ended.result() if ended.done() else None, *printed)
