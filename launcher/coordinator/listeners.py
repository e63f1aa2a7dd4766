"""Hand events to plugins, away from the loop that runs the job."""

import asyncio
import copy
import queue
import threading
from collections.abc import Callable
from typing import Any

from launcher.registry import Registry


class Listeners:
    def __init__(self, registry: Registry, complain: Callable[[str], None]) -> None:
        self.loop, self.complain = asyncio.get_running_loop(), complain
        self.queues: list[queue.SimpleQueue[dict[str, Any] | None]] = []
        self.threads = []
        for hook in registry.manager.hook.launch_event.get_hookimpls():
            self.queues.append(queue.SimpleQueue())
            thread = threading.Thread(
                target=self._deliver, args=(hook, self.queues[-1]), daemon=True
            )
            self.threads.append(thread)
            thread.start()

    def _deliver(self, hook: Any, events: "queue.SimpleQueue[dict[str, Any] | None]") -> None:
        complained = False
        while event := events.get():
            try:
                hook.function(*[event] * len(hook.argnames))
            except BaseException as error:
                if not complained and not self.loop.is_closed():
                    problem = f"the plugin {hook.plugin_name}'s listener raised {error!r}"
                    self.loop.call_soon_threadsafe(self.complain, f"{problem}; the job goes on")
                complained = True

    def hear(self, event: dict[str, Any]) -> None:
        for events in self.queues:
            events.put(copy.deepcopy(event))

    async def close(self) -> None:
        for events in self.queues:
            events.put(None)
        for _ in range(500):
            if not any(thread.is_alive() for thread in self.threads):
                break
            await asyncio.sleep(0.01)
