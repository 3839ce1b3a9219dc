"""Several ranks on simulated devices: the product's own Ray executor, with the device installed in each actor.

Every rank calls its device `cuda:0`.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from archspan.workers import ray_executor
from archspan.workers.ray_rank import Rank
from simulated import inductor
from simulated.device import install


class SimulatedRank(Rank):
    def __init__(self) -> None:
        install()
        super().__init__()

    def set_eager(self, eager: bool) -> None:
        inductor.set_eager(eager)


def _share_eager_switch(executor: Any) -> None:
    executor.ray.get([actor.set_eager.remote(inductor.is_eager) for actor in executor.actors])


@contextmanager
def simulated_actors() -> Iterator[None]:
    """A RayExecutor that starts in this context finds a GPU for each rank."""
    real_init = ray_executor.RayExecutor.__init__

    def init(executor: Any, size: int, *arguments: Any, **options: Any) -> None:
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        os.environ["PYTHONPATH"] = path  # so that the actors can import this package
        with mock.patch("torch.cuda.device_count", lambda: size):
            real_init(executor, size, *arguments, **options)
        _share_eager_switch(executor)

    with (
        mock.patch.object(ray_executor, "Rank", SimulatedRank),
        mock.patch.object(ray_executor.RayExecutor, "__init__", init),
    ):
        yield


@cache
def _pool() -> Any:
    from support import RankPool

    return RankPool()


def _start_pooled(size: int, *arguments: Any) -> Any:
    with simulated_actors():
        executor = _pool().start_ranks(size, *arguments)
    if size > 1:
        _share_eager_switch(executor)
    return executor


@contextmanager
def pooled_actors() -> Iterator[None]:
    """Jobs in this context get simulated ranks, which are kept for the next job."""
    with (
        mock.patch("archspan.workers.group.start_ranks", _start_pooled),
        mock.patch("archspan.verify.start_ranks", _start_pooled),
    ):
        yield


def run(layout: Any, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    assert torch.cuda.is_available(), "The controller must be on the simulated device too."
    _start_pooled(layout.ranks)
    return _pool().run(layout, function, *arguments)


def close_pool() -> None:
    if _pool.cache_info().currsize:
        _pool().close()
