"""What the commands do, for Python. A config is a YAML file, a bundled recipe's name, or a dict."""

from pathlib import Path
from typing import Any

from archspan.quiet import silence_libraries

ConfigSource = str | Path | dict[str, Any]


def _load(config: ConfigSource, overrides: tuple[str, ...], supervised: bool = False) -> Any:
    """Called before torch is imported, so that a typo is answered at once."""
    silence_libraries()
    from archspan.recipes import load_rl, load_sft

    return (load_sft if supervised else load_rl)(config, overrides)


def train(config: ConfigSource, *overrides: str) -> Path:
    """Run or resume RL, and give the folder of the final model."""
    checked = _load(config, overrides)
    from archspan.trainer import rl

    return rl.train(checked)


def sft(config: ConfigSource, *overrides: str) -> Path:
    """Run or resume supervised fine-tuning, and give the folder of the final model."""
    checked = _load(config, overrides, supervised=True)
    from archspan.trainer.sft import fine_tune

    return fine_tune(checked)


def evaluate(config: ConfigSource, *overrides: str) -> list[dict[str, Any]]:
    """Sample and score the validation set. Gives a record for each data source and measure."""
    checked = _load(config, overrides)
    from archspan.trainer import evaluation

    return evaluation.evaluate(checked)


def dry_run(config: ConfigSource, *overrides: str, supervised: bool = False) -> None:
    """Check the config, data, reward and layout without loading weights, and print what a run would do."""
    checked = _load(config, overrides, supervised)
    from archspan.trainer.dry_run import describe_run

    describe_run(checked)


def preview(config: ConfigSource, *overrides: str, rows: int = 3) -> None:
    """Print the first rows of an RL or SFT config as the model will see them, with the trained tokens marked."""
    silence_libraries()
    from archspan.recipes import load_either

    checked = load_either(config, overrides)
    from archspan.trainer import preview

    preview.preview(checked, rows)
