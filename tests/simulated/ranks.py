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
from archspan.workers.launcher import Launcher
from archspan.workers.ray_rank import Rank
from archspan.workers.ray_session import RaySession
from simulated import inductor
from simulated.device import install


class SimulatedRank(Rank):
    def __init__(self) -> None:
        install()
        super().__init__()

    def set_eager(self, eager: bool) -> None:
        inductor.set_eager(eager)


@contextmanager
def simulated_actors() -> Iterator[None]:
    """Ranks that start on Ray in this context each find a GPU."""
    real_init, real_start = RaySession.__init__, Launcher.start

    def init(session: RaySession, cluster: Any, devices: int) -> None:
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        os.environ["PYTHONPATH"] = path  # so that the actors can import this package
        with mock.patch("torch.cuda.device_count", lambda: devices):
            real_init(session, cluster, devices)

    def start(launcher: Launcher, *arguments: Any, **options: Any) -> Any:
        executor: Any = real_start(launcher, *arguments, **options)
        if launcher.ray:
            import ray

            ray.get([actor.set_eager.remote(inductor.is_eager) for actor in executor.actors])
        return executor

    with (
        mock.patch.object(ray_executor, "Rank", SimulatedRank),
        mock.patch.object(RaySession, "__init__", init),
        mock.patch.object(Launcher, "start", start),
    ):
        yield


@cache
def _pool() -> Any:
    from support import RankPool

    return RankPool()


@contextmanager
def pooled_actors() -> Iterator[None]:
    """Jobs in this context get simulated ranks, which are kept for the next job."""
    with simulated_actors(), _pool().lending():
        yield


def run(layout: Any, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    assert torch.cuda.is_available(), "The controller must be on the simulated device too."
    with simulated_actors():
        return _pool().run(layout, function, *arguments)


def close_pool() -> None:
    if _pool.cache_info().currsize:
        _pool().close()
