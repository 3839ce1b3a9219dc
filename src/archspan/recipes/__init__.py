"""The bundled configs, which a command takes by name."""

import json
import random
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from archspan.config.load import Override, load_config, read_sections
from archspan.config.preferences import DpoConfig, RewardModelConfig
from archspan.config.schema import Config, RunConfig, SftConfig
from archspan.data.tasks import sums
from archspan.errors import UserError, suggest
from archspan.files import new_folder
from archspan.types import JsonObject

RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
CONFIGS: dict[str, type[RunConfig]] = {
    "train": Config,
    "sft": SftConfig,
    "dpo": DpoConfig,
    "reward-model": RewardModelConfig,
}


def _locate(config: str | Path | JsonObject) -> Path | JsonObject:
    if isinstance(config, dict):
        return config
    if (path := Path(config).expanduser()).is_file():
        return path
    if str(config) in RECIPES:
        return RECIPES[str(config)]
    raise UserError(
        f"There is no config file or bundled recipe named {config}. {suggest(str(config), RECIPES)}"
    )


def load_rl(config: str | Path | JsonObject, overrides: Iterable[Override] = ()) -> Config:
    return load(Config, config, overrides)


def load_sft(config: str | Path | JsonObject, overrides: Iterable[Override] = ()) -> SftConfig:
    return load(SftConfig, config, overrides)


def load[C: RunConfig](
    kind: type[C], config: str | Path | JsonObject, overrides: Iterable[Override] = ()
) -> C:
    return load_config(kind, _locate(config), overrides)


def sections_of(config: str | Path | JsonObject) -> JsonObject:
    """As they are written, and unchecked."""
    located = _locate(config)
    return located if isinstance(located, dict) else read_sections(located)


def is_recipe(config: str | Path | JsonObject) -> bool:
    return _locate(config) in RECIPES.values()


def command_by_sections(config: str | Path | JsonObject, overrides: Sequence[str] = ()) -> str | None:
    """None if it has only those that every command has. An agent in `rollout` may return the reward."""
    names = {re.split("[.=]", str(key))[0] for key in (*sections_of(config), *overrides)}
    if "reward_model" in names:
        return "reward-model"
    if names & {"reward", "rollout", "teacher", "algorithm", "critic"}:
        return "train"
    return "dpo" if names & {"dpo", "reference"} else None


def command_of(config: str | Path | JsonObject, overrides: Sequence[str] = ()) -> str:
    """By the config's sections, or else by its first row."""
    if command := command_by_sections(config, overrides):
        return command
    return "dpo" if _has_pairs(load_sft(config, overrides)) else "sft"


def _has_pairs(config: SftConfig) -> bool:
    from archspan.data.readers import read_rows  # it imports torch
    from archspan.data.rows import CHOSEN

    try:
        _, row = next(iter(read_rows(config.data.train[0], CHOSEN, "train")), ("", {}))
    except UserError:  # reading them as chats will say what is wrong
        return False
    has_chat = isinstance(row, dict) and config.data.prompt_key in row.keys() - {"prompt", CHOSEN}
    return isinstance(row, dict) and CHOSEN in row and not has_chat


def write_starter(folder: Path) -> None:
    """A config, a reward and some data to start from."""
    with new_folder(folder) as draft:
        for name in ("config.yaml", "reward.py"):
            shutil.copyfile(Path(__file__).parent / "starter" / name, draft / name)
        for split, count in (("train", 200), ("val", 40)):
            rows = random.Random(0).sample(list(sums(split)), count)
            (draft / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
