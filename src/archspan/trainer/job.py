"""All that can be loaded and checked before any worker starts: the reward, the models' files, the data."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import torch

from archspan.algorithms.advantages import ESTIMATORS
from archspan.algorithms.losses import LOSSES
from archspan.bridge.chat_defaults import ChatDefaults
from archspan.bridge.layout import megatron_settings
from archspan.bridge.unbridged import Unbridged
from archspan.chat.messages import Options
from archspan.config.schema import Config, RunConfig, SftConfig
from archspan.data.dataset import Dataset
from archspan.data.encoder import Encoder
from archspan.data.order import rows_at
from archspan.errors import UserError, some, suggest
from archspan.files import find_function, import_file
from archspan.rollout.sampler.model import require_splittable
from archspan.rollout.servers.teacher import TeacherServer
from archspan.rollout.user_code import UserCode
from archspan.trainer import console
from archspan.trainer.hooks import Hooks
from archspan.trainer.identity import meaning_of
from archspan.types import JsonObject
from archspan.workers.memory import MemoryPlanner
from archspan.workers.roles import ACTOR, CRITIC, REFERENCE, REWARD_MODEL, TEACHER, roles_of
from archspan.workers.rollout_setup import reward_model_inputs


class Job:
    dataset_class = Dataset
    row_noun = "chats"

    def __init__(
        self,
        config: RunConfig,
        training: bool = True,
        needs_answer: Callable[[JsonObject], bool] = lambda task: False,
        template_kwargs: Callable[[JsonObject], Options] = lambda task: {},
    ) -> None:
        self.config = config
        for path in config.model.families:
            import_file(Path(path))
        if training:
            self.hooks = Hooks(config)
        self.roles = roles_of(config, training)
        self.bridges = {name: role.open() for name, role in self.roles.items()}
        for name, bridge in self.bridges.items():
            self._check_role(name)
            bridge.source.check()
        actor = self.bridges[ACTOR]
        stop_tokens = config.rollout.stop_tokens if isinstance(config, Config) else ()
        with actor.source.tokenizer_folder() as folder:
            self.encoder = Encoder(folder, config.data, actor.blueprint.vision is not None, stop_tokens)
        chat = ChatDefaults(
            self.encoder.templater.chat_template, config.data.template_kwargs, self.encoder.stop_ids
        )
        self.roles[ACTOR] = replace(self.roles[ACTOR], spare_ids=self._spare_ids(), chat_defaults=chat)
        read = partial(
            self.dataset_class,
            encoder=self.encoder,
            whole_chats=isinstance(config, SftConfig),
            needs_answer=needs_answer,
            template_kwargs=template_kwargs,
        )
        self.train = read(config.data.train if training else [], "train")
        self.val = read(config.data.val, "test")
        trainer = config.trainer
        self.steps = trainer.steps
        if trainer.epochs:
            self.steps = math.ceil(trainer.epochs * len(self.train) / trainer.prompts_per_step)
            self.steps = min(self.steps, trainer.max_steps or self.steps)
        new_tokens = config.rollout.max_new_tokens if isinstance(config, Config) else 0
        self.longest_row = max(self.train.longest, self.val.longest)
        self.longest_episode = self.longest_row + new_tokens
        self._check_rope(is_sampled=new_tokens > 0)
        self._check_positions(new_tokens)
        if training and config.data.weights:
            self._check_weights()
        self._report_data()

    def _spare_ids(self) -> tuple[int, ...]:
        known = {*self.encoder.tokenizer.get_vocab().values(), *self.encoder.stop_ids}
        return tuple(token for token in range(self.encoder.vocab_size) if token not in known)

    @property
    def banned_ids(self) -> list[int]:
        """What a server must not draw: image placeholders, and ids that have no token."""
        vision = self.bridges[ACTOR].blueprint.vision
        return [*(vision.reserved_ids if vision else ()), *self.roles[ACTOR].spare_ids]

    def _check_role(self, name: str) -> None:
        bridge, role = self.bridges[name], self.roles[name]
        if role.engine.backend == "megatron":
            try:
                megatron_settings(bridge.blueprint, role.layout, torch.float32, role.engine.megatron)
            except UserError as error:
                if role.section is None:
                    raise
                raise UserError(
                    f"The {name} ({role.layout}): {error}\nIts own settings go in {role.section}.parallel and "
                    f"{role.section}.engine."
                ) from None
        architecture, labels = bridge.architecture.name, bridge.blueprint.labels
        if name == ACTOR and labels and not role.as_classifier:
            raise UserError(
                f"model.path is a classifier ({architecture}). The policy must be a language model."
            )
        if role.section in (REFERENCE, TEACHER) and labels:
            raise UserError(
                f"{role.section}.path is a classifier ({architecture}). It must be a language model."
            )
        if name == REWARD_MODEL and not architecture.endswith("Classification"):
            raise UserError(f"reward.model is a {architecture}. It must be a sequence classifier.")
        if name in (CRITIC, REWARD_MODEL) and labels != 1:
            raise UserError(f"The {name} has {labels} labels. It must give one number.")

    def _check_vocabulary(self, name: str) -> None:
        bridge, ours = self.bridges[name], self.encoder.tokenizer.get_vocab()
        has_vision = self.encoder.processor is not None and bridge.blueprint.vision is not None
        with bridge.source.tokenizer_folder() as folder:
            encoder = Encoder(folder, self.config.data, has_vision)
        largest = max(token for token in ours.values() if token < self.encoder.vocab_size)
        if largest >= encoder.vocab_size or not ours.items() <= encoder.tokenizer.get_vocab().items():
            raise UserError(
                f"{self.roles[name].section}.path has another vocabulary than model.path. "
                f"The {name} reads the policy's ids."
            )

    def _check_rope(self, is_sampled: bool) -> None:
        for name, role in self.roles.items():
            fixed = self.bridges[name].architecture.fixed_up_to
            has_cache = is_sampled and name == ACTOR
            if self.longest_episode > fixed and (has_cache or role.engine.backend == "fsdp"):
                raise UserError(
                    f"Past {fixed} tokens the {name}'s RoPE scaling moves the positions of earlier tokens, which "
                    f"neither a cache nor FSDP's packs can follow. Episodes here reach {self.longest_episode}; "
                    "make them shorter."
                )

    def _check_positions(self, new_tokens: int) -> None:
        name = min(self.bridges, key=lambda role: self.bridges[role].architecture.max_positions)
        limit = self.bridges[name].architecture.max_positions
        if self.longest_episode <= limit:
            return
        if not new_tokens:
            remedy = f"Set data.max_prompt_tokens to {limit:.0f} or less, which skips the longer rows"
        elif self.longest_row < limit:
            remedy = (
                f"Set rollout.max_new_tokens to {limit - self.longest_row:.0f} or less, "
                "or lower data.max_prompt_tokens"
            )
        else:
            remedy = f"Lower data.max_prompt_tokens and rollout.max_new_tokens to {limit:.0f} together"
        raise UserError(
            f"Episodes here reach {self.longest_episode} tokens, but the {name} ({self.roles[name].path}) has "
            f"{limit:.0f} positions, by the max_position_embeddings and RoPE scaling in its config.json. {remedy}."
        )

    def _check_weights(self) -> None:
        weights, sources = self.config.data.weights, self.train.indices_by_source
        for name, weight in weights.items():
            if name not in sources and (weight or name not in self.train.overlong_by_source):
                raise UserError(
                    f"data.weights: no row that is trained on has the data_source {name!r}. {suggest(name, sources)}"
                )
        if lacking := [name for name in sources if name not in weights]:
            raise UserError(
                f"data.weights lacks {some(lacking)}. Give each source a weight; 0 leaves it out."
            )

    def _report_data(self) -> None:
        for name, data in (("training", self.train), ("validation", self.val)):
            if data.overlong:
                console.note(
                    f"Skipping {len(data.overlong):,} of {len(data) + len(data.overlong):,} {name} rows that are "
                    f"longer than data.max_prompt_tokens ({self.config.data.max_prompt_tokens}): {some(data.overlong)}."
                )
            for what, rows in sorted(data.dropped.items()):
                console.note(
                    f"The chat template drops {what} from {rows:,} of {len(data):,} {name} rows, so the model does "
                    "not see that. `archspan preview` shows rows; data.chat_template names another template."
                )
        if own := self.train.own_system_prompts + self.val.own_system_prompts:
            console.note(f"{own:,} rows keep their own system message, in place of data.system_prompt.")
        if self.train.wrapped:
            console.note(
                "String prompts become a user's message. data.string_prompts=raw uses them as they are."
            )
        if 0 < len(self.train) < self.config.trainer.prompts_per_step:
            console.note(f"There are only {len(self.train)} training rows, so each step repeats some.")

    def row_at(self, place: int) -> int:
        [row] = rows_at(place, 1, len(self.train), self.config.trainer.seed, self.config.data.shuffle)
        return row

    def validates_at(self, step: int) -> bool:
        trainer = self.config.trainer
        if not len(self.val) or not trainer.val_every:
            return False
        if step == 0:
            return trainer.val_at_start
        return step % trainer.val_every == 0 or step == self.steps

    def saves_at(self, step: int, best_step: int | None) -> bool:
        trainer = self.config.trainer
        if step == self.steps or (trainer.keep_best and step == best_step):
            return True
        return trainer.save_every > 0 and step % trainer.save_every == 0

    def memory_planner(self, earlier: JsonObject | None = None) -> MemoryPlanner:
        return MemoryPlanner(self.config, self.roles, self.bridges, self.longest_row, earlier)

    def identity(self) -> JsonObject:
        """What must not change in the course of a run, by the name that a user knows it under."""
        config = self.config
        lora = config.model.lora.model_dump(mode="json", exclude={"init"})  # which only a first step sees
        return {
            "command": "sft" if isinstance(config, SftConfig) else "train",
            "model.path": self.bridges[ACTOR].source.fingerprint(),
            "critic": self.bridges[CRITIC].source.fingerprint() if CRITIC in self.bridges else None,
            "model.path's config": self._model_config(ACTOR),
            "critic's config": self._model_config(CRITIC) if CRITIC in self.bridges else None,
            "model.lora": lora if config.model.lora.rank else None,
            "model.freeze_router": config.model.freeze_router,
            "model.freeze_vision": config.model.freeze_vision,
            "data.train": self.train.fingerprint(),
            "data.train's other columns": self.train.task_fingerprint(),
            "data.system_prompt": config.data.system_prompt,
            "data.shuffle": config.data.shuffle,
            "trainer.seed": config.trainer.seed,
        }

    def _model_config(self, role: str) -> JsonObject:
        return meaning_of(self.bridges[role].architecture.config.to_dict())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class RlJob(Job):
    config: Config

    def __init__(self, config: Config, training: bool = True) -> None:
        if training:
            find_function(config.algorithm.advantage, ESTIMATORS, "algorithm.advantage", "advantage")
            find_function(config.algorithm.loss, LOSSES, "algorithm.loss", "loss")
        with ExitStack() as stack:
            self.user_code = UserCode(config)
            stack.callback(self.user_code.close)
            super().__init__(config, training, self._needs_answer, self.user_code.admit)
            self.user_code.check_columns()
            self._check_models()
            if config.rollout.agent not in (None, "single_turn", "tools") or config.rollout.environments:
                self._allow_for_own_prompts()
            if training and config.teacher.teachers:
                self._assign_teachers()
                self._connect_teachers()
            stack.pop_all()

    def _assign_teachers(self) -> None:
        settings = self.config.teacher
        sources = [*self.train.indices_by_source, *self.val.indices_by_source]
        for source in settings.by_source:
            if source not in sources and source not in self.train.overlong_by_source:
                raise UserError(
                    f"teacher.by_source: no row has the data_source {source!r}. {suggest(source, sources)}"
                )
        teachers = settings.teachers.items()
        self.teacher_of_source = {
            source: name for source in sources for name, own in teachers if own == settings.of_source(source)
        }
        if lacking := sorted(set(sources) - self.teacher_of_source.keys()):
            raise UserError(
                f"teacher.by_source lacks {some(lacking)}. Add them, or set teacher.path for the rest."
            )

    def _connect_teachers(self) -> None:
        settings = self.config.teacher
        self.teacher_servers = {
            name: TeacherServer.connect(teacher.url, settings, self.encoder)
            for name, teacher in settings.teachers.items()
            if teacher.url
        }
        for server in self.teacher_servers.values():
            if server.max_tokens and self.longest_episode >= server.max_tokens:
                raise UserError(
                    f"Episodes here reach {self.longest_episode} tokens, but the teacher at {server.endpoint.url} "
                    f"takes fewer than {server.max_tokens}. Give it a longer context, or lower rollout.max_new_tokens."
                )

    def _needs_answer(self, task: JsonObject) -> bool:
        code = self.user_code
        return "ground_truth" in code.rewards.required and not code.agents.environments.of(task)

    def _allow_for_own_prompts(self) -> None:
        """An agent's first request to the gateway becomes the prompt, and can be longer than any row."""
        new_tokens = self.config.rollout.max_new_tokens
        architectures = [bridge.architecture for bridge in self.bridges.values()]
        positions = min(min(model.max_positions, model.fixed_up_to) for model in architectures)
        allowed = int(min(self.config.data.max_prompt_tokens + new_tokens, positions))
        self.longest_episode = max(self.longest_episode, allowed)
        self.longest_row = self.longest_episode - new_tokens

    def _check_models(self) -> None:
        bridges, encoder = self.bridges, self.encoder
        self.reward_model_inputs = reward_model_inputs(self.config)
        for name, role in self.roles.items():
            if name not in (ACTOR, REWARD_MODEL) and role.path != self.config.model.path:
                self._check_vocabulary(name)
        if self.config.rollout.tp > 1:
            require_splittable(bridges[ACTOR].architecture.skeleton, self.config.rollout.tp)
        family = bridges[ACTOR].architecture.family
        has_servers = self.config.rollout.backend != "builtin"
        if has_servers and isinstance(family, Unbridged) and family.conversions.converts_values:
            raise UserError(
                f"transformers rearranges the tensors of {bridges[ACTOR].architecture.name} as it loads them, "
                "which a weight update cannot undo for servers. Set rollout.backend=builtin."
            )
        agents = self.user_code.agents
        if agents.has_turns and encoder.templater.chat_template:
            encoder.check_template(with_tools=agents.has_tools)
        if agents.has_tools and not encoder.chat.template.shows_tools:
            console.note(
                "This chat template does not show tools to the model. Describe them in your prompts."
            )

    def __exit__(self, *_: object) -> None:
        self.user_code.close()
