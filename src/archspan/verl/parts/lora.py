"""Adapters. verl has two sets of keys: `lora.*` for Megatron, and flat ones for FSDP."""

from pathlib import Path

from archspan.config.load import read_sections
from archspan.errors import UserError
from archspan.types import JsonValue
from archspan.verl.given import Given, Native

FUSED = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}
ADAPTER = "~.model.{lora_adapter_path,lora.adapter_path}"


def lora(given: Given) -> Native:
    if given[ADAPTER]:
        return _trained_adapter(given)
    if not given["~.model.lora.rank"]:
        return {
            "model.lora.rank": given["~.model.lora_rank"],
            "model.lora.alpha": given["~.model.lora_alpha"],
            "model.lora.targets": _targets(given["~.model.target_modules"]),
        }
    given.notes.append(
        "Each projection has an adapter of its own, as in PEFT. Megatron-Bridge gives fused ones a single adapter, "
        "and adapts routed experts too: here those need `experts` among lora.target_modules."
    )
    return {
        "model.lora.rank": given["~.model.lora.rank"],
        "model.lora.alpha": given["~.model.lora.alpha"],
        "model.lora.targets": _targets(given["~.model.lora.target_modules"]),
        "model.lora.init": given.choice(
            "~.model.lora.lora_A_init_method", {"kaiming": "kaiming", "xavier": "xavier"}
        ),
    }


def _trained_adapter(given: Given) -> Native:
    """It keeps its own rank, alpha and targets, and names its base itself."""
    base = str(given["~.model.path"])
    file = Path(str(given[ADAPTER])).expanduser() / "adapter_config.json"
    if file.is_file():
        named = str(read_sections(file).get("base_model_name_or_path"))
        if Path(named).expanduser().resolve() != Path(base).expanduser().resolve():
            raise UserError(
                f"{given.name(ADAPTER)} is an adapter of {named}, but {given.name('~.model.path')} is {base}. "
                f"Change that, or base_model_name_or_path in {file}."
            )
    return {"model.path": given[ADAPTER]}


def reference(given: Given) -> Native:
    """verl measures the KL from the base with its adapters off, and not from the initial policy."""
    if given[ADAPTER] and "~.ref.model.path" not in given:
        return {"reference.path": given["~.model.path"]}
    return {}


def _targets(modules: JsonValue) -> list[str] | None:
    if modules in ("all-linear", list(FUSED)):
        return None
    if not isinstance(modules, list):
        modules = [modules]
    targets: list[str] = []
    for name in modules:
        targets += FUSED.get(name, [name])
    return targets
