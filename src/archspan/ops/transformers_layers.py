"""Puts our operations in the place of the layers of transformers' that are known to compute the same."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from archspan.ops.activation import gated_pair
from archspan.ops.attention.transformers_layers import window_of
from archspan.ops.norm import rms_norm
from archspan.ops.rope import rotate
from archspan.types import HfModule

# These scale by their weight as it is. Others, such as Gemma's, add 1 to it.
PLAIN_RMS_NORMS = frozenset(
    f"{family}RMSNorm"
    for family in (
        "DeepseekV3",
        "Glm4Moe",
        "Granite",
        "Llama",
        "Mistral",
        "Mixtral",
        "Olmo2",
        "Olmoe",
        "Qwen2",
        "Qwen2Moe",
        "Qwen2_5_VL",
        "Qwen3",
        "Qwen3Moe",
        "Qwen3VLMoeText",
        "Qwen3VLText",
    )
)
# Projections, perhaps a norm of each head, RoPE over the whole head, attention, and the output projection.
PLAIN_ATTENTIONS = frozenset(
    f"{family}Attention"
    for family in ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe")
)
PLAIN_MLPS = frozenset(
    f"{family}MLP" for family in ("Granite", "Llama", "Mistral", "Olmo2", "Qwen2", "Qwen3")
)


def fuse_layers(model: nn.Module) -> list[nn.Module]:
    """Gives the layers. The model must then get one row of tokens at a time, and no cache of transformers'."""
    fused = []
    for module in model.modules():
        if type(module).__name__ in PLAIN_RMS_NORMS:
            module.forward = partial(_norm, module)
        elif type(module).__name__ in PLAIN_ATTENTIONS:
            module.forward = partial(_attention, module)
        elif type(module).__name__ in PLAIN_MLPS and type(module.act_fn) is SiLUActivation:
            module.forward = partial(_mlp, module)
        else:
            continue
        fused.append(module)
    return fused


def _norm(module: HfModule, hidden: Tensor) -> Tensor:
    return rms_norm(hidden.flatten(0, -2), module.weight, module.variance_epsilon).view_as(hidden)


def _mlp(module: HfModule, hidden: Tensor) -> Tensor:
    rows = hidden.flatten(0, -2)
    activated = gated_pair(module.gate_proj(rows), module.up_proj(rows), nn.functional.silu)
    return module.down_proj(activated).view_as(hidden)


def _attention(
    module: HfModule, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **options: Any
) -> tuple[Tensor, None]:
    query, key, value = (
        projection(hidden_states).view(hidden_states.shape[1], -1, module.head_dim)
        for projection in (module.q_proj, module.k_proj, module.v_proj)
    )
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    cos, sin = position_embeddings
    query, key = rotate(query, key, cos[0], sin[0])  # of the batch's one row
    attend = ALL_ATTENTION_FUNCTIONS[module.config._attn_implementation]
    heads_first = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value))
    out, _ = attend(module, *heads_first, None, scaling=module.scaling, sliding_window=window_of(module))
    return module.o_proj(out.flatten(2)), None
