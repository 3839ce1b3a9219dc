"""What runs inside each Ray actor."""

import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from archspan.errors import RunError, UserError
from archspan.quiet import silence_libraries
from archspan.stores import host_store, interface_settings
from archspan.workers.executor import Place, explaining_memory


@dataclass(frozen=True)
class Failure:
    error: UserError | RunError
    lost_peer: bool = False  # this rank only noticed that another is gone


def send_tensors_as_arrays() -> None:
    """Ray passes arrays without copying. Pickled tensors are slow, and make their reader import Megatron."""
    import ray

    ray.util.register_serializer(
        torch.Tensor,
        serializer=lambda tensor: (
            tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy(),
            tensor.dtype,
            tuple(tensor.shape),
        ),
        deserializer=lambda sent: (
            torch.tensor(sent[0]).view(sent[1]).reshape(sent[2])
            if len(sent[0])
            else torch.empty(sent[2], dtype=sent[1])
        ),
    )


class Rank:
    def __init__(self) -> None:
        silence_libraries()
        send_tensors_as_arrays()
        self.store: Any = None

    def place(self) -> Place:
        """This rank's node, its address, and the GPUs that Ray gave it."""
        import ray

        context = ray.get_runtime_context()
        return Place(
            context.get_node_id(), ray.util.get_node_ip_address(), context.get_accelerator_ids()["GPU"]
        )

    def host_store(self, address: str) -> int:
        self.store = host_store(address)
        return self.store.port

    def join(
        self,
        host: tuple[str, int],
        rank: int,
        ranks: int,
        neighbours: list[list[str]],
        local: int,
        timeout_s: float,
    ) -> None:
        """`neighbours` holds the GPUs of each rank on this node. NCCL must see them all to use their links."""
        _, address, gpus = self.place()
        os.environ["LOCAL_RANK"] = str(local)
        # Ray leaves a node's GPUs visible to an actor that reserved none.
        visible = [reserved[0] for reserved in neighbours] if gpus else []
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
        os.environ.update(interface_settings(address) | dict(os.environ))
        cores = os.cpu_count() or 1
        if sys.platform == "linux":
            cores = len(os.sched_getaffinity(0))
            if not gpus:  # each of gloo's many threads wakes often, and should not preempt the work
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        torch.set_num_threads(max(1, cores // len(neighbours)))

        if not gpus and torch.cuda.is_available():
            raise RunError(
                "This rank reserved no GPU, but CUDA started before the node's GPUs could be hidden. "
                "Start Ray with CUDA_VISIBLE_DEVICES= on that node."
            )

        from archspan.distributed import init_distributed

        store = self.store or dist.TCPStore(*host, timeout=timedelta(seconds=timeout_s))
        init_distributed(store, rank, ranks, timeout_s)

    def build(self, factory: Callable[[], object]) -> Failure | None:
        def build() -> None:
            self.worker = None  # so that its memory and process groups can go first
            self.worker = factory()

        return _guarded("start-up", build)

    def run(self, method: str, arguments: tuple[Any, ...]) -> Any:
        return _guarded(method, lambda: getattr(self.worker, method)(*arguments))


def _guarded(method: str, action: Callable[[], Any]) -> Any:
    try:
        with explaining_memory(method):
            return action()
    except UserError as error:
        return Failure(UserError(str(error)))
    except RunError as error:
        return Failure(RunError(f"Rank {dist.get_rank()}: {error}"))
    except Exception as error:
        lost_peer = isinstance(error, dist.DistError) or "gloo/transport" in str(error)
        return Failure(RunError(f"Rank {dist.get_rank()} failed.\n{traceback.format_exc()}"), lost_peer)
