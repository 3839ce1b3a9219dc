"""Hydra's override syntax, as far as launch scripts use it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from archspan.config.load import parse_yaml, read_sections
from archspan.errors import UserError
from archspan.types import JsonObject, JsonValue
from archspan.verl.keys import find

MEGATRON: JsonObject = {"model_engine": "megatron"}
# A key that only one entry point has stands for it, at its default.
ONE_STEP_OFF: JsonObject = {"rollout.nnodes": 1}
FULLY_ASYNC: JsonObject = {"async_training.require_batches": 1}
STOCK_CONFIGS: dict[str, JsonObject] = {
    "ppo_trainer": {},
    "ppo_megatron_trainer": MEGATRON,
    "one_step_off_ppo_trainer": ONE_STEP_OFF,
    "one_step_off_ppo_megatron_trainer": ONE_STEP_OFF | MEGATRON,
    "fully_async_ppo_trainer": FULLY_ASYNC,
    "fully_async_ppo_megatron_trainer": FULLY_ASYNC | MEGATRON,
    "sft_trainer_engine": {},
}
TORCHRUN = {
    "--nnodes": "trainer.nnodes",
    "--nproc_per_node": "trainer.n_gpus_per_node",
    "--nproc-per-node": "trainer.n_gpus_per_node",
}
MODULE = re.compile(r"verl(\.\w+)+")
LISTS = (".logger", ".betas")  # which scripts may quote whole
REFERENCE = re.compile(r"\$\{([^}]*)\}")


def parse(arguments: Sequence[str]) -> tuple[str | None, JsonObject]:
    """The module that was named, if any, and each dotted key that was given with its value. A later one wins."""
    module = None
    options = {"--config-path": ".", "--config-name": "ppo_trainer"}
    remaining = iter(arguments)
    overrides: JsonObject = {}
    for argument in remaining:
        key, separator, text = argument.partition("=")
        key = {"-cp": "--config-path", "-cn": "--config-name"}.get(key, key)
        if key in options:
            options[key] = (text if separator else next(remaining, "")).strip("'\"")
        elif key in TORCHRUN:
            overrides[TORCHRUN[key]] = _value(text if separator else next(remaining, ""), key)
        elif argument == "-m" or MODULE.fullmatch(argument):
            module = next(remaining, "") if argument == "-m" else argument
        elif argument == "--standalone":
            continue
        elif not separator or key.startswith(("~", "-")):
            raise UserError(f"{argument!r} is not an override that can be translated. Write key=value.")
        else:
            key = key.lstrip("+")
            overrides |= dict(_flatten(key, _value(text, key)))
    values = _config_file(Path(options["--config-path"]), options["--config-name"]) | overrides
    return module, {key: _resolved(key, value, values) for key, value in values.items()}


def _value(text: str, key: str) -> JsonValue:
    if key.endswith(LISTS) and (quoted := re.fullmatch(r"(['\"])(\[.*\])\1", text)):
        text = quoted[2]
    if text.startswith("{"):
        text = re.sub(r"([{,]\s*\w+):(?=\S)", r"\1: ", text)  # Hydra needs no space after the colon
    is_plain = not text.startswith(("[", "{", "'", '"')) and not re.fullmatch(r"[\w.+-]*", text)
    if is_plain:
        return text
    if text == "None":
        return None
    return parse_yaml(text, key)


def _flatten(key: str, value: JsonValue) -> Iterator[tuple[str, JsonValue]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flatten(f"{key}.{name}" if key else str(name), inner)
    else:
        yield key, value


def _config_file(folder: Path, name: str) -> JsonObject:
    """One of verl's own, or a user's file that builds on one."""
    name = name.removesuffix(".yaml")
    if name in STOCK_CONFIGS:
        return dict(STOCK_CONFIGS[name])
    path = folder.expanduser() / f"{name}.yaml"
    sections = read_sections(path)
    values: JsonObject = {}
    sections.pop("hydra", None)
    for base in sections.pop("defaults", ()):
        if base == {"override model_engine": "megatron"}:
            values["model_engine"] = "megatron"
        elif isinstance(base, str) and base in STOCK_CONFIGS:
            values |= STOCK_CONFIGS[base]
        elif base != "_self_":
            raise UserError(
                f"{path} builds on {base}. Only these can be translated: {', '.join(STOCK_CONFIGS)}."
            )
    return values | dict(_flatten("", sections))


def _resolved(key: str, value: JsonValue, values: JsonObject) -> JsonValue:
    def look_up(found: re.Match[str]) -> JsonValue:
        target = values.get(found[1], getattr(find(found[1]), "default", None))
        if target is None or "${" in str(target):
            raise UserError(
                f"{key} refers to {found[0]}, which has no plain value here. Write the value out."
            )
        return target

    if not isinstance(value, str):
        return value
    whole = REFERENCE.fullmatch(value)
    return look_up(whole) if whole else REFERENCE.sub(lambda found: str(look_up(found)), value)
