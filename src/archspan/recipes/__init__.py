"""The bundled configs, which a command takes by name."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from archspan.config.load import load_config
from archspan.config.schema import Config, SftConfig
from archspan.errors import UserError, suggest

RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def _locate(config: str | Path | dict[str, Any]) -> Path | dict[str, Any]:
    if isinstance(config, dict):
        return config
    if (path := Path(config).expanduser()).is_file():
        return path
    if str(config) in RECIPES:
        return RECIPES[str(config)]
    raise UserError(
        f"There is no config file or bundled recipe named {config}. {suggest(str(config), RECIPES)}"
    )


def load_rl(config: str | Path | dict[str, Any], overrides: Iterable[str] = ()) -> Config:
    return load_config(Config, _locate(config), overrides)


def load_sft(config: str | Path | dict[str, Any], overrides: Iterable[str] = ()) -> SftConfig:
    return load_config(SftConfig, _locate(config), overrides)
