"""Divides a model into FSDP's units, such that every rank makes the same collectives whatever its tokens."""

from collections import Counter
from collections.abc import Container
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint as recomputed

from archspan.device import current_device
from archspan.engine.hugging_face import HuggingFaceModel
from archspan.modeling.tower_recompute import recompute_tower, recomputes_tower


def find_layers(model: HuggingFaceModel) -> dict[str, nn.Module]:
    """The language model's outermost layers by their names, but for those that share a parameter with anything."""
    classes = {*(model.model._no_split_modules or ()), *(model.decoder._no_split_modules or ())}
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    layers: dict[str, nn.Module] = {}
    inner: set[nn.Module] = set()
    for name, module in model.decoder.named_modules():
        is_layer = type(module).__name__ in classes or hasattr(type(module), "gradient_checkpointing")
        if name and is_layer and module not in inner and not hasattr(module, "_no_split_modules"):
            inner |= set(module.modules())
            if all(uses[parameter] == 1 for parameter in module.parameters()):
                layers[name] = module
    return layers


def shard(
    model: HuggingFaceModel, dtype: torch.dtype, in_root: Container[str], recomputed_layers: int
) -> None:
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    mesh = dist.init_device_mesh(current_device().type, (dist.get_world_size(),))
    layers = [layer for name, layer in find_layers(model).items() if name not in in_root]
    for layer in layers[:recomputed_layers]:
        layer.forward = partial(recomputed, layer.forward, use_reentrant=False)
    if model.blueprint.vision and recomputes_tower(current_device().type):
        recompute_tower(model.model, model.decoder)
    taken: set[nn.Module] = set()
    for unit in (*layers, model):
        if dist.get_world_size() > 1:
            owners = [module for module in unit.modules() if module not in taken]
            taken.update(owners)
            unit.register_forward_hook(partial(_give_every_gradient, owners))
        sharded = fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=unit is not model)
        sharded.set_gradient_divide_factor(1.0)  # the loss is already divided
        sharded.set_force_sum_reduction_for_comms(True)


def _give_every_gradient(owners: list[nn.Module], unit: nn.Module, inputs: object, output: object) -> object:
    """FSDP reduces only the gradients that exist, and a rank's tokens may reach no image tower or not every expert."""
    parameters = [own for module in owners for own in module.parameters(recurse=False) if own.requires_grad]
    if not parameters or not torch.is_grad_enabled():
        return output
    leaves, structure = tree_flatten(output)
    first = next(index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor))
    leaves[first] = _ZeroGradients.apply(leaves[first], *parameters)
    return tree_unflatten(leaves, structure)


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *parameters: Tensor) -> Tensor:
        ctx.likes = [(parameter.shape, parameter.dtype) for parameter in parameters]
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        (grad,) = grads
        return grad, *(grad.new_zeros((), dtype=dtype).expand(shape) for shape, dtype in ctx.likes)


def allocate(model: nn.Module) -> None:
    """Give the shards memory on the device. Buffers keep their values, and tied weights stay tied."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers(remove_duplicate=False)}
    first_name = {parameter: name for name, parameter in model.named_parameters()}
    ties = {name: first_name[own] for name, own in model.named_parameters(remove_duplicate=False)}
    model.to_empty(device=current_device())
    for name, first in ties.items():
        if name != first:
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, model.get_parameter(first))
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers[name])
