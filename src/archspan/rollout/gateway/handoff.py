"""Takes a request from the server's thread to the agents' event loop, unless its own agent is blocking that."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from archspan.rollout.activity import activity_of
from archspan.rollout.gateway.query import Query, Refusal, unknown_key
from archspan.rollout.gateway.session import Session

PATIENCE_S = 1.0
SHORT_PATIENCE_S = 0.05  # while one agent after another turns out to block
IDLE_SHARE = 0.05  # of a core: a thread that uses less is waiting, and not computing
BLOCKED = (
    "The agent is blocking its event loop while it waits for this request, which needs that loop. Use the async "
    "client (or asyncio's subprocesses), wrap the call in asyncio.to_thread, or make the agent a plain `def`."
)


class Handoff:
    def __init__(self) -> None:
        self.patience_s = PATIENCE_S

    async def call[T](self, session: Session, method: Callable[[Query], Awaitable[T]], query: Query) -> T:
        # The loop starts it or this thread cancels it, but never both.
        ticket: Future[None] = Future()

        async def run() -> T:
            if not ticket.set_running_or_notify_cancel():
                raise asyncio.CancelledError
            self.patience_s = PATIENCE_S
            return await method(query)

        result = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), session.history.loop))
        try:
            while not ticket.running() and not result.done():
                if await self._is_blocked_by_agent(session, result) and ticket.cancel():
                    self.patience_s = SHORT_PATIENCE_S
                    raise Refusal(BLOCKED)
            await asyncio.wait([result])
            if result.cancelled():
                raise unknown_key()
            return result.result()
        finally:
            ticket.cancel()
            result.cancel()

    async def _is_blocked_by_agent[T](self, session: Session, result: asyncio.Future[T]) -> bool:
        """Watches for a moment whether the loop stays in one of this episode's tasks, without computing."""
        history, patience_s = session.history, self.patience_s
        if sys.platform == "linux":
            clock = time.pthread_getcpuclockid(history.thread_id)
        else:  # macOS has no clock for another thread
            clock = time.CLOCK_PROCESS_CPUTIME_ID
        task, cpu_s = asyncio.current_task(history.loop), time.clock_gettime(clock)
        await asyncio.wait([result], timeout=patience_s)
        return (
            task is not None
            and task is asyncio.current_task(history.loop)
            and activity_of(task) is session.activity
            and time.clock_gettime(clock) - cpu_s < IDLE_SHARE * patience_s
        )
