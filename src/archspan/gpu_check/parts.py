"""Runs each part in a process of its own, since one bad kernel leaves a CUDA context useless, or hangs it."""

import importlib
import multiprocessing
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection

from archspan.gpu_check.report import Result, failure
from archspan.ops import forms
from archspan.quiet import silence_libraries


def attempt(name: str, check: Callable[[], Result]) -> Result:
    """The check's result, or its error, with the fast forms that were chosen meanwhile."""
    earlier = list(forms.choices)
    try:
        result = check()
    except Exception as error:
        result = failure(name, error)
    choices = [choice for choice in forms.choices if not any(choice is other for other in earlier)]
    gave_way = list(dict.fromkeys(line for choice in choices for line in choice.failures))
    return replace(
        result,
        status="gave way" if gave_way and result.status == "ok" else result.status,
        chosen={choice.operation: choice.form for choice in choices},
        gave_way=gave_way,
    )


def results_here(module: str, small: bool) -> Iterator[Result]:
    """A part is a module whose `checks(small)` gives functions by name, each of which gives a result."""
    try:
        checks = importlib.import_module(module).checks(small)
    except Exception as error:
        yield failure("start", error)
        return
    for name, check in checks.items():
        yield attempt(name, check)


def _send_results(module: str, small: bool, connection: Connection) -> None:
    silence_libraries()
    for result in results_here(module, small):
        connection.send(result)
    connection.send(None)


def results_apart(module: str, small: bool, limit_s: float) -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_send_results, args=(module, small, theirs))
    process.start()
    theirs.close()
    deadline = time.monotonic() + limit_s
    try:
        while ours.poll(max(0, deadline - time.monotonic())):
            if (result := ours.recv()) is None:
                process.join(5)
                return
            yield result
        yield Result("the rest", "FAILED", f"not done in {limit_s:.0f} s")
    except EOFError:
        process.join(5)
        yield Result("the rest", "FAILED", f"its process ended with status {process.exitcode}")
    finally:
        process.kill()
        process.join()
        ours.close()
