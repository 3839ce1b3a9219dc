"""What a config means: the family, every tensor, and the blueprint of the Megatron model."""

from __future__ import annotations

import copy
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from archspan.bridge.config_fields import reading_every_field
from archspan.bridge.expert_lora import Stack, find_stacks, unstack
from archspan.bridge.family import CLASSIFIER, Family, find_family
from archspan.bridge.folder import architecture_of, read_config
from archspan.bridge.lora import Adapter, Lora, factor_name
from archspan.bridge.mappings import Shape, Weight
from archspan.bridge.state_dict_adapter import Part, find_parts
from archspan.bridge.unbridged import Unbridged
from archspan.errors import UserError, some
from archspan.modeling.blueprint import AdapterPlan, Blueprint
from archspan.modeling.rope import fixed_up_to, max_positions

HEAD = "lm_head.weight"


class Architecture:
    def __init__(
        self,
        folder: Path,
        value_head: bool = False,
        lora: Lora | None = None,
        any_family: bool = False,
        adapter: Adapter | None = None,
        family: type[Family] | None = None,
        as_classifier: bool = False,
    ) -> None:
        """With `value_head`, a language model gets one output a token in place of its vocabulary.

        With `as_classifier`, it becomes transformers' sequence classifier with one label, and is exported as that.
        With `any_family`, a model needs no family. It then has no Megatron form. `family` overrides the choice.
        `adapter` is one that the model comes with. `lora` goes on from it; without `lora`, it is merged in.
        """
        self.name, has_vision = architecture_of(folder)
        family = family or find_family(self.name, has_vision, Unbridged if any_family else None)
        self.config = read_config(folder)
        becomes_classifier = as_classifier and not CLASSIFIER.search(self.name)
        if becomes_classifier:
            self.name = _classifier_for(self.name, self.config, has_vision)
            self.config.architectures, self.config.num_labels = [self.name], 1
        self.skeleton = _skeleton(self.name, self.config)
        self.family = family(self.skeleton)
        self.text_config = self.family.config

        self.is_classifier = bool(CLASSIFIER.search(self.name))
        if not self.is_classifier and self.family.head not in dict(self.skeleton.named_modules()):
            raise UserError(
                f"{self.name} has no lm_head, so it is not a causal language model that can be trained here."
            )
        embedding = self.skeleton.get_input_embeddings().weight
        self.embedding = next(
            name for name, tensor in self.skeleton.named_parameters() if tensor is embedding
        )
        self.head_is_embedding = (
            not self.is_classifier and self.skeleton.get_submodule(self.family.head).weight is embedding
        )
        self._factor_parts: dict[str, list[Part]] = {}  # of the stacks' factors
        in_memory = self._parts_in_memory()
        # By the families' names.
        self.shapes = {part.name: part.shape for parts in in_memory.values() for part in parts}
        self.new_head: dict[str, Shape] = {}
        if value_head and not self.is_classifier:
            self._replace_head()
        if becomes_classifier:
            self.new_head = {name: shape for name, shape in self.shapes.items() if name.startswith("score.")}

        self.weights = list(self.family.weights(self.shapes))
        mapped = {rows.name for weight in self.weights for rows in weight.rows}
        if dropped := [name for name in self.shapes if name not in mapped]:
            raise UserError(f"The {family.__name__} family has no mapping for {some(dropped)}.")
        self.lora = lora
        self.stacks = find_stacks(self.family.language_model, self.family.prefix, in_memory)
        self.source_adapter = self._fit_adapter(adapter) if adapter else None
        self.adapter_shapes: dict[str, Shape] = {}  # by the families' names, so with experts one by one
        self.factor_shapes: dict[str, Shape] = {}  # the same factors, with experts stacked
        self.adapted: list[str] = []  # the weights and stacks that have adapters
        self.blueprint = self._blueprint()
        if lora:
            self._add_adapters(lora)

    def _parts_in_memory(self) -> dict[str, list[Part]]:
        return self.find_parts(
            {name: tuple(tensor.shape) for name, tensor in self.skeleton.state_dict().items()}
        )

    def _replace_head(self) -> None:
        self.new_head = {"score.weight": (1, self.text_config.hidden_size), "score.bias": (1,)}
        body = {name: shape for name, shape in self.shapes.items() if not self.is_in_head(name)}
        self.shapes = body | self.new_head

    def is_in_head(self, name: str) -> bool:
        """Of a tensor under any of its names."""
        today, _ = self.family.todays(name, ())
        return name == HEAD or any(own.startswith(f"{self.family.head}.") for own in (name, today))

    def _adaptable_weights(self) -> list[Weight]:
        return [weight for weight in self.weights if self.family.takes_adapter(weight)]

    def _fit_adapter(self, adapter: Adapter) -> Adapter:
        """The adapter under today's names, if this model has a place for all of it."""
        parts_of = self.find_parts(dict.fromkeys(adapter.weight_names, ()))
        adapter = adapter.renamed({stored: part.name for stored, (part,) in parts_of.items()})
        places = {rows.name for weight in self._adaptable_weights() for rows in weight.rows}
        names = adapter.weight_names
        modules = [name.removesuffix(".weight") for name in names if name not in places]
        if unplaced := [module for module in modules if module not in self.stacks]:
            raise UserError(
                f"The adapter is on modules of {self.name} that take none here: {some(unplaced)}. "
                "Merge it with PEFT's merge_and_unload, and name the merged model."
            )
        for name in names:
            a, b = adapter.factors(name)
            rank = a.shape[-2]
            stack = self.stacks.get(name.removesuffix(".weight"))
            fitting = stack.factor_shapes(rank) if stack else Lora(rank).shapes(name, self.shapes[name])
            fitting_a, fitting_b = (fitting[factor_name(name, letter)] for letter in "AB")
            if (a.shape, b.shape) != (fitting_a, fitting_b):
                raise UserError(
                    f"The adapter's factors for {name} are {list(b.shape)} and {list(a.shape)}, but the weight "
                    f"needs {list(fitting_b)} and {list(fitting_a)}. It belongs to another base model."
                )
        return unstack(adapter, self.stacks)

    def _add_adapters(self, lora: Lora) -> None:
        start = self.source_adapter
        if start and start.rank > lora.rank:
            raise UserError(
                f"model.lora.rank is {lora.rank}, but the adapter in model.path has rank {start.rank}. "
                f"Set {start.rank} or more, or leave model.lora out to train it as it is."
            )
        already_adapted = set(start.weight_names) if start else set()
        expert_targets = sorted({target for stack in self.stacks.values() for target in stack.targets})
        for weight, names in lora.adapted(self._adaptable_weights(), already_adapted, expert_targets).items():
            self.weights += lora.factors(weight, names)
            self.adapted += names
            for name in names:
                self.adapter_shapes |= lora.shapes(name, self.shapes[name])
            owners = []
            for rows in weight.rows:
                owner = names.index(rows.name) if rows.name in names else -1
                owners += [owner] * rows.count
            self.blueprint.adapters[weight.key] = AdapterPlan(lora.rank, lora.scale, len(names), owners)
        self.factor_shapes |= self.adapter_shapes
        stacks = [
            stack
            for stack in self.stacks.values()
            if stack.parts[0].name in already_adapted or set(stack.targets) & set(lora.targets or ())
        ]
        self._add_expert_adapters(lora, stacks)

    def _add_expert_adapters(self, lora: Lora, stacks: list[Stack]) -> None:
        for stack in stacks:
            self.adapted.append(stack.name)
            self.factor_shapes |= stack.factor_shapes(lora.rank)
            self._factor_parts |= stack.factor_parts(lora.rank)
        for parts in self._factor_parts.values():
            self.adapter_shapes |= {part.name: part.shape for part in parts}
        stack_of = {part.name: stack for stack in stacks for part in stack.parts}
        for weight in list(self.weights):
            if weight.rows and (owner := stack_of.get(weight.rows[0].name)):
                self.weights += owner.factors(weight, lora.rank)
                self.blueprint.adapters[weight.key] = AdapterPlan(lora.rank, lora.scale, parts=1, owners=[])

    def find_parts(self, shapes: dict[str, Shape]) -> dict[str, list[Part]]:
        """The family's tensors inside each of these stored ones."""
        renames = dict(self.family.renames)
        if self.head_is_embedding:
            renames[f"^{re.escape(HEAD)}$"] = self.embedding
        todays = {name: self.family.todays(name, shape) for name, shape in shapes.items()}
        hidden_size, interleaved = self.text_config.hidden_size, self.family.interleaved_experts
        parts_of = find_parts(dict(todays.values()), renames, hidden_size, interleaved)
        return {name: self._factor_parts.get(name, parts_of[today]) for name, (today, _) in todays.items()}

    @property
    def becomes_classifier(self) -> bool:
        """Its source is a language model."""
        return self.is_classifier and bool(self.new_head)

    @property
    def adapted_projections(self) -> tuple[str, ...]:
        """Such as `q_proj`."""
        return tuple(sorted({name.split(".")[-2] for name in self.adapted}))

    @property
    def forward_kind(self) -> str:
        return "vision-language" if self.family.vision else "text"

    @property
    def fixed_up_to(self) -> float:
        return fixed_up_to(self.text_config)

    @property
    def max_positions(self) -> float:
        return max_positions(self.text_config)

    @property
    def parameters(self) -> int:
        return sum(torch.Size(shape).numel() for shape in self.shapes.values())

    def summary(self) -> dict[str, Any]:
        blueprint = self.blueprint
        settings = {
            name: type(value).__name__ if callable(value) else value
            for name, value in blueprint.settings.items()
        }
        return {
            "architecture": self.name,
            "family": type(self.family).__name__,
            "forward": self.forward_kind,
            "parameters": self.parameters,
            "vocab_size": blueprint.vocab_size,
            "tied_embeddings": blueprint.tied,
            "rope": self.text_config.rope_parameters,
            "sliding_windows": sorted(set(filter(None, blueprint.windows))),
            "mixers": dict(Counter(type(layer.mixer).__name__ for layer in blueprint.layers)),
            "expert_layers": sum(blueprint.sparse),
            "biases": sorted(blueprint.biases),
            "megatron_config": settings,
        }

    def _blueprint(self) -> Blueprint:
        family, config = self.family, self.text_config
        keys = {weight.key for weight in self.weights}
        biases = [key for key in keys if key.endswith(".bias") and not key.startswith("vision.")]
        labels = self.shapes["score.weight"][0] if "score.weight" in self.shapes else None
        language_model = family.prefix.split(".")[1]
        with reading_every_field(family):
            settings, ends = family.configured, family.ends()
            layers = [family.describe(index) for index in range(family.layer_count)]
        return Blueprint(
            settings=settings,
            vocab_size=config.vocab_size,
            tied=self.head_is_embedding and not labels,
            pad_id=getattr(self.skeleton.get_input_embeddings(), "padding_idx", None),
            rope=family.rope,
            layers=layers,
            biases={key.split(".")[-2] for key in biases},
            labels=labels,
            vision=family.vision(self.skeleton.base_model, language_model) if family.vision else None,
            **ends,
        )


def _classifier_for(architecture: str, config: transformers.PreTrainedConfig, has_vision: bool) -> str:
    name = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type)
    if name is None or has_vision:
        raise UserError(
            f"transformers {transformers.__version__} has no sequence classifier of text for {architecture}. "
            "Start the reward model from another model."
        )
    return name


def _skeleton(architecture: str, config: transformers.PreTrainedConfig) -> transformers.PreTrainedModel:
    """transformers' model without storage. It says which tensors exist, and their shapes."""
    kind = getattr(transformers, architecture, None)
    if kind is None or not isinstance(config, kind.config_class):
        raise UserError(
            f"transformers {transformers.__version__} has no {architecture} of model_type {config.model_type}. "
            "Code from a model's folder is never run."
        )
    try:
        with torch.device("meta"):
            return kind._from_config(copy.deepcopy(config))
    except Exception as error:  # a bad value can fail anywhere in a constructor
        raise UserError(f"transformers cannot build {architecture} from this config: {error!r}") from error
