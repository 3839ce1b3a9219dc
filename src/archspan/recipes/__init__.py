"""The bundled configs, which a command takes by name."""

import json
import random
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from archspan.config.load import Override, load_config, read_sections
from archspan.config.schema import Config, SftConfig
from archspan.data.tasks import sums
from archspan.errors import UserError, suggest
from archspan.files import new_folder
from archspan.types import JsonObject

RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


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
    return load_config(Config, _locate(config), overrides)


def load_sft(config: str | Path | JsonObject, overrides: Iterable[Override] = ()) -> SftConfig:
    return load_config(SftConfig, _locate(config), overrides)


def load_either(config: str | Path | JsonObject, overrides: Sequence[str] = ()) -> Config | SftConfig:
    """A config is for RL if it has a reward, or a rollout, whose agent may return the reward."""
    located = _locate(config)
    sections = located if isinstance(located, dict) else read_sections(located)
    if any(str(key).startswith(("reward", "rollout")) for key in (*sections, *overrides)):
        return load_rl(config, overrides)
    return load_sft(config, overrides)


def write_starter(folder: Path) -> None:
    """A config, a reward and some data to start from."""
    with new_folder(folder) as draft:
        for name in ("config.yaml", "reward.py"):
            shutil.copyfile(Path(__file__).parent / "starter" / name, draft / name)
        for split, count in (("train", 200), ("val", 40)):
            rows = random.Random(0).sample(list(sums(split)), count)
            (draft / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
