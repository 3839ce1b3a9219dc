"""The process in which all tools run: async ones on its event loop, and plain ones in a thread each."""

import asyncio
import contextlib
import contextvars
import inspect
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

import psutil

from archspan.children import forks_end_here, parent_connection
from archspan.errors import UserError
from archspan.rollout.activity import TRACKED, Activity, DaemonThreads, Ended, activity_of, track_processes
from archspan.rollout.tool_definitions import Tool, ToolResult, load_tools
from archspan.types import JsonObject

CHECKS, CHECK_S = 6, 0.25  # how often, and how far apart, an ended call is checked for signs of life


class Server:
    def __init__(self, parent: Connection, tools: dict[str, Tool], loop: asyncio.AbstractEventLoop) -> None:
        self.parent, self.tools, self.loop = parent, tools, loop
        self.threads, self.sending = DaemonThreads(), threading.Lock()
        self.calls: dict[int, tuple[Activity, Future[ToolResult]]] = {}
        self.first_children = {child.pid for child in psutil.Process().children()}

    def read(self) -> None:
        """In a thread of its own, so that it goes on while a tool blocks the event loop."""
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                kind, number, request = self.parent.recv()
                if kind == "start":
                    contextvars.Context().run(self._start, number, *request)
                else:
                    self.threads.submit(self._end, number)

    def _send(self, kind: str, number: int, value: object) -> None:
        with self.sending:
            self.parent.send((kind, number, value))

    def _start(self, number: int, name: str, arguments: JsonObject, options: JsonObject) -> None:
        tool, activity = self.tools[name], Activity()
        activity.adopt()

        def call_plain() -> Any:
            with self._running(number):
                return tool(arguments, options)

        async def call_async() -> Any:
            with self._running(number):
                return await tool(arguments, options)  # type: ignore[misc]

        if inspect.iscoroutinefunction(tool):
            future = asyncio.run_coroutine_threadsafe(call_async(), self.loop)
        else:
            future = self.threads.submit(call_plain)
        self.calls[number] = activity, future
        future.add_done_callback(lambda _: self._answer(number))

    @contextlib.contextmanager
    def _running(self, number: int) -> Iterator[None]:
        self._send("started", number, True)
        try:
            with forks_end_here():
                yield
        except (SystemExit, KeyboardInterrupt) as error:  # these would stop the event loop
            raise RuntimeError(repr(error)) from None

    def _answer(self, number: int) -> None:
        activity, future = self.calls.pop(number)
        if activity.is_ended:
            return
        try:
            result = future.result()
        except BaseException as error:
            result = ToolResult.of_error(error)
        self._send("answer", number, result)

    def _end(self, number: int) -> None:
        call = self.calls.get(number)
        self._send("ended", number, call is None or self._stop(*call))

    def _stop(self, activity: Activity, future: Future[ToolResult]) -> bool:
        """Whether nothing of the call is left running."""
        with self.sending:  # an exception must not cut a message short
            activity.end()
        future.cancel()
        for _ in range(CHECKS):
            spent = _cpu_seconds(activity)
            time.sleep(CHECK_S)
            if self._on_loop() is activity:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
            elif _cpu_seconds(activity) == spent and not self._has_untracked_children():
                return True
        return False

    def _on_loop(self) -> Activity | None:
        task = asyncio.current_task(self.loop)
        return activity_of(task) if task else None

    def interrupt(self, *_: object) -> None:
        """A signal's handler, which gets an async tool out of code that never awaits."""
        activity = self._on_loop()
        if activity and activity.is_ended:
            raise Ended

    def _has_untracked_children(self) -> bool:
        """Those of os.system, os.fork and multiprocessing cannot be told apart by call."""
        tracked = self.first_children | {process.pid for process in TRACKED}
        return any(child.pid not in tracked for child in psutil.Process().children())


def _cpu_seconds(activity: Activity) -> float:
    ids = {thread.native_id for thread in activity.threads}
    return sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id in ids)


def serve(parent: Connection) -> None:
    sys.path[:], specs = parent.recv()
    track_processes()
    loop = asyncio.new_event_loop()
    loop.set_default_executor(DaemonThreads())
    asyncio.set_event_loop(loop)
    try:
        with forks_end_here():
            schemas, tools = load_tools(specs)
    except UserError as error:
        parent.send(error)
        return
    parent.send(schemas)
    server = Server(parent, tools, loop)
    signal.signal(signal.SIGUSR1, server.interrupt)
    threading.Thread(target=server.read, daemon=True).start()
    loop.run_forever()


if __name__ == "__main__":
    serve(parent_connection())
