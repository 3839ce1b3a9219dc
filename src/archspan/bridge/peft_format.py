"""PEFT's folder format for LoRA adapters. What a folder asks for and we cannot do is refused by name."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from archspan.bridge.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json, save_tensors, write_json
from archspan.bridge.lora import STACKS, Adapter, factor_name
from archspan.errors import UserError, some

PREFIX = "base_model.model."
FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")
# PEFT wraps a module of experts once for each adapted stack, so the first of two is under `base_layer`.
WRAPPED_EXPERTS = re.compile(r"(.*\.experts)(\.base_layer)?")
# Before transformers 5, each expert had linear layers of its own.
ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")
OLDER_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
PROJECTIONS_IN = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

Factors = tuple[Tensor, Tensor]  # A and B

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
    "target_parameters",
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
    modules, stacks, tensors = [], [], {}
    for name in sorted(name.removesuffix(".weight") for name in adapter.weight_names):
        a, b = adapter.factors(name)
        if a.dim() == 2:
            modules.append(name)
            wrapper = name
        else:
            stacks.append(name)
            wrapper, _, stack = name.rpartition(".")
            if stack == STACKS[0] and adapter.adapts(f"{wrapper}.{STACKS[1]}"):
                wrapper += ".base_layer"
            # Among A's rows the rank changes fastest, and among B's columns the expert.
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        tensors[PREFIX + factor_name(wrapper, "A")] = a.cpu().contiguous()
        tensors[PREFIX + factor_name(wrapper, "B")] = b.cpu().contiguous()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        # Full names, since PEFT would widen short ones to the experts and the vision tower.
        "target_modules": modules,
    }
    if stacks:
        config["target_parameters"] = stacks
    write_json(folder / ADAPTER_CONFIG, config)
    save_tensors(tensors, folder / ADAPTER_WEIGHTS)


def read_adapter(folder: Path) -> Adapter:
    """One rank and alpha stand for all its modules. Where a module's scale is another, its B makes up for it."""
    config = read_json(folder / ADAPTER_CONFIG)
    _check_settings(folder, config)
    tensors = _read_factors(folder)
    factors: dict[str, Factors] = {}
    for module in sorted({name.partition(".lora_")[0] for name in tensors}):
        a, b = (tensors[factor_name(module, letter)] for letter in "AB")
        if WRAPPED_EXPERTS.fullmatch(module):
            stack = _wrapped_stack(folder, config, module)
            factors[stack] = _by_expert(folder, stack, a, b, _setting(config, "rank_pattern", "r", stack))
        else:
            factors[module] = a, b
    ranks = {module: a.shape[-2] for module, (a, _) in factors.items()}
    scale = _alpha(config, "", max(ranks.values())) / max(ranks.values())
    for module, (a, b) in factors.items():
        own_scale = _alpha(config, module, ranks[module]) / ranks[module]
        if own_scale != scale:
            factors[module] = a, b * (own_scale / scale)
    factors = _with_experts_stacked(folder, factors)
    rank = max(a.shape[-2] for a, _ in factors.values())
    alpha = _alpha(config, "", max(ranks.values())) * (rank / max(ranks.values()))
    tensors = {
        factor_name(module, letter): factor
        for module, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    return Adapter(rank, alpha, tensors)


def _wrapped_stack(folder: Path, config: dict[str, Any], wrapper: str) -> str:
    """The parameter that a wrapper adapts, which only the config tells."""
    module = wrapper.removesuffix(".base_layer")
    targets = tuple(f".{target}" for target in config.get("target_parameters") or ())
    stacks = [f"{module}.{stack}" for stack in STACKS if f".{module}.{stack}".endswith(targets)]
    depth = 1 if wrapper == module else 2
    if len(stacks) < depth:
        raise UserError(
            f"The adapter in {folder} has factors for {wrapper}, but its target_parameters do not say of which "
            f"of {some(STACKS)}. Merge it with PEFT's merge_and_unload, and name the merged model."
        )
    return stacks[-depth]


def _by_expert(folder: Path, stack: str, a: Tensor, b: Tensor, rank: object) -> Factors:
    if not isinstance(rank, int) or rank < 1 or len(a) % rank or b.shape[1] != len(a):
        raise UserError(
            f"The adapter in {folder} has the rank {rank} for {stack}, which does not fit its factors, "
            f"{list(b.shape)} and {list(a.shape)}."
        )
    return a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1)


def _with_experts_stacked(folder: Path, factors: dict[str, Factors]) -> dict[str, Factors]:
    """As PEFT converts them: a gate's and an up projection's adapters become one, with the ranks of both."""
    stacked = {}
    by_module: dict[str, dict[tuple[int, str], Factors]] = {}
    for module, pair in factors.items():
        match = ONE_EXPERT.fullmatch(module)
        projection = OLDER_PROJECTIONS.get(match[3], match[3]) if match else None
        if match and projection and projection in OLDER_PROJECTIONS.values():
            by_module.setdefault(match[1], {})[int(match[2]), projection] = pair
        else:
            stacked[module] = pair
    for module, found in by_module.items():
        experts = range(max(expert for expert, _ in found) + 1)
        for stack, projections in PROJECTIONS_IN.items():
            if not any(projection in projections for _, projection in found):
                continue
            try:
                pairs = [[found[expert, projection] for projection in projections] for expert in experts]
                stacked[f"{module}.{stack}"] = (
                    torch.stack([torch.cat([a for a, _ in own]) for own in pairs]),
                    torch.stack([torch.block_diag(*(b for _, b in own)) for own in pairs]),
                )
            except (KeyError, RuntimeError) as error:
                raise UserError(
                    f"The adapter in {folder} must be on {' and '.join(projections)} of all of {module} alike, "
                    "since they are one tensor. Merge it with the PEFT that wrote it, and name the merged model."
                ) from error
    return stacked


def _setting(config: dict[str, Any], patterns: str, default: str, module: str) -> Any:
    by_pattern = config.get(patterns) or {}
    matches = (value for pattern, value in by_pattern.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(matches, config.get(default))


def _alpha(config: dict[str, Any], module: str, rank: int) -> float:
    """The alpha for which the module's scale is alpha / rank."""
    alpha = _setting(config, "alpha_pattern", "lora_alpha", module)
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
    targets = config.get("target_parameters") or ()
    if others := [target for target in targets if target.rpartition(".")[2] not in STACKS]:
        raise UserError(
            f"The adapter in {folder} has {some(others)} in its target_parameters, and only those of routed "
            "experts load here. Merge it with PEFT's merge_and_unload, and name the merged model."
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
