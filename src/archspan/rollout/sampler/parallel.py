"""The ranks that hold one sampler between them."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from archspan.errors import UserError


@dataclass(frozen=True)
class TensorParallel:
    """All run the same scheduler on the same requests, so only the layers and the draws need to meet."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    def share(self, count: int) -> range:
        """This rank's part of `count` things, which need not divide."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def heads(self, query_heads: int, key_heads: int) -> tuple[range, range]:
        """This rank's of each. With more ranks than key heads, several hold the same one."""
        require_divisible(self.size, query_heads, key_heads)
        sharing = query_heads // key_heads
        if self.size <= key_heads:
            keys = self.share(key_heads)
            return range(keys.start * sharing, keys.stop * sharing), keys
        ranks_a_head = self.size // key_heads
        key, place = divmod(self.rank, ranks_a_head)
        queries = TensorParallel(place, ranks_a_head).share(sharing)
        return range(key * sharing + queries.start, key * sharing + queries.stop), range(key, key + 1)

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.group:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def least(self, value: int) -> int:
        values = torch.tensor([value])
        if self.group:
            dist.all_reduce(values, dist.ReduceOp.MIN, group=self.group)
        return int(values)

    def take_first_(self, tensor: Tensor) -> None:
        """Every rank gets the first one's."""
        if self.group:
            dist.broadcast(tensor, group=self.group, group_src=0)

    def first_object[T](self, value: T) -> T:
        values = [value]
        if self.group:
            dist.broadcast_object_list(values, group=self.group, group_src=0, device=torch.device("cpu"))
        return values[0]


def require_divisible(size: int, query_heads: int, key_heads: int) -> None:
    if size > key_heads and (size % key_heads or size > query_heads):
        raise UserError(
            f"rollout.tp={size} cannot divide {query_heads} heads that share {key_heads} key heads. It can be up to "
            f"{key_heads}, or a multiple of that up to {query_heads}."
        )


@cache
def tensor_parallel(size: int) -> TensorParallel:
    """Of neighbouring ranks. Every rank must call this."""
    if size == 1:
        return TensorParallel()
    group, _ = dist.new_subgroups(size)
    return TensorParallel(dist.get_rank() % size, size, group)
