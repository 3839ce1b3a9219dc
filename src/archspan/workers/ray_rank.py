"""What runs inside each Ray actor."""

import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import numpy
import torch
import torch.distributed as dist

from archspan.distributed import init_distributed
from archspan.errors import RunError, UserError
from archspan.quiet import silence_libraries
from archspan.stores import host_store, interface_settings
from archspan.workers.executor import Call, Place, RankLost, explaining_memory


@dataclass(frozen=True)
class Failure:
    error: UserError | RunError
    lost_peer: bool = False  # this rank only noticed that another is gone


def send_tensors_as_arrays() -> None:
    """Ray passes arrays without copying. Pickled tensors are slow, and make their reader import Megatron."""
    import ray

    ray.util.register_serializer(torch.Tensor, serializer=_to_array, deserializer=_from_array)


class _SentTensor(NamedTuple):
    data: numpy.ndarray  # its bytes, since numpy has no bfloat16
    dtype: torch.dtype
    shape: tuple[int, ...]


def _to_array(tensor: torch.Tensor) -> _SentTensor:
    data = tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    return _SentTensor(data, tensor.dtype, tuple(tensor.shape))


def _from_array(sent: _SentTensor) -> torch.Tensor:
    if not len(sent.data):
        return torch.empty(sent.shape, dtype=sent.dtype)
    return torch.tensor(sent.data).view(sent.dtype).reshape(sent.shape)


class Rank:
    def __init__(self) -> None:
        silence_libraries()
        send_tensors_as_arrays()
        self.store: dist.TCPStore | None = None
        self.target: Any = None  # of any type, which the controller's `Ranks` keeps track of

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

    def join(self, places: list[Place], rank: int, port: int, timeout_s: float) -> None:
        """`places` holds every rank's, and `port` is that of the first rank's store."""
        node, address, gpus = places[rank]
        neighbours = [place for place in places if place.node == node]
        os.environ["LOCAL_RANK"] = str(sum(place.node == node for place in places[:rank]))
        # NCCL must see all the node's ranks' GPUs to use their links. A rank without a GPU must see none,
        # and Ray leaves a node's GPUs visible to an actor that reserved none.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu for place in neighbours for gpu in place.gpus)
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

        store = self.store or dist.TCPStore(places[0].address, port, timeout=timedelta(seconds=timeout_s))
        init_distributed(store, rank, len(places), timeout_s)

    def build(self, factory: Callable[[], object]) -> Failure | None:
        def build() -> None:
            self.target = None  # so that its memory and process groups can go first
            with explaining_memory("start-up"):
                self.target = factory()

        return _guarded(build)

    def run[T, R](self, call: Call[T, R]) -> R | Failure:
        return _guarded(lambda: call.run(self.target))


def _guarded[R](action: Callable[[], R]) -> R | Failure:
    try:
        return action()
    except UserError as error:
        return Failure(UserError(str(error)))
    except RankLost as error:
        return Failure(RankLost(str(error)))
    except RunError as error:
        return Failure(RunError(f"Rank {dist.get_rank()}: {error}"))
    except Exception as error:
        lost_peer = isinstance(error, dist.DistError) or "gloo/transport" in str(error)
        return Failure(RunError(f"Rank {dist.get_rank()} failed.\n{traceback.format_exc()}"), lost_peer)
