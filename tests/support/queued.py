"""A stand-in for nccl2 that needs no GPU. `install()` makes the name `nccl` mean it, on CPU tensors.

Its calls return at once, and a thread that stands for the device carries them out in order, with
gloo. It has no recorder: torch's own FlightRecorderHook writes its entries, as it does nccl2's. It
needs torch 2.16. These habits are nccl2's, as its source has them:

- The end of an operation is noticed only by a watchdog that looks once a second, by the group's
  next operation, or by `wait`.
- The members of a batch of sends and receives have no result of their own.
- The watchdog dumps the recorder and aborts the process on a timeout or an error. With
  TORCH_NCCL_BLOCKING_WAIT=1 there is none, and `wait` blocks.

`item()`, `tolist()` and a barrier wait for the device. So does a call on integers, which are sizes
or pickles that torch is about to copy to the host. Nothing else does, so a model's numbers are
nonsense.
"""

import datetime
import os
import queue
import signal
import sys
import threading
import time
import zlib

import torch
import torch.distributed as dist

_FOR_EVER = datetime.timedelta(days=1)
_IS_BLOCKING = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
_stream = queue.SimpleQueue()


def on_device(kernel):
    """Queue a function, and return an event that is set when it has run."""
    _stream.put((kernel, done := threading.Event()))
    return done


def synchronize():
    on_device(lambda: None).wait()


def _run_device():
    while True:
        kernel, done = _stream.get()
        kernel()
        done.set()
        del kernel


def _tensors(arguments):
    for each in arguments:
        if isinstance(each, list):
            yield from _tensors(each)
        elif isinstance(each, torch.Tensor):
            yield each


class Issued(dist.Work):
    """Says nothing of its end."""

    def __init__(self, outputs=()):
        super().__init__()
        self.outputs = outputs

    def wait(self, timeout=None):
        return True

    def get_future(self):
        future = torch.futures.Future()
        future.set_result(self.outputs)
        return future


class Unfollowed(Issued):
    def __init__(self, backend, calls):
        tensors = [*_tensors(argument for _, arguments in calls for argument in arguments)]
        super().__init__(tensors[:1])
        self.backend, self.began, self.has_failed = backend, time.monotonic(), False
        self.blocks = _IS_BLOCKING or not any(each.is_floating_point() for each in tensors)
        self.result = torch.futures.Future()
        self.done = on_device(lambda: self._run(calls))

    def _run(self, calls):
        try:
            for name, arguments in calls:
                if name not in ("send", "recv") and not self._all_agree(name, arguments):
                    threading.Event().wait()  # as NCCL would, where gloo aborts
            for work in [getattr(self.backend.gloo, name)(*arguments) for name, arguments in calls]:
                work.wait()
        except RuntimeError:
            self.has_failed = True
            if _IS_BLOCKING:
                self.backend.abort_process("error - NCCL Async Error: remote process exited")
            threading.Event().wait()  # until the watchdog has seen it

    def _all_agree(self, name, arguments):
        size = arguments[0][0].numel() if name in ("allreduce", "broadcast") else 0
        own = zlib.crc32(f"{name} {size}".encode())
        total = torch.tensor([own])
        self.backend.gloo.allreduce([total]).wait()
        return int(total) == own * self.backend.size()

    def wait(self, timeout=None):
        if self.blocks:
            self.done.wait()
        self.backend.note_completions()
        return True

    def is_completed(self):
        return self.done.is_set()


class Followed(Unfollowed):
    def get_future_result(self):
        return self.result


def _queued(name):
    def call(self, *arguments):
        return self.issue(name, arguments)

    return call


class Backend(torch._C._distributed_c10d.Backend):
    supports_coalescing = property(lambda self: True)
    calls_itself, work_type = "nccl2", Followed

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, _FOR_EVER)
        self.timeout, self.count, self.batch = timeout.total_seconds(), 0, None
        self.unnoticed, self.lock, self.is_shut = [], threading.Lock(), threading.Event()
        self.watchdog = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        if not _IS_BLOCKING:
            self.watchdog.start()

    def getBackendName(self):
        return self.calls_itself

    def _get_sequence_number_for_group(self):
        return self.count

    allreduce, broadcast, reduce = map(_queued, ("allreduce", "broadcast", "reduce"))
    allgather, gather, scatter = map(_queued, ("allgather", "gather", "scatter"))
    all_gather_single, all_to_all_single = map(_queued, ("_allgather_base", "alltoall_base"))
    reduce_scatter_single, send, recv = map(_queued, ("_reduce_scatter_base", "send", "recv"))
    barrier = _queued("barrier")

    def issue(self, name, arguments):
        if not all(each.is_contiguous() for each in _tensors(arguments)):
            raise ValueError("Tensors must be contiguous")
        self.note_completions()
        self.count += 1
        if self.batch is not None:
            self.batch.append((name, arguments))
            return Issued()
        return self._start([(name, arguments)])

    def start_coalescing(self):
        self.batch = []

    def end_coalescing(self):
        calls, self.batch = self.batch, None
        return self._start(calls)

    def _start(self, calls):
        work = self.work_type(self, calls)
        with self.lock:
            self.unnoticed.append(work)
        return work

    def note_completions(self):
        with self.lock:
            while self.unnoticed and self.unnoticed[0].done.is_set():
                self.unnoticed.pop(0).result.set_result(0)

    def _watch(self):
        while not self.is_shut.wait(1):
            self.note_completions()
            for oldest in self.unnoticed[:1]:
                if oldest.has_failed:
                    error = "remote process exited or there was a network error"
                    self.abort_process(f"error - nccl hit async error: {error}")
                if time.monotonic() - oldest.began > self.timeout:
                    self.abort_process("timeout - timeout watchdog detected operation timeout")

    def abort_process(self, reason):
        rank = int(os.environ["RANK"])
        torch._C._distributed_c10d._dump_fr_trace_file(rank, backend=self.calls_itself)
        prefix = f"[rank{rank}]:[E101 00:00:00.0 ProcessGroupNCCL.cpp:1] [TC][rank={self.rank()}][name=0]"
        print(prefix, f"Aborting process on rank {self.rank()} due to {reason}", file=sys.stderr)
        # nccl2's watchdog is no Python thread, so it is the main one's stack that gets printed.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGABRT)
        threading.Event().wait()

    def shutdown(self):
        synchronize()
        self.note_completions()
        self.is_shut.set()
        if self.watchdog.is_alive():
            self.watchdog.join()


def _waiting_for_the_device(method):
    def wait_and_call(tensor):
        if threading.current_thread().name != "device" and os.getpid() == pid:
            synchronize()
        return method(tensor)

    pid = os.getpid()
    return wait_and_call


def install():
    """With QUEUED_LIKE=ucc it is a backend that never tells the recorder what has completed."""
    if like := os.environ.get("QUEUED_LIKE"):
        Backend.calls_itself, Backend.work_type = like, Unfollowed
    threading.Thread(target=_run_device, name="device", daemon=True).start()
    for name in ("item", "tolist"):
        setattr(torch.Tensor, name, _waiting_for_the_device(getattr(torch.Tensor, name)))
    dist.Backend.register_backend("nccl", Backend, devices=["cpu"])
