"""Typed calls to a group of ranks. A lone rank runs in this process, so breakpoints work."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Concatenate, NamedTuple, Protocol

import torch

from archspan.errors import RunError

MODEL_TOO_LARGE = (
    "Raise parallel.tp, pp or ep, or set engine.optimizer_on=host or model.lora.rank. "
    "`--dry-run` estimates what is needed."
)


class RankLost(RunError):
    """A rank died or went silent. The run can go on from a checkpoint, with new ranks."""


class Place(NamedTuple):
    node: str
    address: str
    gpus: list[str]


@contextmanager
def explaining_memory(activity: str, advice: str = MODEL_TOO_LARGE) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise RunError(f"Out of memory in {activity}. {advice}\n{error}") from error
        raise


class Call[T, R]:
    """A method of `T` with its arguments, ready to be sent to a rank: `Call(Worker.load, folder)`."""

    def __init__[**P](
        self, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self.method: Callable[..., R] = method
        self.args, self.kwargs = args, kwargs

    def run(self, target: T) -> R:
        with explaining_memory(self.method.__name__):
            return self.method(target, *self.args, **self.kwargs)


class Executor(Protocol):
    """The processes of one torch.distributed world. Each holds one object, whose type `Ranks` knows."""

    size: int
    places: list[Place]  # of each rank
    broken: bool  # after a failure, some ranks may be stuck in a collective

    def build(self, factory: Callable[[], object]) -> None: ...

    def run[T, R](self, calls: Sequence[Call[T, R]], collective: bool) -> list[R]: ...

    def repeat[T, R](
        self, call: Call[T, R], again: Callable[[R], bool], together: int
    ) -> Iterator[tuple[int, R]]: ...


class Ranks[T]:
    """A `T` on each of an executor's ranks. It replaces whatever they held."""

    def __init__[**P](
        self, executor: Executor, factory: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self.executor = executor
        executor.build(partial(factory, *args, **kwargs))

    def call[**P, R](
        self, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """The same call on every rank. Gives each rank's result."""
        return self.call_each([Call(method, *args, **kwargs)] * self.executor.size)

    def call_each[R](self, calls: Sequence[Call[T, R]], collective: bool = True) -> list[R]:
        """A call for each rank, from the first on. In a `collective` one rank's failure leaves the others stuck."""
        return self.executor.run(calls, collective)

    def call_first[**P, R](
        self, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """On the first rank alone."""
        return self.call_each([Call(method, *args, **kwargs)], collective=False)[0]

    def repeat[R](
        self, method: Callable[[T], R], again: Callable[[R], bool], together: int
    ) -> Iterator[tuple[int, R]]:
        """Call each run of `together` ranks at its own pace, while `again` says so of its last result.

        Yields ranks and their results.
        """
        return self.executor.repeat(Call(method), again, together)


class InProcess:
    size, broken = 1, False

    def __init__(self) -> None:
        gpus = []
        if torch.cuda.is_available():
            gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[:1]
        self.places = [Place("", "127.0.0.1", gpus)]
        self.target: Any = None  # of any type, which `Ranks` keeps track of

    def build(self, factory: Callable[[], object]) -> None:
        with explaining_memory("start-up"):
            self.target = factory()

    def run[T, R](self, calls: Sequence[Call[T, R]], collective: bool) -> list[R]:
        return [call.run(self.target) for call in calls]

    def repeat[T, R](
        self, call: Call[T, R], again: Callable[[R], bool], together: int
    ) -> Iterator[tuple[int, R]]:
        while True:
            result = call.run(self.target)
            yield 0, result
            if not again(result):
                return

    def close(self) -> None:
        self.target = None
