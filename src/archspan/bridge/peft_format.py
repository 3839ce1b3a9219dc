"""PEFT's folder format for LoRA adapters. What a folder asks for and we cannot do is refused by name."""

import math
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from archspan.bridge.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json, save_tensors, write_json
from archspan.bridge.lora import Adapter, factor_name
from archspan.errors import UserError, some

PREFIX = "base_model.model."
FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")

# These are honoured, or follow from the tensors, or change no output. Any other setting must be off.
ANY_VALUE = {
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "base_model_name_or_path",
    "revision",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "fan_in_fan_out",
    "task_type",
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "lora_dropout",
    "runtime_config",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "ensure_weight_tying",
}
SOME_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others, such as PiSSA, change the base model's weights too.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


def save_adapter(adapter: Adapter, folder: Path, base: str, revision: str | None) -> None:
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        # Full names, since PEFT would widen short ones to the experts and the vision tower.
        "target_modules": sorted(name.removesuffix(".weight") for name in adapter.weight_names),
    }
    write_json(folder / ADAPTER_CONFIG, config)
    tensors = {PREFIX + name: tensor.cpu() for name, tensor in adapter.tensors.items()}
    save_tensors(tensors, folder / ADAPTER_WEIGHTS)


def read_adapter(folder: Path) -> Adapter:
    """One rank and alpha stand for all its modules. Where a module's scale is another, its B makes up for it."""
    config = read_json(folder / ADAPTER_CONFIG)
    _check_settings(folder, config)
    tensors = _read_factors(folder)
    modules = {name.partition(".lora_")[0] for name in tensors}
    ranks = {module: len(tensors[factor_name(module, "A")]) for module in modules}
    rank = max(ranks.values())
    alpha = _alpha(config, "", rank)
    for module in modules:
        scale = _alpha(config, module, ranks[module]) / ranks[module]
        tensors[factor_name(module, "B")] = tensors[factor_name(module, "B")] * (scale / (alpha / rank))
    return Adapter(rank, alpha, tensors)


def _alpha(config: dict[str, Any], module: str, rank: int) -> float:
    """The alpha for which the module's scale is alpha / rank."""
    patterns = config.get("alpha_pattern") or {}
    matches = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(matches, config["lora_alpha"])
    return alpha * math.sqrt(rank) if config.get("use_rslora") else alpha


def _is_supported(key: str, value: object) -> bool:
    if key in ANY_VALUE:
        return True
    if key in SOME_VALUES:
        return value in SOME_VALUES[key]
    return not value


def _check_settings(folder: Path, config: dict[str, Any]) -> None:
    refused = [f"{key}={value}" for key, value in config.items() if not _is_supported(key, value)]
    if refused:
        raise UserError(
            f"The adapter in {folder} has {some(refused)}, and only plain LoRA loads here. "
            "Merge it with PEFT's merge_and_unload, and name the merged model."
        )
    alpha = config.get("lora_alpha")
    if not isinstance(alpha, int | float) or not alpha > 0:
        raise UserError(f"{folder / ADAPTER_CONFIG} needs a lora_alpha above 0.")


def _read_factors(folder: Path) -> dict[str, Tensor]:
    path = folder / ADAPTER_WEIGHTS
    if not path.exists():
        raise UserError(
            f"{folder} has an {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS}. Pickled weights (.bin) are not read; "
            f"save the adapter again with PEFT. If the folder holds no adapter, delete its {ADAPTER_CONFIG}."
        )
    try:
        tensors = {name.removeprefix(PREFIX): tensor.float() for name, tensor in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} cannot be read ({error}). Download or copy it again.") from error
    if not tensors:
        raise UserError(f"{path} holds no tensors.")
    others = [name for name, tensor in tensors.items() if not FACTOR.fullmatch(name) or tensor.dim() != 2]
    if others:
        raise UserError(
            f"{path} has tensors that are not a linear layer's LoRA factors: {some(others)}. "
            "Merge it with PEFT's merge_and_unload, and name the merged model."
        )
    pairs = {factor_name(name.partition(".lora_")[0], letter) for name in tensors for letter in "AB"}
    if missing := pairs - tensors.keys():
        raise UserError(f"{path} lacks {some(sorted(missing))}.")
    return tensors
