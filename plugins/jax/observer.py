"""Runs inside ranks: fills in jax.distributed.initialize, and keeps JAX from delaying an exit."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from launcher.hookspecs import Observer

    from .pace import Pacer

_NEWER_ARGUMENTS = {
    "heartbeat_timeout_seconds": "timeouts.heartbeat",
    "shutdown_timeout_seconds": "timeouts.barrier",
}
_NEEDED_ARGUMENTS = {"coordinator_address", "num_processes", "process_id"}
_NO_ARGUMENTS = (
    "jax.distributed.initialize() must be given its arguments: $JAX_COORDINATOR_ADDRESS, "
    "$WORLD_SIZE and $RANK"
)
_SLOW_EXIT = "a JAX process that has failed may wait in JAX's exit barrier"
_ANY_INTERFACE = "JAX's collectives between CPUs listen wherever the host's name resolves to"


def install(observer: Observer) -> None:
    from .dispatches import LOSS, Dispatches
    from .pace import Pacer

    dispatches = Dispatches(observer)
    pacer = Pacer(dispatches)
    observer.on_import(
        "jax._src.distributed", lambda module: _wrap(observer, module, pacer), _NO_ARGUMENTS
    )
    observer.on_import("jax._src.interpreters.pxla", dispatches.watch, LOSS, blinds=True)
    observer.probes.append((dispatches.progress, dispatches.operations))
    observer._hide_from_coverage(__name__.rpartition(".")[0])
    observer.compilers += [
        "jax/_src/compiler.py",
        "jax/_src/interpreters/mlir.py",
        "jax/_src/interpreters/partial_eval.py",
    ]


def _wrap(observer: Observer, module: Any, pacer: Pacer) -> None:
    import inspect

    observer.imported("jax")
    original = module.initialize
    parameters = list(inspect.signature(original).parameters)
    if missing := _NEEDED_ARGUMENTS - set(parameters):
        raise TypeError(f"initialize takes no {min(missing)}")
    gloo = _Gloo(observer)

    @functools.wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        if "LAUNCH_JAX" not in os.environ or len(args) > len(parameters):
            return original(*args, **kwargs)
        job = json.loads(os.environ["LAUNCH_JAX"])
        given = {k: v for k, v in dict(zip(parameters, args), **kwargs).items() if v is not None}
        # JAX's own detection gives every local rank one id under Slurm, and may ask the cloud.
        ours = {**job["arguments"], "cluster_detection_method": "deactivate"}
        address = os.environ.get("JAX_COORDINATOR_ADDRESS", ours["coordinator_address"])
        if given.get("coordinator_address", address) == ours["coordinator_address"]:
            if "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ:
                ours["coordinator_bind_address"] = address
        ours["coordinator_address"] = address
        for name, key in _NEWER_ARGUMENTS.items():
            if key in job["changed"] and name not in parameters:
                observer.notice(f"{key} has no effect on JAX itself, which is too old for it")
        arguments = {name: value for name, value in ours.items() if name in parameters} | given
        gloo.watch(os.environ.get("GLOO_SOCKET_IFNAME") or job["interface"])
        on_term = signal.getsignal(signal.SIGTERM)
        observer.join()
        members = f"0-{arguments['num_processes'] - 1}"
        call = observer.begin("jax.distributed.initialize", "init", members, 1)
        try:
            _await_coordinator(arguments)
            result = original(**arguments)
        except BaseException as error:
            observer.end(call, error)
            raise
        observer.end(call)
        observer.joined, observer._sampler.pacer = True, pacer
        atexit.register(before_exit)  # ahead of JAX's own handler, which discards the devices
        if not job["swallow_sigterm"] and on_term is not None:
            with contextlib.suppress(ValueError):  # off the main thread
                signal.signal(signal.SIGTERM, on_term)
        return result

    def before_exit() -> None:
        observer.has_finished = not observer.failed
        observer.report()
        with observer.relying(_SLOW_EXIT):
            if not observer.failed and module.global_state.client is not None:
                gloo.finish_dispatched_work()

    module.initialize = initialize
    with observer.relying(_SLOW_EXIT):
        _wrap_shutdown(observer, module.State, gloo)


def _wrap_shutdown(observer: Observer, state_type: Any, gloo: _Gloo) -> None:
    shutdown = state_type.shutdown

    def leave(state: Any) -> None:
        observer.leave()
        observer.report()
        if observer.failed:
            # The exit barrier would hold us until peers that wait for us have come to it.
            _keep_for_good([state.client, state.service, state.preemption_sync_manager])
            state.client = state.service = state.preemption_sync_manager = None
        else:
            with observer.swallow(Exception):
                gloo.hang_up()

    @functools.wraps(shutdown)
    def leave_and_shut_down(state: Any, *args: Any, **kwargs: Any) -> Any:
        with observer.relying(_SLOW_EXIT):
            if state.client is not None:
                leave(state)
        return shutdown(state, *args, **kwargs)

    state_type.shutdown = leave_and_shut_down


def _keep_for_good(objects: list[object]) -> None:
    """Their destructors wait for the other processes too, even as Python exits."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def _await_coordinator(arguments: dict[str, Any]) -> None:
    """A client that knocks too early is made to wait a second before it tries again."""
    import socket
    import time

    host, _, port = arguments["coordinator_address"].rpartition(":")
    deadline = time.monotonic() + 5
    while arguments["process_id"] and port.isdecimal() and time.monotonic() < deadline:
        with (
            contextlib.suppress(OSError),
            socket.create_connection((host.strip("[]"), int(port)), 1),
        ):
            return
        time.sleep(0.01)


class _Gloo:
    """The connections behind JAX's CPU collectives."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.pollers: set[str] = set()
        self.finished = False

    def watch(self, interface: str) -> None:
        library: Any = sys.modules.get("jaxlib._jax") or sys.modules.get("jaxlib.xla_extension")
        try:
            make = library.make_gloo_tcp_collectives
        except AttributeError as error:
            if os.environ.get("JAX_CPU_COLLECTIVES_IMPLEMENTATION") == "gloo":
                self.observer.lose(_ANY_INTERFACE, error)
            return

        def make_collectives(*args: Any, **kwargs: Any) -> Any:
            # Left alone, it listens where the host name resolves to, which may be out of reach.
            chosen = {"interface": interface} if interface and len(args) < 2 else {}
            before = _pollers()
            collectives = make(*args, **chosen | kwargs)
            self.pollers |= _pollers() - before
            return collectives

        library.make_gloo_tcp_collectives = make_collectives

    def finish_dispatched_work(self) -> None:
        """A collective whose result nobody awaited may still be running."""
        with self.observer.swallow(Exception):
            jax, numpy = sys.modules["jax"], sys.modules["numpy"]
            if self.pollers and sys.modules["jax._src.xla_bridge"].backends_are_initialized():
                for device in jax.local_devices(backend="cpu"):
                    # Large enough to queue behind the rest, where a trivial one would run inline.
                    square = jax.device_put(numpy.ones((128, 128), "float32"), device)
                    (square @ square).block_until_ready()
                self.finished = True

    def hang_up(self) -> None:
        """Close them, as a torch rank's exit would. A peer that still needs this process then
        fails at once, rather than when the exit barrier times out; any other never notices."""
        import socket

        self.finish_dispatched_work()
        if self.finished:
            for poller in self.pollers:
                with open(f"/proc/self/fdinfo/{poller}") as info:
                    watched = [int(line.split()[1]) for line in info if line.startswith("tfd:")]
                for fd in watched:
                    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as sock:
                        sock.getpeername()  # skips the listener
                        sock.shutdown(socket.SHUT_WR)


def _pollers() -> set[str]:
    """gloo keeps all its sockets in one epoll set, which is how we know them from the script's."""
    found = set()
    if sys.platform == "linux":
        for fd in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if "eventpoll" in os.readlink(f"/proc/self/fd/{fd}"):
                    found.add(fd)
    return found
