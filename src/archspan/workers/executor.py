"""How the controller calls its ranks. One rank runs in this process, so breakpoints work."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch

from archspan.config.schema import ClusterConfig
from archspan.errors import RunError, UserError

MEMORY_ADVICE = {
    "sample": "Lower rollout.cache_gib or rollout.max_new_tokens, or set engine.offload.",
    "forward": "Lower engine.max_tokens_per_microbatch.",
    "update": "Lower engine.max_tokens_per_microbatch, or set engine.recompute=true.",
}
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


class Executor(Protocol):
    size: int
    places: list[Place]  # of each rank
    broken: bool  # after a failure, some ranks may be stuck in a collective

    def build(self, factory: Callable[[], object]) -> None:
        """Make the object whose methods the other calls name, on every rank."""

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]], collective: bool = True) -> list[Any]:
        """With each rank's own arguments. Gives each rank's result. In a `collective` ranks wait for each other."""

    def drain(self, method: str) -> Iterator[tuple[int, Any]]:
        """Call each rank at its own pace until it gives None. Yields ranks and their results."""

    def close(self) -> None: ...


@contextmanager
def explaining_memory(method: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(
            error
        ):
            raise
        advice = MEMORY_ADVICE.get(method, MODEL_TOO_LARGE)
        raise RunError(f"Out of memory in {method}. {advice}\n{error}") from error


class InProcess:
    size, broken = 1, False

    def __init__(self) -> None:
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[:1]
        self.places = [Place("", "127.0.0.1", first if torch.cuda.is_available() else [])]

    def build(self, factory: Callable[[], object]) -> None:
        with explaining_memory("start-up"):
            self.worker = factory()

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]], collective: bool = True) -> list[Any]:
        with explaining_memory(method):
            return [getattr(self.worker, method)(*arguments[0])]

    def drain(self, method: str) -> Iterator[tuple[int, Any]]:
        while (result := self.call(method, [()])[0]) is not None:
            yield 0, result

    def close(self) -> None:
        self.worker = None


def start_ranks(size: int, together: int, cluster: ClusterConfig, timeout_s: float) -> Executor:
    """Each run of `together` ranks is kept on one node."""
    if size == 1 and not cluster.address:
        has_gpu = torch.cuda.is_available()
        if cluster.device == "cuda" and not has_gpu:
            raise UserError("cluster.device is cuda, and torch finds no GPU on this machine.")
        # Once a process has seen its GPUs it cannot hide them, so a CPU rank then needs a new one.
        if not (cluster.device == "cpu" and has_gpu):
            return InProcess()
    from archspan.workers.ray_executor import RayExecutor

    return RayExecutor(size, together, cluster, timeout_s)
