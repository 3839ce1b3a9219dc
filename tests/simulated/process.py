"""Runs functions in a long-lived process with the device installed, since installing cannot be undone."""

import atexit
import functools
import importlib
import io
import os
import pickle
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from simulated import ledger, ranks
from simulated.device import install
from simulated.inductor import eager_regions

_processes: dict[bool, "_Process"] = {}  # by whether they are dry
_is_server = False


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in the simulated process."""


class _Process:
    def __init__(self, dry: bool) -> None:
        ours, theirs = socket.socketpair()
        program = f"from simulated.process import serve; serve({theirs.fileno()}, {dry})"
        path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, sys.path)])
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", "-c", program],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": path},
            )
        self.connection = Connection(ours.detach())
        atexit.register(self.close)

    def close(self) -> None:
        self.connection.close()
        try:
            self.process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            self.process.kill()


def run(function: Callable[..., Any], *arguments: Any, dry: bool = False, eager: bool = False) -> Any:
    """Call an importable function on the device. CUDA tensors in its result come back on the CPU."""
    request = pickle.dumps((function, arguments, eager, Path.cwd()))
    if dry not in _processes:
        _processes[dry] = _Process(dry)
    server = _processes[dry]
    try:
        server.connection.send_bytes(request)
        answer = server.connection.recv_bytes()
    except BaseException as error:  # after an interruption too, its answer would go to the next caller
        _processes.pop(dry).close()
        if isinstance(error, EOFError | ConnectionError):
            raise RuntimeError(f"The simulated process ended with status {server.process.poll()}.") from None
        raise
    result, failure, trace = pickle.loads(answer)
    if failure is not None:
        raise failure from RemoteTraceback(f"\n{trace}")
    return result


def run_on_ranks(
    layout: Any, function: Callable[..., Any], *arguments: Any, eager: bool = False
) -> list[Any]:
    """Call an importable function on every rank of a layout, each with a simulated device of its own."""
    if _is_server:
        return ranks.run(layout, function, *arguments)
    return run(ranks.run, layout, function, *arguments, eager=eager)


def on_device(test: Callable[..., Any] | None = None, *, dry: bool = False, eager: bool = False) -> Any:
    """Decorates a module's test so that its body runs on the device. Its fixtures are pickled."""
    if test is None:
        return functools.partial(on_device, dry=dry, eager=eager)

    @functools.wraps(test)
    def remote(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return run(_call_undecorated, test.__module__, test.__name__, args, kwargs, dry=dry, eager=eager)

    remote.undecorated = test
    return remote


def _call_undecorated(module: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(importlib.import_module(module), name).undecorated(*args, **kwargs)


class _HostPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _answer(request: bytes) -> bytes:
    try:
        function, arguments, eager, folder = pickle.loads(request)
        os.chdir(folder)
        with eager_regions(eager), ranks.pooled_actors():
            result = function(*arguments)
        ledger.reset()
        buffer = io.BytesIO()
        _HostPickler(buffer).dump((result, None, None))
        return buffer.getvalue()
    except BaseException as error:  # pytest's own failures are not Exceptions
        ledger.reset()
        return pickle.dumps((None, _portable(error), traceback.format_exc()))


def _portable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def serve(descriptor: int, dry: bool) -> None:
    global _is_server
    _is_server = True
    install(dry)
    connection = Connection(descriptor)
    try:
        while True:
            connection.send_bytes(_answer(connection.recv_bytes()))
    except (EOFError, ConnectionError):
        ranks.close_pool()
        os._exit(0)  # tearing down torch takes a second
