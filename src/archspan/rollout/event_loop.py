"""The event loop on which agents run, in a thread of its own."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future

from archspan.rollout.activity import DaemonThreads

WIND_DOWN_S = 2
HEARTBEAT_S = 0.25


class EventLoop:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(DaemonThreads())
        self._beat()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()

    def _beat(self) -> None:
        self.last_beat = time.monotonic()
        self.loop.call_later(HEARTBEAT_S, self._beat)

    @property
    def blocked_s(self) -> float:
        """For how long some agent has kept the others from running."""
        return max(0.0, time.monotonic() - self.last_beat - HEARTBEAT_S)

    def start[T](self, coroutine: Coroutine[object, object, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def close(self, clean_up: Callable[[], Awaitable[None]] | None = None) -> None:
        """`clean_up` runs on the loop once all tasks have ended."""

        async def wind_down() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            if clean_up:
                await clean_up()
            self.loop.stop()

        self.start(wind_down())
        self.thread.join(WIND_DOWN_S)  # so that cancelled agents end what they started
