"""What the flight recorders of NCCL and HCCL write, as their source has it, for lack of a device.

The models are ProcessGroupNCCL.cpp and FlightRecorderDetail.hpp in torch, and ProcessGroupHCCL.cpp
in torch_npu.
"""

import json
import sys
import time
import types


class Recorder:
    def __init__(self, rank, groups, library="nccl", size=2000):
        """`groups` has the ranks of each of this rank's groups, by name, in the order made."""
        self.rank, self.groups, self.library, self.size = rank, groups, library, size
        self.entries, self.status = [], {}
        self.counts = {name: [0, 0] for name in groups}

    def _name(self, group):
        return f"group_name_{group}" if self.library == "hccl" else group

    def _record(self, group, title, numel, is_p2p):
        sizes = [[numel]] if numel else []
        is_named = self.library == "nccl" or title == "coalesced"
        entry = {
            "record_id": len(self.entries), "pg_id": list(self.groups).index(group),
            "process_group": [self._name(group), "undefined"], "is_p2p": is_p2p,
            "collective_seq_id": self.counts[group][0], "p2p_seq_id": self.counts[group][1],
            "profiling_name": f"{self.library}:{title}" if is_named else "",
            "state": "scheduled", "retired": False, "time_created_ns": time.time_ns(),
            "input_sizes": sizes, "input_dtypes": ["Float"] * len(sizes), "timeout_ms": 600000,
        }  # fmt: skip
        self.entries.append(entry)
        return entry

    def _enqueue(self, group, entry, number):
        """Returns the work. Its number is a collective's or a send's, in the same two counters."""
        status = self.status.setdefault(str(entry["pg_id"]), {"last_completed_collective": "-1"})
        status["last_enqueued_collective"] = str(number)
        return entry, status, number

    def _title(self, group, call, peer):
        here, there = (self.groups[group].index(each) for each in (self.rank, peer))
        return f"{call} {here}{'->' if call == 'send' else '<-'}{there}"

    def collective(self, group, name="all_reduce", numel=4):
        self.counts[group][0] += 1
        return self._enqueue(group, self._record(group, name, numel, False), self.counts[group][0])

    def direct(self, group, call, peer):
        self.counts[group][1] += 1
        entry = self._record(group, self._title(group, call, peer), 4, True)
        return self._enqueue(group, entry, self.counts[group][1])

    def batch(self, group, calls):
        """Its members have no events, so they stay scheduled. HCCL does not record them."""
        self.counts[group][1] += 1
        for call, peer in calls if self.library == "nccl" else ():
            self._record(group, self._title(group, call, peer), 4, True)
        return self._enqueue(
            group, self._record(group, "coalesced", 0, False), self.counts[group][1]
        )

    @staticmethod
    def start(work):
        work[0]["state"] = "started"

    @staticmethod
    def complete(work):
        entry, status, number = work
        entry.update(state="completed", retired=True)
        status["last_completed_collective"] = str(number)

    def dump(self, with_entries=True, only_active=False):
        used = [name for index, name in enumerate(self.groups) if str(index) in self.status]
        config = {
            self._name(name): {
                "name": self._name(name),
                "desc": "",
                "ranks": str(self.groups[name]),
            }
            for name in used
        }
        trace = {"version": "2.10", "pg_config": config, "pg_status": self.status}
        kept = [e for e in self.entries[-self.size :] if not (only_active and e["retired"])]
        return trace | ({"entries": kept} if with_entries and kept else {})

    def install(self):
        """In a rank: take the place of the vendor's own."""
        c10d = sys.modules["torch"]._C._distributed_c10d
        if self.library == "hccl":
            c10d = types.SimpleNamespace()
            sys.modules["torch_npu"] = types.SimpleNamespace(
                _C=types.SimpleNamespace(_distributed_c10d=c10d)
            )

        def dump_json(includeCollectives=True, onlyActive=False):
            return json.dumps(self.dump(includeCollectives, onlyActive)).encode()

        setattr(c10d, f"_dump_{self.library}_trace_json", dump_json)
        return self


def training_step(rank, stages, width, batched):
    """Of a job that is split into pipeline stages, each `width` ranks wide: (method, arguments)."""
    stage = rank // width
    tensor, pipe = str(1 + stage), str(1 + stages + rank % width)

    def exchange(call, peer):
        if 0 <= peer < stages * width:
            yield ("batch", (pipe, [(call, peer)])) if batched else ("direct", (pipe, call, peer))

    for before, after in ((rank - width, rank + width), (rank + width, rank - width)):
        yield from exchange("recv", before)
        yield "collective", (tensor, "_all_gather_base", 64)
        yield "collective", (tensor, "all_to_all", 8 + rank)
        yield "collective", (tensor, "_reduce_scatter_base", 256)
        yield from exchange("send", after)
    yield "collective", ("0", "all_reduce", 1)


class Cluster:
    """Hosts that queue up to `ahead` operations, and devices that take them in order."""

    def __init__(self, stages, width, batched=False, ahead=40, steps=6, **options):
        self.world, self.ahead = list(range(stages * width)), ahead
        self.programs = [steps * [*training_step(r, stages, width, batched)] for r in self.world]
        self.recorders = []
        for rank in self.world:
            stage, column = divmod(rank, width)
            groups = {"0": self.world, str(1 + stage): self.world[stage * width :][:width]}
            groups[str(1 + stages + column)] = self.world[column::width]
            self.recorders.append(Recorder(rank, groups, **options))
        self.issued = [[] for _ in self.world]
        self.done = [0 for _ in self.world]

    def _partners(self, rank):
        """The ranks with which its next operation can complete now, if it can."""
        method, (group, *rest) = self.programs[rank][self.done[rank]]
        if method == "collective":
            ranks = self.recorders[rank].groups[group]
        else:
            ranks = [rank, rest[1] if method == "direct" else rest[0][0][1]]
        heads = [
            self.programs[r][self.done[r]] for r in ranks if self.done[r] < len(self.issued[r])
        ]
        is_same = len(heads) == len(ranks) and all(head[1][0] == group for head in heads)
        if is_same and method != "collective":
            theirs = heads[1][1]
            is_same = (theirs[2] if method == "direct" else theirs[1][0][1]) == rank
        return ranks if is_same else []

    def run(self, hosts_stop=None, devices_stop=None, views_freeze=None, timing=False):
        """Each fault has, by rank, the number of the operation at which it strikes. A frozen view
        is a device that goes on for a while, though its recorder no longer sees it."""
        hosts_stop, devices_stop, views_freeze = (
            hosts_stop or {},
            devices_stop or {},
            views_freeze or {},
        )
        hosts_stop = hosts_stop | {rank: at + 4 for rank, at in views_freeze.items()}
        has_moved = True
        while has_moved:
            has_moved = False
            for rank, recorder in enumerate(self.recorders):
                program, issued = self.programs[rank], self.issued[rank]
                end = min(len(program), self.done[rank] + self.ahead, hosts_stop.get(rank, 1e9))
                while len(issued) < end:
                    method, arguments = program[len(issued)]
                    issued.append(getattr(recorder, method)(*arguments))
                    has_moved = True
                if self.done[rank] == len(issued) or devices_stop.get(rank) == self.done[rank]:
                    continue
                if timing:
                    recorder.start(issued[self.done[rank]])
                ranks = self._partners(rank)
                if all(devices_stop.get(each) != self.done[each] for each in ranks):
                    for each in ranks:
                        if self.done[each] < views_freeze.get(each, 1e9):
                            recorder.complete(self.issued[each][self.done[each]])
                        self.done[each] += 1
                        has_moved = True
        return self
