"""A small random model with a large one's features: its heads, experts, routing, scaling and kinds of layer."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from archspan.bridge.architecture import Architecture
from archspan.config.layout import Layout
from archspan.verify.episodes import TOKEN_FIELDS

if TYPE_CHECKING:
    from transformers import PreTrainedModel

HEAD_DIM = 16
WINDOW = 8
VOCABULARY = 257


def write_miniature(architecture: Architecture, layout: Layout, folder: Path) -> Path:
    values = architecture.config.to_dict()
    values.pop("quantization_config", None)
    vision = architecture.blueprint.vision
    text = values["text_config"] if vision else values
    stages = layout.pp * layout.vpp + (vision.injected_layers if vision else 0)
    _shrink_text(text, architecture.blueprint.settings["kv_channels"], stages)
    if vision:
        _shrink_vision(values["vision_config"], text["hidden_size"], values.get("scale_factor", 1))
    architecture.family.shrink(values, text)
    for section in (values, text):
        for number, name in enumerate(sorted(name for name in section if name.endswith(TOKEN_FIELDS))):
            if section[name] is not None:
                section[name] = 1 + number
    model = type(architecture.skeleton)._from_config(
        type(architecture.config).from_dict(values), dtype=torch.float32
    )
    randomize(model).save_pretrained(folder)
    return folder


def randomize(model: PreTrainedModel, seed: int = 0) -> PreTrainedModel:
    """At the usual small initialisation attention is nearly uniform and biases are 0, so mistakes would hide."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() == 0:  # a bound of a clipped linear layer
            tensor.fill_(-1.5 if name.endswith("min") else 1.5)
        elif name.endswith("A_log"):  # a recurrent state must last, or a wrong one would hardly show
            tensor.copy_(0.2 * noise - 3)
        elif tensor.dim() == 1:
            mean = 0 if name.endswith("bias") else 1
            tensor.copy_(0.2 * noise + mean)
        else:
            is_convolution = tensor.dim() > 3
            fan_in = tensor[0].numel() if is_convolution else tensor.shape[-1]
            tensor.copy_(noise / fan_in**0.5)
    return model


def _shrink_text(config: dict[str, Any], head_dim: int, stages: int) -> None:
    def lower(name: str, size: int) -> None:
        if config.get(name):
            config[name] = min(config[name], size)

    layers = min(config["num_hidden_layers"], max(3, stages, config.get("first_k_dense_replace", 0) + 1))
    for name, value in config.items():  # one of each kind of layer, if the first few lack it
        if name.endswith("layer_types") and value:
            rare = [kind for kind in dict.fromkeys(value) if kind not in value[:layers]]
            config[name] = value[: layers - len(rare)] + rare
    heads = config["num_attention_heads"]
    is_head_dim_independent = config.get("head_dim") and (
        heads * head_dim != config["hidden_size"] or "kv_lora_rank" in config
    )
    if is_head_dim_independent:
        config["hidden_size"] = math.ceil(64 / heads) * heads
    else:
        config["hidden_size"] = heads * min(head_dim, HEAD_DIM)
    lower("num_hidden_layers", layers)
    lower("vocab_size", VOCABULARY)
    lower("sliding_window", WINDOW)
    for name in ("head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"):
        lower(name, HEAD_DIM)
    for name in ("intermediate_size", "shared_expert_intermediate_size"):
        lower(name, 48)
    lower("moe_intermediate_size", 16)
    for name in ("q_lora_rank", "kv_lora_rank"):
        lower(name, 32)
    config.pop("qk_head_dim", None)

    rope = config.get("rope_parameters") or {}
    pairs = min(head_dim, HEAD_DIM) // 2
    if "mrope_section" in rope:
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    for name in {"short_factor", "long_factor"} & rope.keys():
        rope[name] = rope[name][: int(pairs * rope.get("partial_rotary_factor", 1))]


def _shrink_vision(config: dict[str, Any], hidden_size: int, scale_factor: int) -> None:
    injected = len(config.get("deepstack_visual_indexes", ()))
    heads = config.get("num_heads") or config["num_attention_heads"]
    small = {
        "depth": max(2, injected),
        "num_hidden_layers": 2,
        "hidden_size": 8 * heads,
        "intermediate_size": 32,
        "out_hidden_size": hidden_size,
        "image_size": 2 * scale_factor * config["patch_size"],
        "deepstack_visual_indexes": list(range(injected)),
        "fullatt_block_indexes": [1],
    }
    config.update({name: value for name, value in small.items() if name in config})
