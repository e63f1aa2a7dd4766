"""Give a job to nodes that share no disk with the client, and tell each its place."""

import dataclasses
from collections.abc import Iterator

from launcher import shipping
from launcher.model import records
from launcher.model.job import Job, Placement, Route
from launcher.model.values import join_endpoint
from launcher.runs.directory import RunDir, read_json, write_json
from launcher.shipping.order import Order, as_text
from launcher.transport import stream

_PIECE = 1 << 20


class Handout:
    def __init__(self, run: RunDir, job: Job) -> None:
        self.run, self.job, self.topology = run, job, job.config.topology
        self.meeting_file = run.path / ".meeting.json"

    @classmethod
    def of(cls, run: RunDir) -> "Handout | None":
        """None once the job has ended."""
        stored = read_json(run.job_file)
        return None if stored is None else cls(run, records.load(Job, stored))

    def takes_a_replacement(self, routes: int) -> bool:
        is_elastic = self.topology.min_nodes < self.topology.max_nodes
        return is_elastic or self.job.config.restart.max > 0 or routes > self.topology.max_nodes

    def job_and_code(self) -> Iterator[bytes]:
        if self.job.shipment and self.job.shipment.roots:
            with (self.run.path / shipping.CODE_FILE).open("rb") as file:
                while piece := file.read(_PIECE):
                    yield stream.TO_NODE.encode(stream.Code(as_text(piece)))
        order = Order.of(dataclasses.replace(self.job, run_dir=str(self.run.path)))
        yield stream.TO_NODE.encode(order)

    def meet_at(self, route: Route, offer: stream.Ready) -> None:
        """Remember where the nodes meet, for those that come later too."""
        endpoints = [join_endpoint(address, offer.port) for address in offer.addresses]
        write_json(
            self.meeting_file,
            {"route": route.name, "run_dir": route.run_dir, "endpoints": endpoints},
        )

    def go(self, route: Route, node_rank: int | None) -> stream.Go:
        if route.placement is None:
            return stream.Go()
        meeting = read_json(self.meeting_file) or {}
        first, *others = meeting["endpoints"]
        placement: Placement = dataclasses.replace(
            route.placement,
            node_rank=node_rank,
            endpoint=first,
            other_endpoints=tuple(others),
            serves=(meeting["route"], meeting["run_dir"]) == (route.name, route.run_dir),
        )
        return stream.Go(placement)
