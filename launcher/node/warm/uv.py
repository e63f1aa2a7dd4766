"""Run uv on behalf of a node's ranks, before each attempt. See planning/uv.py."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence

from launcher.node.output.early_output import EarlyOutput
from launcher.node.ranks.children import Children
from launcher.node.ranks.rank import Rank
from launcher.planning import uv
from launcher.planning.recipe import Cold, Recipe, Shared
from launcher.uv_run import UvRun
from launcher.worker.kernel import memory_file


class Uv:
    def __init__(self, children: Children) -> None:
        self.children = children
        self.pid: int | None = None
        self.output: EarlyOutput | None = None

    @property
    def progress(self) -> int:
        return self.output.received if self.output else 0

    async def recipe(self, run: UvRun, shared: Shared, ranks: Sequence[Rank]) -> Recipe:
        """What uv prints, such as what it installs, goes to every rank's log. If this raises Cold,
        it mostly does not, because each rank's own uv will print its error or warning again."""
        self.output = EarlyOutput(ranks)
        with self.output.writers() as (_, errors):
            answer = await self._ask(run, shared.cwd, shared.env, errors)
        # A .env file can make a variable of another, such as RANK.
        last = ranks[-1].plan.env
        own_env = {name: last[name] for name in shared.varying if name in last}
        with open(os.devnull, "wb") as nowhere:
            of_rank = await self._ask(run, shared.cwd, shared.env | own_env, nowhere.fileno())
        uv.check_same_for_rank(answer, of_rank, own_env)
        recipe = uv.recipe(run, shared, answer)
        self.show_output()
        self.close()
        return recipe

    async def _ask(self, run: UvRun, cwd: str, env: Mapping[str, str], errors: int) -> uv.Answer:
        words, variables = uv.question(run, cwd, env)
        ended = asyncio.Event()

        def exited(code: int) -> None:
            if self.pid == pid:
                self.pid = None
            ended.set()

        with open(memory_file("launch-uv"), "rb") as file:
            try:
                output = file.fileno(), errors
                pid = self.children.spawn(words, variables, cwd, output, has_input=False)
            except OSError as error:
                raise Cold(f"{words[0]} cannot be started ({error.strerror})") from None
            self.pid = pid
            self.children.watch(pid, exited)
            await ended.wait()
            file.seek(0)
            return uv.read_answer(file.read(), env)

    def show_output(self) -> None:
        if self.output:
            self.output.show()

    def close(self) -> None:
        if self.pid is not None:
            # Our child, not yet collected, and the leader of any builds that it has started.
            os.killpg(self.pid, signal.SIGKILL)
        if self.output:
            self.output.close()
        self.pid = self.output = None
