"""Users' plain functions, which run in a thread each so that they may block."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from functools import partial
from typing import Any


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def call_either(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_async(function):
        return await function(*args, **kwargs)
    return await _awaited(await asyncio.to_thread(function, *args, **kwargs))


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


class Blocking:
    """An object of the event loop's, for a thread. Each use of it runs on the loop, and needs no `await`."""

    def __init__(self, target: object) -> None:
        vars(self).update(_target=target, _loop=asyncio.get_running_loop(), _thread=threading.get_ident())

    def __getattr__(self, name: str) -> Any:
        value = self._on_loop(getattr, self._target, name)
        return partial(self._on_loop, value) if inspect.ismethod(value) else value

    def __setattr__(self, name: str, value: object) -> None:
        self._on_loop(setattr, self._target, name, value)

    def _on_loop(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A lambda may have passed this object on to an async function.
        if threading.get_ident() == self._thread:
            return function(*args, **kwargs)

        async def call() -> Any:
            return await _awaited(function(*args, **kwargs))

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()
