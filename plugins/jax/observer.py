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


def install(observer: Observer) -> None:
    observer.on_import("jax._src.distributed", lambda module: _wrap(observer, module))


def _wrap(observer: Observer, module: Any) -> None:
    import inspect

    original, shutdown = module.initialize, module.State.shutdown
    parameters = list(inspect.signature(original).parameters)
    abandoned: list[object] = []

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
        arguments = {name: value for name, value in ours.items() if name in parameters} | given
        _choose_interface(module, os.environ.get("GLOO_SOCKET_IFNAME") or job["interface"])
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
        observer.joined = True
        if not job["swallow_sigterm"] and on_term is not None:
            with contextlib.suppress(ValueError):  # off the main thread
                signal.signal(signal.SIGTERM, on_term)
        return result

    @functools.wraps(shutdown)
    def leave(state: Any) -> None:
        if state.client is not None:
            observer.leave()
            observer.report()
            if observer.failed:
                # The exit barrier would hold us until peers that wait for us have come to it.
                abandoned.extend([state.client, state.service, state.preemption_sync_manager])
                state.client = state.service = state.preemption_sync_manager = None
                atexit._run_exitfuncs  # placeholder
        shutdown(state)

    module.initialize, module.State.shutdown = initialize, leave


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


def _choose_interface(module: Any, interface: str) -> None:
    """JAX's gloo listens on whatever the host name resolves to, which other nodes may not reach."""
    library = sys.modules["jaxlib._jax"] if "jaxlib._jax" in sys.modules else None
    make = getattr(library, "make_gloo_tcp_collectives", None)
    if make and interface:
        library.make_gloo_tcp_collectives = functools.partial(make, interface=interface)  # type: ignore[union-attr]
