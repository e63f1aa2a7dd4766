"""Layouts and evidence as they travel: what many nodes or ranks have in common is sent once."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from launcher.model.evidence import Error, Frame, Operation, RankEvidence
from launcher.model.light import dataclass
from launcher.model.plan import Device, Layout

_H = TypeVar("_H", bound=Hashable)


class _Table(Generic[_H]):
    """Numbers each distinct value."""

    def __init__(self) -> None:
        self.numbers: dict[_H, int] = {}

    def add(self, value: _H) -> int:
        return self.numbers.setdefault(value, len(self.numbers))

    def values(self) -> tuple[_H, ...]:
        return tuple(self.numbers)


def _check_numbers(numbers: Iterable[int], table: tuple[object, ...]) -> None:
    if not all(0 <= number < len(table) for number in numbers):
        raise ValueError("a number refers to nothing")


@dataclass(frozen=True)
class PackedLayout:
    layout: Layout
    """Its nodes have no devices."""
    models: tuple[tuple[Device, ...], ...]
    """Each distinct list of devices, without their ids."""
    model_of: tuple[int, ...]
    device_ids: tuple[tuple[str, ...], ...]

    def __post_init__(self) -> None:
        _check_numbers(self.model_of, self.models)
        counts = [len(self.models[model]) for model in self.model_of]
        if counts != [*map(len, self.device_ids)] or len(counts) != len(self.layout.nodes):
            raise ValueError("the nodes and their devices do not match")

    @classmethod
    def of(cls, layout: Layout) -> "PackedLayout":
        models: _Table[tuple[tuple[str, tuple[int, ...]], ...]] = _Table()
        nodes = layout.nodes
        model_of = tuple(models.add(tuple((d.name, d.cpus) for d in n.devices)) for n in nodes)
        bare = tuple(dataclasses.replace(node, devices=()) for node in nodes)
        return cls(
            dataclasses.replace(layout, nodes=bare),
            tuple(tuple(Device("", *device) for device in model) for model in models.values()),
            model_of,
            tuple(tuple(device.id for device in node.devices) for node in nodes),
        )

    def unpack(self) -> Layout:
        nodes = []
        for node, model, ids in zip(self.layout.nodes, self.model_of, self.device_ids, strict=True):
            pairs = zip(ids, self.models[model], strict=True)
            devices = tuple(Device(name, device.name, device.cpus) for name, device in pairs)
            nodes.append(dataclasses.replace(node, devices=devices))
        return dataclasses.replace(self.layout, nodes=tuple(nodes))


@dataclass(frozen=True)
class _PackedRank:
    rest: RankEvidence
    stack: int
    error_stack: int
    operations: tuple[int, ...] = ()
    calls: tuple[int, ...] = ()


@dataclass(frozen=True)
class PackedEvidence:
    """About the ranks of one node."""

    ranks: tuple[_PackedRank, ...] = ()
    stacks: tuple[tuple[Frame, ...], ...] = ()
    operations: tuple[Operation, ...] = ()

    def __post_init__(self) -> None:
        for rank in self.ranks:
            _check_numbers((rank.stack, rank.error_stack), self.stacks)
            _check_numbers(rank.operations + rank.calls, self.operations)

    @classmethod
    def of(cls, evidence: Iterable[RankEvidence], in_full: bool = True) -> "PackedEvidence":
        stacks: _Table[tuple[Frame, ...]] = _Table()
        operations: _Table[Operation] = _Table()
        ranks = []
        for rank in evidence if in_full else map(_in_brief, evidence):
            error = rank.error and dataclasses.replace(rank.error, frames=())
            ranks.append(
                _PackedRank(
                    dataclasses.replace(rank, error=error, stack=(), operations=(), calls=()),
                    stacks.add(rank.stack),
                    stacks.add(rank.error.frames if rank.error else ()),
                    tuple(map(operations.add, rank.operations)),
                    tuple(map(operations.add, rank.calls)),
                )
            )
        return cls(tuple(ranks), stacks.values(), operations.values())

    def unpack(self) -> list[RankEvidence]:
        found = []
        for rank in self.ranks:
            error = rank.rest.error
            found.append(
                dataclasses.replace(
                    rank.rest,
                    error=error
                    and dataclasses.replace(error, frames=self.stacks[rank.error_stack]),
                    stack=self.stacks[rank.stack],
                    operations=tuple(self.operations[number] for number in rank.operations),
                    calls=tuple(self.operations[number] for number in rank.calls),
                )
            )
        return found


def _in_brief(rank: RankEvidence) -> RankEvidence:
    """Enough to place a rank among the others: where it is, and not how it came there."""
    return dataclasses.replace(
        rank,
        operations=_latest(rank.operations),
        calls=_latest(rank.calls),
        error=rank.error and _without_echoes(rank.error),
        handling=tuple(_only_its_blame(error) for error in rank.handling),
        last_failure=rank.last_failure and _only_its_blame(rank.last_failure),
        stderr="" if rank.error else rank.stderr,
        threads=(),
        spawned=tuple(map(_in_brief, rank.spawned)),
    )


def _latest(operations: tuple[Operation, ...]) -> tuple[Operation, ...]:
    """Of each group, the last operation and the oldest unfinished one, in their own order."""
    last: dict[object, int] = {}
    unfinished: dict[object, int] = {}
    for index, each in enumerate(operations):
        group = each.group, each.members, each.queued, bool(each.seq), each.peer
        last[group] = index
        if each.state != "done":
            unfinished.setdefault(group, index)
    return tuple(operations[index] for index in sorted({*last.values(), *unfinished.values()}))


def _without_echoes(error: Error) -> Error:
    return error if error.blame == "own" else dataclasses.replace(error, traceback="", causes=())


def _only_its_blame(error: Error) -> Error:
    if error.blame == "own":
        return error
    return Error(error.type, "", time=error.time, blame=error.blame)
