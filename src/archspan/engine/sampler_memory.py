"""What the built-in sampler holds on a rank, from the config alone."""

from math import prod

import torch

from archspan.bridge.architecture import Architecture


def weight_bytes(architecture: Architecture, dtype: torch.dtype, tp: int = 1) -> float:
    """Every rank keeps the whole embedding and vision tower."""
    whole_names = {architecture.embedding}
    for weight in architecture.weights:
        if weight.key.startswith("vision."):
            whole_names.update(rows.name for rows in weight.rows)
    whole = sum(prod(shape) for name, shape in architecture.shapes.items() if name in whole_names)
    return (whole + (architecture.parameters - whole) / tp) * dtype.itemsize


def cache_bytes_per_token(architecture: Architecture, dtype: torch.dtype, tp: int = 1) -> int:
    """A layer with a window keeps every token too. Latent attention's one head is not split."""
    config = architecture.text_config
    if latent := getattr(config, "kv_lora_rank", None):
        width = latent + config.qk_rope_head_dim
    else:
        heads = config.num_attention_heads
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = 2 * max(1, key_heads // tp) * head_dim
    return config.num_hidden_layers * width * dtype.itemsize
