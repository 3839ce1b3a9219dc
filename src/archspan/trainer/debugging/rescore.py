"""Runs reward functions over a run's saved episodes. It loads no weights, and only reads the run folder."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import cache
from itertools import batched
from pathlib import Path

from archspan.bridge.folder import read_json
from archspan.bridge.source import Source
from archspan.config.load import load_config
from archspan.config.schema import Config
from archspan.data.dataset import Dataset, make_prompt
from archspan.data.encoder import Encoder
from archspan.errors import RunError, UserError
from archspan.files import import_file
from archspan.rewards.score import NOT_APPLICABLE, Score
from archspan.rewards.signature import TrainerState
from archspan.rollout.reward_arguments import RowFacts
from archspan.rollout.user_code import UserCode
from archspan.trainer.debugging import saved_episodes
from archspan.trainer.debugging.movements import Movements
from archspan.trainer.debugging.overrides import require_only
from archspan.trainer.run_files import RUN_FILE, read_records, step_of
from archspan.types import JsonObject

FOLDERS = {"train": "rollouts", "validation": "validation"}
CHANGEABLE = (
    *(
        f"reward.{key}"
        for key in ("function", "kwargs", "model_weight", "timeout_s", "workers", "concurrency")
    ),
    *(
        "algorithm.overlong_buffer",
        "algorithm.overlong_penalty",
        "data",
        "model.path",
        "rollout.environments",
    ),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
GROUPS_AT_A_TIME = 64

Group = list[JsonObject]


def rescore(run: Path, original: Config, config: Config, top: int) -> JsonObject:
    """`config` is the run's `original` one, with the overrides."""
    require_only(CHANGEABLE, original, config, "rescore")
    if not config.reward.functions:
        raise UserError(f"The run in {run} has no reward function to run again. Give one as reward.function.")
    files = {split: _episode_files(run / folder) for split, folder in FOLDERS.items()}
    if not any(files.values()):
        raise UserError(f"{run} has no saved episodes. trainer.saved_episodes sets how many a step keeps.")
    movements = Movements(top)
    with closing(_Scorer(run, original, config)) as scorer:
        for split, by_step in files.items():
            for step, path in by_step.items():
                for groups in batched(_groups(path), GROUPS_AT_A_TIME):
                    for group, rewards in zip(groups, scorer.score(split, step, groups), strict=True):
                        movements.add(split, step, group, rewards)
    return movements.summary() | {"notes": scorer.notes()}


def _episode_files(folder: Path) -> dict[int, Path]:
    return {step: path for path in sorted(folder.glob("step_*.jsonl")) if (step := step_of(path)) is not None}


def _groups(path: Path) -> Iterator[Group]:
    groups: dict[int, Group] = defaultdict(list)
    for saved in read_records(path):
        groups[saved["group"]].append(saved)
    return iter(groups.values())


class _Scorer:
    def __init__(self, run: Path, original: Config, config: Config) -> None:
        self.original, self.config, self.state = original, config, read_json(run / RUN_FILE)
        self.stretches = [
            (stretch["from_step"], load_config(Config, stretch["config"]))
            for stretch in self.state.get("settings", [])
        ]
        self.carried: Counter[str] = Counter()  # episodes, by the part of their reward that stays as saved
        self.errors: Counter[str] = Counter()
        self.scored = self.hidden = 0
        self.has_other_data = False
        for path in config.model.families:
            import_file(Path(path))
        with Source(config.model.path, weights=False).tokenizer_folder() as folder:
            sees_images = any((folder / name).exists() for name in PROCESSOR_FILES)
            self.encoder = Encoder(folder, config.data, sees_images, config.rollout.stop_tokens)
        self.rows = cache(self._read_rows)
        # Environments say which functions score a row. No agent or tool is needed.
        rollout = config.rollout.model_copy(update={"agent": None, "tools": []})
        self.user_code = UserCode(config.model_copy(update={"rollout": rollout}))

    def close(self) -> None:
        self.user_code.close()

    def _read_rows(self, split: str) -> tuple[Dataset, dict[int, int]]:
        """The data, and each row's index in it by its number in the files."""
        sources = self.config.data.train if split == "train" else self.config.data.val
        data = Dataset(sources, "train" if split == "train" else "test", self.encoder)
        skipped = set(data.overlong)
        numbers = [number for number in range(len(data) + len(skipped)) if number not in skipped]
        if split == "train":
            identity = self.state["identity"]
            now = {"data.train": data.fingerprint(), "data.train's other columns": data.task_fingerprint()}
            self.has_other_data = any(identity.get(key, value) != value for key, value in now.items())
        return data, {number: index for index, number in enumerate(numbers)}

    def _trained_with(self, step: int) -> Config:
        begun = [config for first, config in self.stretches if first <= max(step, 1)]
        return begun[-1] if begun else self.original

    def _steps(self, step: int) -> int:
        trainer = self._trained_with(step).trainer
        if not trainer.epochs or "trainer_state" not in self.user_code.rewards.needs:
            return trainer.steps
        steps = math.ceil(trainer.epochs * len(self.rows("train")[0]) / trainer.prompts_per_step)
        return min(steps, trainer.max_steps or steps)

    def score(self, split: str, step: int, groups: Sequence[Group]) -> list[list[float | None]]:
        """The groups' calls run side by side."""
        started = [self._start(split, step, group) for group in groups]
        return [
            [
                self._total(split, step, saved, score.result())
                for saved, score in zip(group, scores, strict=True)
            ]
            for group, scores in zip(groups, started, strict=True)
        ]

    def _start(self, split: str, step: int, group: Group) -> list[Future[Score]]:
        (data, indices), number, source = self.rows(split), group[0]["row"], group[0]["data_source"]
        record = data.record(indices[number]) if number in indices else None
        if record is None or str(record.row.task["data_source"]) != source:
            key = "data.train" if split == "train" else "data.val"
            raise UserError(
                f"Step {step} has episodes of row {number} of {source}, which {key} no longer has there. "
                f"Set {key} to the data that the run had."
            )
        state = TrainerState(group[0]["version"], self._steps(step))
        row = RowFacts(record, make_prompt(record, self.encoder), self.encoder, state)
        pool, functions = self.user_code.rewards, self.user_code.functions_for(row.prompt.task)
        signatures = [pool.signatures[index] for index in functions]
        for signature in signatures:
            if not signature.takes_group:
                signature.check_columns([self.config.data.prompt_key, *record.row.task["extra_info"]])
        described = [
            saved_episodes.describe(saved, row, signatures, self._trained_with(step)) for saved in group
        ]
        return pool.finish([pool.start(episode, functions) for episode in described])

    def _total(self, split: str, step: int, saved: JsonObject, score: Score) -> float | None:
        parts = saved_episodes.other_parts(saved, self._trained_with(step), self.config)
        if parts is None:
            self.hidden += 1
            return None
        if score.value is None and not (parts and score == NOT_APPLICABLE):
            self.errors[str(score.error)] += 1
            return None
        self.scored += 1
        self.carried.update(parts.keys())
        penalty = self.config.length_penalty(len(saved["response_ids"])) if split == "train" else 0.0
        return (score.value or 0.0) + sum(parts.values()) - penalty

    def notes(self) -> list[str]:
        notes = [
            f"In {count:,} episodes, {part} cannot be computed again. The saved value is part of the new reward."
            for part, count in self.carried.items()
        ]
        if self.hidden:
            notes.append(
                f"{self.hidden:,} episodes stay unscored: an agent's or a model's part was not saved."
            )
        has_agent = saved_episodes.has_own_agent(self.original) or self.original.rollout.tools
        if has_agent and "extra_info" in self.user_code.rewards.needs:
            notes.append(
                "`extra_info` has only the row's columns. What agents and tools added was not saved."
            )
        if self.has_other_data:
            notes.append(
                "The rows of data.train are not all as the run had them. Episodes are matched to them by number."
            )
        if self.errors:
            [(commonest, _)] = self.errors.most_common(1)
            failure = f"The reward failed for {self.errors.total():,} episodes. Most often:\n{commonest}"
            if not self.scored:
                raise RunError("\n".join([*notes, failure]))
            notes.append(failure)
        return notes
