"""The jobs on preference pairs, and which job a config is for."""

from dataclasses import replace

from archspan.config.preferences import DpoConfig, PairConfig, RewardModelConfig
from archspan.config.schema import Config, RunConfig
from archspan.data.pairs import PairDataset, ScoredPairDataset
from archspan.errors import UserError
from archspan.trainer import console
from archspan.trainer.job import Job, RlJob
from archspan.types import JsonObject
from archspan.workers.memory import MemoryPlanner
from archspan.workers.roles import ACTOR, REFERENCE


class PairJob(Job):
    command: str
    row_noun = "pairs"
    train: PairDataset
    val: PairDataset

    def __init__(self, config: PairConfig) -> None:
        super().__init__(config)
        for name, bridge in self.bridges.items():
            # A reward model's sequences have one more token than their rows.
            if self.longest_row >= (fixed := bridge.architecture.fixed_up_to):
                raise UserError(
                    f"From {fixed:.0f} tokens on, the {name}'s RoPE scaling moves the positions of earlier tokens, so "
                    f"two responses cannot share a prompt. Set data.max_prompt_tokens below {fixed:.0f}."
                )
        if self.train.identical:
            console.note(
                f"In {self.train.identical:,} of {len(self.train):,} training pairs, chosen and rejected are the "
                "same tokens, so they show no preference."
            )

    def memory_planner(self, earlier: JsonObject | None = None) -> MemoryPlanner:
        longest_pair = max(self.train.longest_pair, self.val.longest_pair)
        return replace(super().memory_planner(earlier), longest_row=longest_pair)

    def identity(self) -> JsonObject:
        identity = super().identity()
        responses = identity.pop("data.train's other columns")
        return identity | {"command": self.command, "data.train's responses and other columns": responses}


class DpoJob(PairJob):
    command = "dpo"
    dataset_class = PairDataset

    def __init__(self, config: DpoConfig) -> None:
        super().__init__(config)
        if config.reference.path:
            self._check_vocabulary(REFERENCE)

    def identity(self) -> JsonObject:
        reference = self.bridges.get(REFERENCE, self.bridges[ACTOR])
        return super().identity() | {"reference.path": reference.source.fingerprint()}


class RewardModelJob(PairJob):
    command = "reward-model"
    dataset_class = ScoredPairDataset
    train: ScoredPairDataset

    def __init__(self, config: RewardModelConfig) -> None:
        super().__init__(config)
        actor, plain_rows = self.roles[ACTOR], self.train.plain_rows + self.val.plain_rows
        if 0 < plain_rows < len(self.train) + len(self.val):
            raise UserError(
                f"{plain_rows:,} rows are plain text and the others are chats, but a reward model reads one form. "
                "Set data.string_prompts=chat, which makes chats of them all."
            )
        assert actor.chat_defaults is not None
        defaults = replace(actor.chat_defaults, pad_id=self.train.pad_id)
        if plain_rows:
            defaults = replace(defaults, template=self.train.plain_template, template_kwargs={})
        self.roles[ACTOR] = replace(actor, chat_defaults=defaults)

    def _check_role(self, name: str) -> None:
        super()._check_role(name)
        architecture, labels = self.bridges[name].architecture.name, self.bridges[name].blueprint.labels
        if not architecture.endswith("ForSequenceClassification") or labels != 1:
            raise UserError(
                f"model.path is a {architecture} with {labels} label(s). A reward model starts from a language "
                "model, or from a sequence classifier with one label."
            )

    def identity(self) -> JsonObject:
        return super().identity() | {"whether the rows are plain text": bool(self.train.plain_rows)}


def open_job(config: RunConfig) -> Job:
    match config:
        case Config():
            return RlJob(config)
        case DpoConfig():
            return DpoJob(config)
        case RewardModelConfig():
            return RewardModelJob(config)
    return Job(config)
