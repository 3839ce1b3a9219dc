"""Megatron distributed checkpoints, under Megatron's own keys and without any layout's padding."""

import io
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from archspan.bridge import pickles
from archspan.bridge.mappings import Weight
from archspan.bridge.shards import Box
from archspan.errors import RunError
from archspan.megatron import compat

COMMON_KEY = "common_state/shard_0_1"  # where Megatron keeps what is not a tensor


class Block(NamedTuple):
    """A box of a whole tensor, and the memory that it is saved from or loaded into."""

    weight: Weight
    box: Box
    data: Tensor
    prefix: str = ""  # sets optimizer state apart from the weight that it belongs to


def _sharded(block: Block) -> Any:
    weight, stacked = block.weight, block.weight.expert is not None
    return compat.dist_checkpointing.ShardedTensor(
        key=block.prefix + weight.key.replace(".experts.", ".experts.experts."),
        data=block.data,
        dtype=block.data.dtype,
        local_shape=block.box.size,
        global_shape=(weight.experts, *weight.shape) if stacked else weight.shape,
        global_offset=(weight.expert, *block.box.start) if stacked else block.box.start,
        axis_fragmentations=None,
        prepend_axis_num=int(stacked),
    )


def save(blocks: Iterable[Block], folder: Path, common: dict[str, Any], strategy: Any = None) -> None:
    """Collective. Between them the ranks must give each element once."""
    state = {str(number): _sharded(block) for number, block in enumerate(blocks)}
    try:
        compat.dist_checkpointing.save(state | common, str(folder), strategy)
    except dcp.CheckpointException as failure:  # not an Exception, so it would pass every handler
        error: BaseException = next(iter(failure.failures.values()))[0]
        while error.__context__ and not isinstance(error, OSError):
            error = error.__context__
        free = shutil.disk_usage(folder).free / 2**30  # torch often hides the system's own reason
        raise RunError(
            f"The checkpoint could not be written, with {free:.1f} GiB free on its disk: {error}"
        ) from failure


def load(blocks: Iterable[Block], folder: Path) -> dict[str, Any]:
    """Collective. Fills each block, whatever the layout that saved it, and gives the common values."""
    sharded = {str(number): _sharded(block) for number, block in enumerate(blocks)}
    by_key, *_ = compat.torch_dist._replace_state_dict_keys_with_sharded_keys(sharded)
    state = compat.torch_dist.mcore_to_pyt_state_dict(by_key, True) | {COMMON_KEY: io.BytesIO()}
    planner = pickles.Planner(
        shapes_validation_sharded_tensors=list(sharded.values()),
        flatten_state_dict=False,
        flatten_sharded_tensors=False,
    )
    try:
        reader = pickles.Reader(folder)
    except Exception as error:  # a bad pickle raises many kinds
        raise RunError(f"{folder} could not be loaded: {error}") from error
    try:  # not Megatron's own `load`, which unpickles the common values unchecked
        dcp.load(state, storage_reader=reader, planner=planner, no_dist=True)
    except dcp.CheckpointException as failure:
        reason = next(iter(failure.failures.values()))[0]
        raise RunError(f"{folder} could not be loaded: {reason}") from failure
    return state[COMMON_KEY][0]


def save_lazily(
    weights: Iterable[tuple[Weight, torch.dtype]], read: Callable[[Weight], Tensor], folder: Path
) -> None:
    """From one process, holding one tensor at a time."""
    blocks = [
        Block(weight, Box.whole(weight.shape), torch.empty((), dtype=dtype).expand(weight.shape))
        for weight, dtype in weights
    ]
    described = [(_sharded(block), block) for block in blocks]
    by_place = {(sharded.key, sharded.global_offset): block for sharded, block in described}

    class Planner(compat.torch_dist.MCoreSavePlanner):
        def resolve_data(self, item: Any) -> Any:
            if item.tensor_data is None:
                return super().resolve_data(item)
            block = by_place[item.index.fqn, tuple(item.index.offset)]
            return read(block.weight).to(block.data.dtype).reshape(item.tensor_data.chunk.sizes)

    class Strategy(compat.torch_dist.TorchDistSaveShardedStrategy):
        def save(self, state: Any, folder: Path) -> None:
            state, *_ = compat.torch_dist._replace_state_dict_keys_with_sharded_keys(state, True)
            dcp.save(
                compat.torch_dist.mcore_to_pyt_state_dict(state, False),
                # torch keeps every tensor of a file in memory until the file is closed.
                storage_writer=dcp.FileSystemWriter(folder, single_file_per_rank=False, sync_files=False),
                planner=Planner(flatten_state_dict=False, flatten_sharded_tensors=False),
            )

    save(blocks, folder, {}, Strategy())
