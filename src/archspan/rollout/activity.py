"""Keeps track of the threads and processes of a tool call or an agent, so that they can be ended with it."""

import asyncio
import contextvars
import ctypes
import functools
import subprocess
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from archspan.children import Child, kill_tree


class Ended(BaseException):
    """Raised in code whose time is up. `except Exception` does not catch it."""


class Activity:
    def __init__(self) -> None:
        self.threads: list[threading.Thread] = []
        self.processes: list[subprocess.Popen[Any]] = []
        self.is_ended = False

    def adopt(self) -> None:
        """What the current task or thread starts from here on belongs to this activity."""
        _CURRENT.set(self)

    def end(self) -> None:
        """A thread that is blocked outside Python gets its exception when that call returns."""
        self.is_ended = True
        for thread in self.threads:
            if thread.is_alive() and thread.ident:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread.ident), ctypes.py_object(Ended)
                )
        for process in self.processes:
            kill_tree(process)


_CURRENT: contextvars.ContextVar[Activity | None] = contextvars.ContextVar("activity", default=None)
TRACKED: weakref.WeakSet[subprocess.Popen[Any]] = weakref.WeakSet()  # the processes of all activities


def current_activity() -> Activity | None:
    return _CURRENT.get()


def activity_of(task: asyncio.Task[Any]) -> Activity | None:
    return task.get_context().get(_CURRENT)


class DaemonThreads(ThreadPoolExecutor):
    """A thread for each job, so that a stuck one delays neither other jobs nor the exit.

    asyncio takes only a ThreadPoolExecutor for `to_thread`.
    """

    def submit[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        answer: Future[T] = Future()
        answer.set_running_or_notify_cancel()

        def run() -> None:
            try:
                answer.set_result(function(*args, **kwargs))
            except BaseException as error:
                if not answer.done():
                    answer.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

        thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
        if activity := _CURRENT.get():
            activity.threads.append(thread)
        thread.start()
        return answer


@functools.cache
def track_processes() -> None:
    """`subprocess` and asyncio start every process through Popen, which has no hook."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_track(process: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> None:
        start(process, *args, **kwargs)
        if (activity := _CURRENT.get()) and not isinstance(process, Child):
            activity.processes.append(process)
            TRACKED.add(process)

    subprocess.Popen.__init__ = start_and_track  # type: ignore[method-assign, assignment]
