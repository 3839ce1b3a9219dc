"""A process that runs reward functions. It answers its parent over a connection.

It gets either plain calls, one at a time, or async ones, side by side. Both run in its main thread, since
graders use signals.
"""

import asyncio
import contextlib
import contextvars
import inspect
import mmap
import os
import pickle
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

from archspan.children import forks_end_here, parent_connection
from archspan.errors import UserError, some
from archspan.rewards.function import Log, Reward
from archspan.rewards.messages import NO_CALL, Answer, Cancel, Order, Setup, shared_number
from archspan.rewards.score import Score

CALL = contextvars.ContextVar("call", default=NO_CALL)


class WatchedLoop(asyncio.SelectorEventLoop):
    """Shows the parent whose code is running, so that it knows which call blocked or ended the process."""

    def __init__(self, running: memoryview) -> None:
        super().__init__()
        self.running = running

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: contextvars.Context | None = None
    ) -> asyncio.Handle:
        return super().call_soon(self._run_watched, callback, args, context=context)

    def _run_watched(self, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        self.running[0] = CALL.get()
        callback(*args)
        self.running[0] = NO_CALL


def _failed(order: Order, error: BaseException) -> Answer:
    frames = error.__traceback__
    while frames and Path(frames.tb_frame.f_code.co_filename).name in ("process.py", "function.py"):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    return Answer(order.number, [Score(None, {}, text)] * order.episodes)


def _answer(reward: Reward, order: Order, runner: asyncio.Runner) -> Answer:
    log = Log(order.episodes)
    try:
        with forks_end_here():
            result = reward.call(pickle.loads(order.arguments), log)
            if inspect.iscoroutine(result):  # from a plain wrapper around an async function
                result = runner.run(result)
        return Answer(order.number, reward.scores(result, log))
    except BaseException as error:
        return _failed(order, error)


async def _answer_async(reward: Reward, order: Order, parent: Connection) -> None:
    log = Log(order.episodes)
    try:
        with forks_end_here():
            pending: Any = reward.call(pickle.loads(order.arguments), log)
            result = await pending
        answer = Answer(order.number, reward.scores(result, log))
    except BaseException as error:
        answer = _failed(order, error)
    parent.send(answer)


def _serve_async(parent: Connection, rewards: list[Reward], first: Order, loop: WatchedLoop) -> None:
    tasks: dict[int, asyncio.Task[None]] = {}

    def obey(order: Order | Cancel) -> None:
        if isinstance(order, Order):
            context = contextvars.copy_context()
            context.run(CALL.set, order.number)
            work = _answer_async(rewards[order.function], order, parent)
            tasks[order.number] = loop.create_task(work, context=context)
            tasks[order.number].add_done_callback(lambda _: tasks.pop(order.number))
        elif order.number in tasks:
            tasks[order.number].cancel()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                loop.call_soon_threadsafe(obey, parent.recv())
        os._exit(0)

    asyncio.set_event_loop(loop)
    obey(first)
    threading.Thread(target=listen, daemon=True).start()
    loop.run_forever()


def _load(setup: Setup) -> list[Reward]:
    with forks_end_here():
        rewards = [Reward(spec, setup.options) for spec in setup.specs]
    used = {name for reward in rewards for name in reward.used_options}
    if unused := [name for name in setup.options if name not in used]:
        raise UserError(f"reward.kwargs has {some(unused)}, which the reward function does not take.")
    return rewards


def serve(parent: Connection) -> None:
    with os.fdopen(recv_handle(parent), "r+b") as file:
        running = shared_number(mmap.mmap(file.fileno(), 0))
    setup: Setup = parent.recv()
    try:
        rewards = _load(setup)
    except UserError as error:
        parent.send(error)
        return
    parent.send([reward.signature for reward in rewards])
    order = parent.recv()
    if rewards[order.function].signature.is_async:
        loop = WatchedLoop(running)
        # asyncio's own has a few threads, for which calls of `to_thread` would queue.
        loop.set_default_executor(ThreadPoolExecutor(2 * setup.concurrency))
        _serve_async(parent, rewards, order, loop)
        return
    with asyncio.Runner() as runner:
        while True:
            parent.send(_answer(rewards[order.function], order, runner))
            order = parent.recv()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(parent_connection())
