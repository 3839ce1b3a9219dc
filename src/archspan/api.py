"""What the commands do, for Python. A config is a YAML file, a bundled recipe's name, or a dict."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from archspan.errors import UserError, suggest
from archspan.preload import preload_libraries
from archspan.quiet import silence_libraries
from archspan.types import JsonObject

if TYPE_CHECKING:
    from archspan.config.load import Override
    from archspan.config.schema import Config, RunConfig

ConfigSource = str | Path | JsonObject | None
Command = Literal["train", "sft", "dpo", "reward-model"]
Function = str | Callable[..., Any]


class Keywords(TypedDict, total=False):
    """Each replaces a key of the config, and takes what that key takes."""

    model: str | Path
    train_data: str | Path | Iterable[Any]
    val_data: str | Path | Iterable[Any]
    reward: Function | Sequence[Function] | Mapping[Function, float]
    agent: Function
    tools: Function | Sequence[Function]
    environments: Function | Mapping[str, Function]
    callbacks: object
    group_filter: object
    sampler: object


KEYS = {
    "model": "model.path",
    "train_data": "data.train",
    "val_data": "data.val",
    "reward": "reward.function",
    "agent": "rollout.agent",
    "tools": "rollout.tools",
    "environments": "rollout.environments",
    "callbacks": "trainer.callbacks",
    "group_filter": "trainer.group_filter",
    "sampler": "data.sampler",
}


def _overrides(overrides: Iterable[str], keywords: Keywords) -> "list[Override]":
    from archspan.config.load import Setting

    settings = []
    for name, value in keywords.items():
        if name not in KEYS:
            raise UserError(
                f"Unknown keyword {name}. {suggest(name, KEYS)} Any other setting is an override, "
                'such as "optim.lr=1e-5".'
            )
        settings.append(Setting(KEYS[name], str(value) if isinstance(value, Path) else value))
    return [*settings, *overrides]


def _load_rl(config: ConfigSource, overrides: "list[Override]") -> "Config":
    """Called before torch is imported, so that a typo is answered at once."""
    silence_libraries()
    from archspan.recipes import load_rl

    checked = load_rl(config or {}, overrides)
    preload_libraries()
    return checked


def _load[C: RunConfig](kind: type[C], config: ConfigSource, overrides: "Iterable[Override]") -> C:
    silence_libraries()
    from archspan.recipes import load

    checked = load(kind, config or {}, overrides)
    preload_libraries()
    return checked


def train(config: ConfigSource = None, *overrides: str, **keywords: Unpack[Keywords]) -> Path:
    """Run or resume RL, and give the folder of the final model."""
    checked = _load_rl(config, _overrides(overrides, keywords))
    from archspan.trainer import rl

    return rl.train(checked)


def sft(config: ConfigSource = None, *overrides: str, **keywords: Unpack[Keywords]) -> Path:
    """Run or resume supervised fine-tuning, and give the folder of the final model."""
    from archspan.config.schema import SftConfig

    checked = _load(SftConfig, config, _overrides(overrides, keywords))
    from archspan.trainer.sft import fine_tune

    return fine_tune(checked)


def dpo(config: ConfigSource = None, *overrides: str, **keywords: Unpack[Keywords]) -> Path:
    """Run or resume direct preference optimization, and give the folder of the final model."""
    from archspan.config.preferences import DpoConfig

    checked = _load(DpoConfig, config, _overrides(overrides, keywords))
    from archspan.trainer.preferences import train_dpo

    return train_dpo(checked)


def reward_model(config: ConfigSource = None, *overrides: str, **keywords: Unpack[Keywords]) -> Path:
    """Run or resume a reward model's training, and give its folder, which `reward.model` takes."""
    from archspan.config.preferences import RewardModelConfig

    checked = _load(RewardModelConfig, config, _overrides(overrides, keywords))
    from archspan.trainer.preferences import train_reward_model

    return train_reward_model(checked)


def evaluate(config: ConfigSource = None, *overrides: str, **keywords: Unpack[Keywords]) -> list[JsonObject]:
    """Sample and score the validation set. Gives a record for each data source and measure.

    `config` may also be a run folder, or a checkpoint or model in one, which is scored with that run's config.
    """
    from archspan.config.load import Setting
    from archspan.trainer.run_files import model_in, run_config

    # It is never read, so a config may lack it.
    settings: list[Override] = [Setting("data.train", "unused")]
    if isinstance(config, str | Path) and (found := run_config(Path(config).expanduser())):
        settings.append(Setting("model.path", str(config)))
        config = found
    checked = _load_rl(config, [*settings, *_overrides(overrides, keywords)])
    model = checked.model.model_copy(update={"path": model_in(checked.model.path)})
    from archspan.trainer import evaluation

    return evaluation.evaluate(checked.model_copy(update={"model": model}))


def rescore(run: str | Path, *overrides: str, top: int = 10, **keywords: Unpack[Keywords]) -> JsonObject:
    """Run a changed reward over a run's saved episodes, and give what moved."""
    from archspan.trainer.run_files import RUN_FILE, run_config

    folder = Path(run).expanduser()
    if not (folder / RUN_FILE).is_file():
        raise UserError(f"{folder} is not a run folder.")
    config = run_config(folder)
    original, changed = _load_rl(config, []), _load_rl(config, _overrides(overrides, keywords))
    from archspan.trainer.debugging import rescore

    return rescore.rescore(folder, original, changed, top)


def replay(run: str | Path, *overrides: str, step: int | None = None) -> JsonObject:
    """Run a kept step's updates again, by default the latest's. Gives their numbers beside the original ones."""
    silence_libraries()
    preload_libraries()
    from archspan.recipes import CONFIGS
    from archspan.trainer.debugging import replay
    from archspan.trainer.debugging.kept_step import read_kept

    folder = Path(run).expanduser().absolute()
    kept = read_kept(folder, step)
    return replay.replay(folder, kept, replay.configure(CONFIGS[kept["command"]], folder, kept, overrides))


def dry_run(config: ConfigSource, *overrides: str, command: Command = "train") -> None:
    """Check the config, data, reward and layout without loading weights, and print what a run would do."""
    from archspan.recipes import CONFIGS

    checked = _load(CONFIGS[command], config, overrides)
    from archspan.trainer.dry_run import describe_run

    describe_run(checked)


def plan(
    config: ConfigSource,
    *overrides: str,
    gpus: int = 1,
    gpu: str = "h100",
    gpus_per_node: int = 8,
    host_gib: int | None = None,
    lengths_from: str | Path | None = None,
    top: int = 3,
    command: Command | None = None,
) -> list[JsonObject]:
    """The fastest settings that fit, best first, each with its `overrides`, `peak_gib` and modelled `step_s`."""
    silence_libraries()
    preload_libraries()
    from archspan.planning.machine import Machine
    from archspan.planning.outcome import solve
    from archspan.recipes.problems import open_problem

    machine = Machine.named(gpu, gpus, gpus_per_node, host_gib)
    _, problem = open_problem(config or {}, overrides, machine, lengths_from, command)
    return solve(problem, top).records()


def preview(
    config: str | Path | JsonObject, *overrides: str, rows: int = 3, command: Command | None = None
) -> None:
    """Print the first rows of a config as the model will see them, with the trained tokens marked."""
    silence_libraries()
    from archspan.recipes import CONFIGS, command_of

    checked = _load(CONFIGS[command or command_of(config, overrides)], config, overrides)
    from archspan.trainer import preview

    preview.preview(checked, rows)
