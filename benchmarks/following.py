"""One real client follows a job whose nodes are simulated, over links that break."""

import dataclasses
import tracemalloc
from pathlib import Path

from measure import Row

from launcher.client.carriers import Carriers
from launcher.client.run import Run
from launcher.hookspecs import Route, Status, Submission
from launcher.model import events
from launcher.model import protocol as p
from launcher.model.report import RankResult, make_report
from launcher.runs.directory import RunDir
from launcher.runs.start import Start
from launcher.transport.link import HungUp, Link

LINE = b"step 100, loss 0.1234\n"
STEPS, NOTICES = 20, 50


class Job(Submission, Carriers):
    """Each node has one rank. It prints at every step, and its link breaks once on the way."""

    def __init__(self, size: int) -> None:
        self.size, self.clock = size, 0.0
        self._routes = [Route(f"node{n}", ["ssh"], "run") for n in range(size)]
        self.printed, self.has_broken = [0] * size, [False] * size
        nodes = tuple(events.Participant(f"id{n}", f"node{n}", 1) for n in range(size))
        shared = [events.AttemptStarted(attempt=0, nodes=nodes, time=2)]
        shared += [events.Notice(message=f"notice {n}", time=3 + n) for n in range(NOTICES)]
        self.shared_events = p.FROM_NODE.encode(p.Events(tuple(shared), end=2))
        ranks = tuple(RankResult(n, f"node{n}", 1, 0) for n in range(size))
        report = dataclasses.replace(make_report(None, 1, "x"), ranks=ranks)
        self.over_in_full = p.FROM_NODE.encode(p.Over(report))
        self.over = p.FROM_NODE.encode(p.Over(dataclasses.replace(report, ranks=())))

    def poll(self, soon: bool) -> Status:
        return Status("unknown")

    def routes(self) -> list[Route]:
        return self._routes

    def now(self) -> float:
        return self.clock

    def wait(self, links: object, timeout: float) -> None:
        self.clock += 0.05

    def connect(self, route: Route) -> Link:
        return Node(self, int(route.name.removeprefix("node")))


class Node(Link):
    def __init__(self, job: Job, number: int) -> None:
        self.job, self.number, self.log = job, number, f"attempt_0/{number}/stdout.log"
        self.lines = [p.FROM_NODE.encode(p.Listening(p.PROTOCOL))]
        self.is_following = False

    def send(self, message: p.ToNode) -> None:
        if isinstance(message, p.Attach):
            self.lines.append(p.FROM_NODE.encode(p.Holding(f"token{self.number}")))
        elif isinstance(message, p.Follow):
            self.is_following = True
            if not message.events:
                joined = events.NodeJoined(host=f"node{self.number}", time=1)
                self.lines += [p.FROM_NODE.encode(p.Events((joined,), 1)), self.job.shared_events]

    def receive(self):
        job, number = self.job, self.number
        while self.lines:
            yield p.FROM_NODE.decode(self.lines.pop(0))
        if not self.is_following:
            return
        if job.printed[number] == STEPS // 2 and not job.has_broken[number]:
            job.has_broken[number] = True
            yield HungUp("Connection reset by peer")
        elif job.printed[number] < STEPS:
            chunk = p.Chunk(self.log, job.printed[number] * len(LINE), LINE)
            job.printed[number] += 1
            yield p.FROM_NODE.decode(p.FROM_NODE.encode(chunk))
            yield p.Alive()
        elif min(job.printed) == STEPS:
            yield p.FROM_NODE.decode(job.over_in_full if number < 128 else job.over)
        else:
            yield p.Alive()


def follow(size: int) -> float:
    """The client's peak memory in MiB."""
    directory, job = RunDir(Path(f"run{size}").absolute()), Job(size)
    start = Start(directory, 0)
    start.path.mkdir(parents=True)
    directory.write_info({"id": "x", "start": 0})
    tracemalloc.start()
    run = Run(start, job, carriers=job, say=lambda text: None)
    while not run.step(0).has_ended:
        pass
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert run.state.name == "succeeded" and len(run.events()) == size + NOTICES + 1
    assert all(directory.log(0, n, 1).read_bytes() == LINE * STEPS for n in range(size))
    return peak / 2**20


def following() -> list[Row]:
    follow(10)  # what is loaded only once does not count
    small, large = follow(100), follow(1000)
    what = "Peak memory of a client that follows 1,000 simulated nodes"
    return [Row(what, f"{large:.1f} MiB", f"100 nodes {small:.2f} MiB", f"{large / small:.1f}x")]
