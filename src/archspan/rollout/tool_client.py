"""Calls tools in their process, and replaces it if it dies or a call in it cannot be ended."""

import asyncio
import contextlib
import itertools
import math
import pickle
import queue
import sys
import threading
import time
from concurrent.futures import Future, wait
from typing import Any

from archspan.children import POLL_S, Service
from archspan.errors import UserError
from archspan.rollout.tool_definitions import ToolResult
from archspan.types import JsonObject

LOAD_TIMEOUT_S = 300
END_TIMEOUT_S = 4  # for the process to say that it has ended a call


class _Call:
    def __init__(self, number: int) -> None:
        self.number = number
        self.started: Future[bool] = Future()  # False if the process went away first
        self.answer: Future[ToolResult] = Future()
        for future in (self.started, self.answer):
            future.set_running_or_notify_cancel()  # so that only the reading thread completes them


class _Process:
    def __init__(self, specs: list[str]) -> None:
        self.child = Service("archspan.rollout.tool_process")
        self.schemas: Future[list[JsonObject]] = Future()
        self.takes_calls = True
        self.calls: dict[int, _Call] = {}  # those that an episode is waiting for
        self.verdicts: dict[int, Future[bool]] = {}  # whether a call could be ended
        self.lock = threading.Lock()
        # A stuck process does not read, and writing to it must not block the event loop.
        self.outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.outbox.put(pickle.dumps((sys.path, specs)))
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, daemon=True).start()

    def start(self, call: _Call, request: tuple[Any, ...]) -> None:
        message = pickle.dumps(("start", call.number, request))
        with self.lock:
            if self.takes_calls:
                self.calls[call.number] = call
                self.outbox.put(message)
            else:
                call.started.set_result(False)

    def finish(self, call: _Call) -> None:
        with self.lock:
            is_ours = self.calls.pop(call.number, None) is not None
        if is_ours and not call.answer.done():
            threading.Thread(target=self._end, args=(call.number,), daemon=True).start()

    def _end(self, number: int) -> None:
        verdict = self.verdicts[number] = Future()
        self.outbox.put(pickle.dumps(("end", number, None)))
        if wait([verdict], END_TIMEOUT_S).done and verdict.result():
            return
        self.takes_calls = False
        while any(call.started.done() for call in list(self.calls.values())):  # each has its own timeout
            time.sleep(POLL_S)
        self.child.end()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while message := self.outbox.get():
                self.child.connection.send_bytes(message)

    def _read(self) -> None:
        try:
            loaded = self.child.receive(LOAD_TIMEOUT_S)
            if isinstance(loaded, UserError):
                self.schemas.set_exception(loaded)
                return
            self.schemas.set_result(loaded)
            while True:
                self._deliver(*self.child.receive(math.inf))
        except (OSError, EOFError):
            if not self.schemas.done():
                self.schemas.set_exception(
                    UserError("rollout.tools: their process died or hung as they loaded.")
                )
        finally:
            self._fail_calls()
            self.child.end()
            self.outbox.put(b"")

    def _deliver(self, kind: str, number: int, value: Any) -> None:
        if kind == "ended":
            self.verdicts.pop(number).set_result(value)
        elif call := self.calls.get(number):
            (call.started if kind == "started" else call.answer).set_result(value)

    def _fail_calls(self) -> None:
        with self.lock:
            self.takes_calls = False
            calls, self.calls = self.calls, {}
        for call in calls.values():
            if not call.started.done():
                call.started.set_result(False)
            elif not call.answer.done():
                call.answer.set_result(ToolResult("Error: the tool's process died."))


class ToolClient:
    def __init__(self, specs: list[str], timeout_s: float) -> None:
        self.specs, self.timeout_s = specs, timeout_s
        self.numbers = itertools.count()
        self.processes = [_Process(specs)] if specs else []  # the last takes new calls
        self.is_closed = False
        try:
            self.schemas = self.processes[-1].schemas.result() if specs else []
        except BaseException:
            self.close()
            raise

    async def call(self, name: str, arguments: JsonObject, task: JsonObject) -> ToolResult:
        """Its time runs from when it starts. If a stuck process never started it, the next one does."""
        options = (task["extra_info"].get("tools_kwargs") or {}).get(name) or {}
        while True:
            process, call = self._current_process(), _Call(next(self.numbers))
            process.start(call, (name, arguments, options))
            try:
                if await asyncio.wrap_future(call.started):
                    async with asyncio.timeout(self.timeout_s):
                        return await asyncio.wrap_future(call.answer)
            finally:
                process.finish(call)
            process.schemas.result()  # raises if the tools no longer load

    def _current_process(self) -> _Process:
        if self.is_closed:
            raise RuntimeError("the tools are closed")
        if not self.processes[-1].takes_calls:
            print(
                "The tools' process died, or a call in it could not be ended. A new one loads the tools again, "
                "without what they kept in memory.",
                file=sys.stderr,
            )
            running = [process for process in self.processes if process.child.poll() is None]
            self.processes = [*running, _Process(self.specs)]
        return self.processes[-1]

    def close(self) -> None:
        self.is_closed = True
        for process in self.processes:
            process.child.end()
