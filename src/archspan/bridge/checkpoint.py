"""Where the bridge's weights lie in a checkpoint: under Megatron's keys, and without any layout's padding."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from archspan.bridge.mappings import Weight
from archspan.bridge.shards import Box
from archspan.checkpoint import pickles, reports, torch_dist


class Block(NamedTuple):
    """A box of a whole tensor, and the memory that it is saved from or loaded into."""

    weight: Weight
    box: Box
    data: Tensor
    prefix: str = ""  # sets optimizer state apart from the weight that it belongs to

    def as_chunk(self) -> torch_dist.Chunk:
        """A layer's experts are stored as one stack."""
        weight = self.weight
        key = self.prefix + weight.key.replace(".experts.", ".experts.experts.")
        if weight.expert is None:
            return torch_dist.Chunk(key, tuple(weight.shape), self.box.start, self.data)
        stack_shape = (weight.experts, *weight.shape)
        return torch_dist.Chunk(key, stack_shape, (weight.expert, *self.box.start), self.data[None])


def load(blocks: Iterable[Block], folder: Path) -> torch_dist.Common:
    """Fills each block, whatever the layout that saved it, and gives the common values."""
    return torch_dist.load((block.as_chunk() for block in blocks), folder)


def is_without_family(folder: Path) -> bool:
    """Whether it has transformers' names, as FSDP writes for a model that had no family at the time."""
    try:
        keys = pickles.read_metadata(folder / torch_dist.METADATA).state_dict_metadata
    except Exception:  # whatever loads it says what is wrong with it
        return False
    return not any(key.startswith("decoder.layers.") for key in keys)


def save_lazily(
    weights: Iterable[tuple[Weight, torch.dtype]], read: Callable[[Weight], Tensor], folder: Path
) -> None:
    """From one process, holding one tensor at a time."""
    blocks = (Block(weight, Box.whole(weight.shape), read(weight).to(dtype)) for weight, dtype in weights)
    chunks = (block.as_chunk() for block in blocks)
    try:
        entries, _ = torch_dist.write_chunks(folder / torch_dist.data_file(0), chunks, common={})
        torch_dist.write_metadata(folder, entries)
    except (OSError, RuntimeError) as error:
        raise reports.write_failure(folder, reports.reason_of(error)) from error
