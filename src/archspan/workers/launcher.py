"""Starts groups of ranks, in this process or on Ray, and ends them all together."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

import torch

from archspan.config.layout import Layout
from archspan.config.schema import ClusterConfig
from archspan.errors import UserError
from archspan.workers.executor import Executor, InProcess, Place
from archspan.workers.ray_executor import RayExecutor
from archspan.workers.ray_session import RaySession


class Launcher:
    def __init__(
        self, cluster: ClusterConfig, timeout_s: float, devices: int, needs_ray: bool = False
    ) -> None:
        """`devices` is how many the groups will reserve in all."""
        self.timeout_s, self.stack = timeout_s, ExitStack()
        self.ray: RaySession | None = None
        if needs_ray or devices > 1 or not _runs_here(cluster):
            self.ray = RaySession(cluster, devices)
            self.stack.callback(self.ray.close)

    def start(
        self, layout: Layout, name: str | None = None, beside: Sequence[Place] | None = None
    ) -> Executor:
        """The ranks get devices of their own, or else share those at `beside`, which has a place for each."""
        if self.ray:
            return RayExecutor(self.ray, layout, self.timeout_s, name, beside)
        executor = InProcess()
        self.stack.callback(executor.close)
        return executor

    def close(self) -> None:
        self.stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _runs_here(cluster: ClusterConfig) -> bool:
    """Whether this process can be a lone rank."""
    if cluster.address:
        return False
    has_gpu = torch.cuda.is_available()
    if cluster.device == "cuda" and not has_gpu:
        raise UserError("cluster.device is cuda, and torch finds no GPU on this machine.")
    # Once a process has seen its GPUs it cannot hide them, so a CPU rank then needs a new one.
    return not (cluster.device == "cpu" and has_gpu)
