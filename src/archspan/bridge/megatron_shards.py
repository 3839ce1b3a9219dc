"""Finds the shards of a Megatron model, from its parameters' names and tensor-parallel attributes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from archspan.bridge.mappings import EMBEDDING, LAYER, OUTPUT_LAYER, Weight
from archspan.bridge.shards import Box, Shard
from archspan.errors import UserError, some

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from archspan.megatron.model import PackedModel


class LocalTensor(NamedTuple):
    """A parameter or buffer of this rank. It can be all padding, and then has no shard."""

    tensor: Tensor
    weights: list[Weight]  # the one that it is a part of, or one for each of the layer's experts
    is_tied_copy: bool  # the last stage's copy of the embedding


def find_tensors(chunks: Sequence[PackedModel], weights: Sequence[Weight]) -> list[LocalTensor]:
    weights_by_key: dict[str, list[Weight]] = {}
    for weight in weights:
        weights_by_key.setdefault(weight.key, []).append(weight)
    tensors, unfilled = [], []
    for chunk in chunks:
        for name, tensor in chunk.state_dict(keep_vars=True).items():
            if not isinstance(tensor, Tensor):
                continue
            is_tied_copy = name == OUTPUT_LAYER and chunk.share_embeddings_and_output_weights
            key = EMBEDDING if is_tied_copy else _global_key(name, chunk)
            if key in weights_by_key:
                tensors.append(LocalTensor(tensor, weights_by_key[key], is_tied_copy))
            else:
                unfilled.append(key)
    if unfilled:
        raise UserError(f"No mapping of the family fills these Megatron parameters: {some(unfilled)}.")
    return tensors


def _global_key(name: str, chunk: PackedModel) -> str:
    """Each pipeline stage numbers its layers from 0."""
    match = LAYER.match(name)
    if match is None:
        return name
    layer = chunk.decoder.layers[int(match[1])]
    return LAYER.sub(f"decoder.layers.{layer.layer_number - 1}.", name)


def find_shards(chunks: Sequence[PackedModel], weights: Sequence[Weight]) -> list[Shard]:
    groups = chunks[0].pg_collection
    shards: list[Shard] = []
    for local in find_tensors(chunks, weights):
        if local.weights[0].expert is None:
            shards += _split(local, local.weights[0], groups.tp, expert_index=None)
            continue
        local_experts = len(local.tensor)
        first_expert = groups.ep.rank() * local_experts
        for expert_index, weight in enumerate(local.weights[first_expert : first_expert + local_experts]):
            shards += _split(local, weight, groups.expt_tp, expert_index)
    return shards


def _split(local: LocalTensor, weight: Weight, tp: ProcessGroup, expert_index: int | None) -> Iterator[Shard]:
    """This rank's part of one weight under tensor parallelism, without any padding."""
    tensor = local.tensor
    stack_dims = 0 if expert_index is None else 1
    whole, held = Box.whole(weight.shape), Box.whole(tensor.shape[stack_dims:])
    attributes = vars(tensor)  # Megatron notes on each parameter how it is split
    if not attributes.get("tensor_model_parallel"):
        _check_fit(tensor, weight, held, dim=0, ranks=1)
        yield Shard(weight, whole, tensor, held, expert_index, first_copy=tp.rank() == 0)
        return

    dim = attributes["partition_dim"] - stack_dims
    _check_fit(tensor, weight, held, dim, tp.size())
    # A gated MLP's two halves are split one by one, so that a rank has matching gate and up rows.
    sections = attributes["partition_stride"]
    held_size, whole_size = held.size[dim] // sections, whole.size[dim] // sections
    for section in range(sections):
        in_weight = whole.along(dim, section * whole_size, whole_size)
        in_tensor = held.along(dim, section * held_size, held_size)
        with_padding = whole.along(dim, section * whole_size + tp.rank() * held_size, held_size)
        if box := with_padding & in_weight:
            local_box = box.moved(with_padding, in_tensor)
            yield Shard(weight, box, tensor, local_box, expert_index, first_copy=not local.is_tied_copy)


def _check_fit(tensor: Tensor, weight: Weight, held: Box, dim: int, ranks: int) -> None:
    """Along `dim` the ranks together may hold more than the weight. The other dimensions must match."""
    is_covered = held.size[dim] * ranks >= weight.shape[dim]
    others_match = held.along(dim, 0, weight.shape[dim]).size == weight.shape
    if not (is_covered and others_match):
        raise UserError(
            f"{weight.key} is {list(tensor.shape)} in Megatron, which does not fit {list(weight.shape)} "
            f"from {weight.rows[0].name}. The family's settings and mappings disagree."
        )
