"""An agent's part in keeping the job's files, on a node that shares no disk with the client."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError

from launcher.control.rules import Rules
from launcher.errors import LaunchError
from launcher.files.stream import dial
from launcher.model import messages as m
from launcher.model.evidence import RankEvidence
from launcher.model.files import FilePeer, Lag
from launcher.model.job import Job, Placement
from launcher.model.plan import Plan
from launcher.model.values import endpoint
from launcher.node.files import server
from launcher.node.files.activity import Ranks, Watcher
from launcher.node.files.member import Member
from launcher.node.files.party import Contact, Dismissed, Party
from launcher.node.files.restore import Circumstances, Restore
from launcher.node.files.rounds import Rounds
from launcher.node.files.stash import Ending
from launcher.node.files.workspace import Workspace
from launcher.node.ranks import tree
from launcher.node.ranks.aside import in_a_thread
from launcher.node.ranks.rank import Rank
from launcher.runs.directory import RunDir
from launcher.store.base import StoreError
from launcher.store.listen import listen

_BETWEEN_LOOKS = 0.5
_SHARE_OF_A_CORE = 0.01
_FOR_A_GLANCE = 0.3
_FOR_A_KEEPER_TO_START = 120
_FOR_A_LAST_LOOK, _FOR_THE_ENDING = 3, 20


class Duty:
    """Its methods are called in the agent's loop, and leave all waiting on the disk to threads."""

    def __init__(
        self,
        job: Job,
        node: str,
        placement: Placement,
        rules: Rules,
        tell: Callable[[m.FromRanks], None],
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.job, self.node, self.placement, self.rules = job, node, placement, rules
        self._tell = tell
        self.workspace = Workspace(RunDir(job.run_dir))
        self.member = Member(self.workspace, placement.host or os.uname().nodename, job.secret)
        self.party: Party | None = None
        self.beginning: asyncio.Future[None] | None = None
        try:
            listener = listen(None if rules.all_nodes > 1 else "127.0.0.1", 0)
        except StoreError as error:
            raise LaunchError(str(error)) from None
        self.port: int = listener.getsockname()[1]
        server.serve(listener, self.member)

    @property
    def lag(self) -> Lag | None:
        return self.member.lag

    def _in_a_thread(self, work: Callable[[], None], name: str) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._say(f"the job's files are no longer copied, for a bug in launch: {error!r}")

        server.in_the_background(run, name)

    def _say(self, text: str) -> None:
        self.loop.call_soon_threadsafe(self._tell, m.Notice(text, in_report=False))

    # As the coordinator.

    def lead(self, order: m.Restore) -> None:
        """Restore the files, and then have them copied until the next call, or `stop_leading`."""
        self.stop_leading()
        contacts = [Contact(peer) for peer in order.peers]
        for number, address in enumerate(self.placement.keepers):
            peer = FilePeer("the job's keeper", *endpoint(address))
            contacts.append(Contact(peer, is_keeper=True, is_only_read=number > 0))
        party = self.party = Party(contacts, order.turn, lambda peer: dial(peer, self.job.secret))
        self._in_a_thread(lambda: self._lead(party, order), "rounds")

    def stop_leading(self) -> None:
        if self.party:
            self.party.dismiss()

    def _lead(self, party: Party, order: m.Restore) -> None:
        problem, round = "", None
        with contextlib.suppress(Dismissed), contextlib.closing(party):
            try:
                round = Restore(party, self._circumstances(order), self._say).run()
            except LaunchError as error:
                problem = str(error)
            except Dismissed:
                raise
            except Exception as error:
                problem = f"the job's files could not be restored, for a bug in launch: {error!r}"
            self.loop.call_soon_threadsafe(self._tell, m.Restored(order.turn, problem))
            if round and round.is_protected:
                Rounds(party, round, self._say).run()

    def _circumstances(self, order: m.Restore) -> Circumstances:
        job, rules, config = self.job, self.rules, self.job.config
        policies = [config.restart, *(role.restart for role in config.roles.values())]
        may_restart = bool(
            any(each.max for each in policies) or rules.survives_nodes or rules.replacements
        )
        created = self.workspace.run.info().get("created", 0)
        return Circumstances(
            start=job.resumed,
            attempt=order.attempt,
            is_the_first=order.attempt == 0 and not job.resumed,
            awaits_the_client=job.is_sent_its_files,
            needs_copies=may_restart and not self.placement.disk_outlives_it,
            patience=config.timeouts.init,
            patience_with_nodes=2 * rules.heartbeat + 10,
            run_name=job.client_run_dir,
            keeper_is_due=time.time() - created > _FOR_A_KEEPER_TO_START,
        )

    # With ranks of its own.

    def begin(self, running: Callable[[], list[Rank]], node_rank: int, nodes: int) -> None:
        """For each of the job's attempts. Await `make_folders` before starting any rank."""
        member = self.member
        ranks = Ranks(
            lambda: [process.pid for process in tree.descendants()],
            lambda: self._who_is_saving(running),
            lambda: any(rank.exit_code or rank.has_raised for rank in running()),
        )

        def begin() -> None:
            with member.changing:
                member.rank, member.lag = node_rank, None
                member.watcher = watcher = Watcher(self.workspace, ranks, nodes > 1)
                member.stash.store_ending(self.node, Ending(rank=node_rank, host=member.host))
            self._in_a_thread(lambda: self._keep_looking(watcher), "activity")

        self.beginning = asyncio.ensure_future(self._soon(begin, None))

    async def make_folders(self, plan: Plan) -> None:
        def make() -> None:
            for rank in plan.ranks:
                os.makedirs(rank.env["LAUNCH_RANK_DIR"], exist_ok=True)

        if self.beginning:
            await asyncio.shield(self.beginning)
        await self._soon(make, None)

    def _keep_looking(self, watcher: Watcher) -> None:
        """The coordinator's surveys do the same, if it makes rounds."""
        pause, last = _BETWEEN_LOOKS, watcher.looked_at
        while not threading.Event().wait(pause) and self.member.watcher is watcher:
            if watcher.looked_at == last:
                with contextlib.suppress(OSError):
                    pause = max(_BETWEEN_LOOKS, watcher.look().took / _SHARE_OF_A_CORE)
            last = watcher.looked_at

    def _who_is_saving(self, running: Callable[[], list[Rank]]) -> dict[int, bool]:
        async def ask() -> dict[int, bool]:
            links = [(r.plan.rank, r.link) for r in running() if r.link and r.link.open]
            seen = await asyncio.gather(*(link.glance(_FOR_A_GLANCE) for _, link in links))
            saving: dict[int, bool] = {}
            for (rank, _), each in zip(links, seen, strict=True):
                if each:  # several gangs may have a rank of that number
                    saving[rank] = saving.get(rank, False) or bool(each.get("is_saving"))
            return saving

        with contextlib.suppress(RuntimeError, CancelledError):  # the loop has ended
            return asyncio.run_coroutine_threadsafe(ask(), self.loop).result()
        return {}

    async def before_the_signal(self) -> None:
        if watcher := self.member.watcher:
            await self._soon(watcher.before_the_signal, _FOR_A_LAST_LOOK)

    def go_on(self) -> None:
        if watcher := self.member.watcher:
            watcher.go_on()

    async def end(self, ranks: Sequence[RankEvidence]) -> None:
        """Once the attempt's processes are gone."""
        member = self.member

        def end() -> None:
            if watcher := member.watcher:
                try:
                    ending = watcher.ending(ranks, member.rank, member.host)
                    member.stash.store_ending(self.node, ending)
                finally:
                    member.watcher = None

        if self.beginning:  # the attempt may have been stopped before it had started
            await asyncio.wait([self.beginning], timeout=_FOR_THE_ENDING)
        await self._soon(end, _FOR_THE_ENDING)

    async def _soon(self, work: Callable[[], None], patience: float | None) -> None:
        """Trouble with the disk is named, and holds the job up for no longer than `patience`."""
        try:
            await in_a_thread(work, patience)
        except asyncio.TimeoutError:
            pass
        except OSError as error:
            self._say(f"cannot use {error.filename or self.workspace.top}: {error.strerror}")
