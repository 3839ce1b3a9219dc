"""What the commands do, for Python. A config is a YAML file, a bundled recipe's name, or a dict."""

from pathlib import Path
from typing import TYPE_CHECKING

from archspan.quiet import silence_libraries
from archspan.types import JsonObject

if TYPE_CHECKING:
    from archspan.config.schema import Config, SftConfig

ConfigSource = str | Path | JsonObject


def _load_rl(config: ConfigSource, overrides: tuple[str, ...]) -> "Config":
    """Called before torch is imported, so that a typo is answered at once."""
    silence_libraries()
    from archspan.recipes import load_rl

    return load_rl(config, overrides)


def _load_sft(config: ConfigSource, overrides: tuple[str, ...]) -> "SftConfig":
    silence_libraries()
    from archspan.recipes import load_sft

    return load_sft(config, overrides)


def train(config: ConfigSource, *overrides: str) -> Path:
    """Run or resume RL, and give the folder of the final model."""
    checked = _load_rl(config, overrides)
    from archspan.trainer import rl

    return rl.train(checked)


def sft(config: ConfigSource, *overrides: str) -> Path:
    """Run or resume supervised fine-tuning, and give the folder of the final model."""
    checked = _load_sft(config, overrides)
    from archspan.trainer.sft import fine_tune

    return fine_tune(checked)


def evaluate(config: ConfigSource, *overrides: str) -> list[JsonObject]:
    """Sample and score the validation set. Gives a record for each data source and measure."""
    checked = _load_rl(config, overrides)
    from archspan.trainer import evaluation

    return evaluation.evaluate(checked)


def dry_run(config: ConfigSource, *overrides: str, supervised: bool = False) -> None:
    """Check the config, data, reward and layout without loading weights, and print what a run would do."""
    checked = _load_sft(config, overrides) if supervised else _load_rl(config, overrides)
    from archspan.trainer.dry_run import describe_run

    describe_run(checked)


def preview(config: ConfigSource, *overrides: str, rows: int = 3) -> None:
    """Print the first rows of an RL or SFT config as the model will see them, with the trained tokens marked."""
    silence_libraries()
    from archspan.recipes import load_either

    checked = load_either(config, overrides)
    from archspan.trainer import preview

    preview.preview(checked, rows)
