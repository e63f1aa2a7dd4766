"""Hand events to plugins, away from the loop that runs the job."""

import asyncio
import copy
import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from launcher.errors import NO_MORE_PROCESSES, LaunchError
from launcher.model.schema import Config
from launcher.registry import Registry

Event = dict[str, Any]
_PATIENCE = 5


def _call(hook: Any, event: Event) -> None:
    hook.function(*[event] * len(hook.argnames))


class Listeners:
    def __init__(self, registry: Registry, config: Config, complain: Callable[[str], None]) -> None:
        self.loop, self.complain = asyncio.get_running_loop(), complain
        self.queues: list[queue.SimpleQueue[Event | None]] = []
        self.threads: list[threading.Thread] = []
        for hook in registry.manager.hook.launch_event.get_hookimpls():
            self._add(f"the plugin {hook.plugin_name}'s listener", functools.partial(_call, hook))
        for name, listener in registry.listeners.items():
            self._add(f"the listener {name}", functools.partial(listener.hear, config))

    def _add(self, name: str, hear: Callable[[Event], None]) -> None:
        self.queues.append(queue.SimpleQueue())
        arguments = name, hear, self.queues[-1]
        self.threads.append(
            threading.Thread(target=self._deliver, name=name, args=arguments, daemon=True)
        )
        try:
            self.threads[-1].start()
        except RuntimeError:
            raise LaunchError(f"{NO_MORE_PROCESSES}.") from None

    def _deliver(
        self, name: str, hear: Callable[[Event], None], events: "queue.SimpleQueue[Event | None]"
    ) -> None:
        complained = False
        while event := events.get():
            try:
                hear(event)
            except BaseException as error:
                problem = f": {error}" if isinstance(error, LaunchError) else f" raised {error!r}"
                if not complained and not self.loop.is_closed():
                    text = f"{name}{problem}; the job is not affected"
                    self.loop.call_soon_threadsafe(self.complain, text)
                complained = True

    def hear(self, event: dict[str, Any]) -> None:
        for events in self.queues:
            events.put(copy.deepcopy(event))

    async def close(self) -> None:
        """Give the listeners a few seconds for their last events, and name any that need more."""
        for events in self.queues:
            events.put(None)
        deadline = time.monotonic() + _PATIENCE
        for thread in self.threads:
            while thread.is_alive() and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
            if thread.is_alive():
                self.complain(
                    f"{thread.name} was cut off {_PATIENCE} s after the job ended, and may have "
                    "missed its last events; the job is not affected"
                )
        await asyncio.sleep(0)  # for a complaint about the last event
