"""Gemma 4's small models give each layer an input of its own, beside the hidden states."""

import math

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from archspan.device import current_device
from archspan.megatron import compat
from archspan.megatron.layers import RMSNorm
from archspan.modeling.kinds.sandwich import PerLayerInput
from archspan.ops.linear import embedding
from archspan.ops.sandwich import add_normed


def token_linear(inputs: int, outputs: int, config: compat.TransformerConfig) -> nn.Linear:
    """Whole on each tensor-parallel rank, for that rank's own tokens."""
    linear = nn.Linear(inputs, outputs, bias=False, dtype=config.params_dtype, device=current_device())
    vars(linear.weight)["sequence_parallel"] = config.sequence_parallel
    return linear


def scaled_embedding(
    ids: Tensor, weight: Tensor, scale: float, is_pad: Tensor | None, group: ProcessGroup
) -> Tensor:
    """[tokens, 1, features]. As in transformers, the scale is rounded, and padding gives no gradient."""
    hidden = embedding(ids, weight, group).unsqueeze(1)
    if is_pad is not None:
        hidden = torch.where(is_pad[:, None, None], hidden.detach(), hidden)
    if scale == 1:
        return hidden
    return hidden * torch.tensor(scale, dtype=hidden.dtype, device="cpu").item()


class PerLayerInputs(nn.Module):
    def __init__(self, kind: PerLayerInput, config: compat.TransformerConfig, group: ProcessGroup) -> None:
        super().__init__()
        self.width, self.group = kind.width, group
        shape = math.ceil(kind.vocab_size / group.size()), config.num_layers * kind.width
        self.table = nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=current_device()))
        compat.tensor_parallel.set_tensor_model_parallel_attributes(self.table, True, 0, 1)
        self.projection = token_linear(config.hidden_size, shape[1], config)
        self.norm = RMSNorm(config, kind.width, config.layernorm_epsilon)

    def forward(self, ids: Tensor, is_pad: Tensor | None, hidden: Tensor) -> Tensor:
        """[tokens, layers, width]"""
        shape = len(hidden), -1, self.width
        looked_up = scaled_embedding(ids, self.table, self.width**0.5, is_pad, self.group).view(shape)
        projected = (self.projection(hidden) * hidden.shape[-1] ** -0.5).view(shape)
        return add_normed(looked_up, projected, self.norm.scale, self.norm.eps, None) * 0.5**0.5
