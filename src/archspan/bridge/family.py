"""What a model family declares, and the registry of families."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import transformers
from transformers.models.auto import modeling_auto

from archspan.bridge.mappings import OUTPUT_LAYER, Mapping, Same, Shape, Weight
from archspan.errors import UserError, suggest
from archspan.modeling.kinds.attention import Attention
from archspan.modeling.kinds.layer import Layer, Mixer, Sublayer
from archspan.modeling.kinds.mlp import MixtureOfExperts, Mlp, Router
from archspan.modeling.rope import Rope
from archspan.modeling.vision import Vision

if TYPE_CHECKING:
    from pathlib import Path

    from transformers import PreTrainedModel

    from archspan.bridge.source import Source
    from archspan.types import HfModule

FAMILIES: dict[str, type[Family]] = {}
CLASSIFIER = re.compile(r"For(Sequence|Token)Classification$")
FSDP_ADVICE = "Or train the model as it is, with engine.backend=fsdp."
HEADS = (Same(OUTPUT_LAYER, "lm_head.weight"), Same("score.weight", "score.weight"))


class FamilyError(UserError):
    """The family cannot run this config, which transformers itself can."""


def register[F: type[Family]](*architectures: str) -> Callable[[F], F]:
    """Make a family the one that serves these names in a config's `architectures`."""

    def add(family: F) -> F:
        FAMILIES.update(dict.fromkeys(architectures, family))
        return family

    return add


class Family:
    """A table of what one kind of model is in Megatron's terms. Subclasses say only what differs."""

    settings: dict[str, Any] = {}  # Megatron settings with fixed values
    fields: dict[str, str] = {}  # Megatron settings, and the config fields that give their values
    fixed: dict[str, Any] = {}  # config fields that would change the maths, and the one value we implement
    # Config fields that need no reading: they act through transformers' own modules, or not in training.
    covered: set[str] = set()
    renames: dict[str, str] = {}  # patterns in older tensor names, and what they are called here
    # Patterns in our names, and what vLLM and SGLang call them. `renames` undoes it.
    served: dict[str, str] = {}
    # Whether its experts are always stacks of [experts, inputs, outputs] in which gate and up take turns.
    # The servers then read them so too.
    interleaved_experts = False
    reads_config = True  # false where transformers itself runs the model
    prefix = "model."  # where the language model is in transformers' model
    head = "lm_head"  # the module that gives the logits
    outer: tuple[Mapping, ...] = ()  # the tensors around the layers, by their names after `prefix`
    layer: tuple[Mapping, ...] = ()  # the tensors of a layer
    router = Router()  # how a token chooses its experts
    vision: type[Vision] | None = None  # how images enter; with the tables above, one registration

    def __init__(self, skeleton: PreTrainedModel) -> None:
        """`skeleton` is transformers' model, without storage."""
        self.config = skeleton.config.get_text_config()
        self.language_model = skeleton.get_submodule(self.prefix.rstrip("."))
        for field, supported in self.fixed.items():
            if (value := getattr(self.config, field, supported)) != supported:
                raise FamilyError(
                    f"The model's config sets {field} to {value!r}, which changes its maths. "
                    f"The {type(self).__name__} family implements only {supported!r}. {FSDP_ADVICE}"
                )

    def configure(self) -> dict[str, Any]:
        """Megatron's settings. Override it for those that must be computed."""
        return self.settings | {
            setting: getattr(self.config, field) for setting, field in self.fields.items()
        }

    @property
    def layer_count(self) -> int:
        return self.config.num_hidden_layers

    def describe(self, layer: int) -> Layer:
        """What a layer is made of."""
        return Layer(mixer=self.mixer(layer), mlp=self.mlp(layer))

    def mixer(self, layer: int) -> Mixer:
        return Attention(**self.attention_fields(layer))

    def attention_fields(self, layer: int) -> dict[str, Any]:
        """Those that every kind of attention has."""
        settings = self.configured
        return {
            "heads": settings["num_attention_heads"],
            "key_heads": settings["num_query_groups"],
            "head_dim": settings["kv_channels"],
            "scale": self.attention_module(layer).scaling,  # with any correction that a RoPE scaling asks for
            "window": self.window(layer),
        }

    def attention_module(self, layer: int) -> HfModule:
        return self.language_model.layers[layer].self_attn

    def window(self, layer: int) -> int | None:
        """How many tokens a layer's query sees, itself included."""
        return None

    def mlp(self, layer: int) -> Sublayer:
        if any(name.endswith("experts") for name, _ in self.language_model.layers[layer].named_modules()):
            return MixtureOfExperts(**self.expert_fields())
        return Mlp(width=self.configured["ffn_hidden_size"])

    def expert_fields(self) -> dict[str, Any]:
        """Those that every kind of mixture has."""
        settings = self.configured
        shared = settings.get("moe_shared_expert_intermediate_size")
        return {
            "experts": settings["num_moe_experts"],
            "chosen": settings["moe_router_topk"],
            "width": settings.get("moe_ffn_hidden_size") or settings["ffn_hidden_size"],
            "shared": Mlp(width=shared) if shared else None,
            "router": self.router,
        }

    @cached_property
    def configured(self) -> dict[str, Any]:
        return self.configure()

    def ends(self) -> dict[str, Any]:
        """The blueprint's fields for what happens before and after the layers, such as `logit_cap`."""
        return {}

    def rope(self) -> Rope:
        return Rope(type(self.language_model.rotary_emb)(self.config))

    def shrink(self, config: dict[str, Any], text: dict[str, Any]) -> None:
        """For `verify --shrink`: make the sizes that only this family has small, after the usual ones."""

    def todays(self, name: str, shape: Shape) -> tuple[str, Shape]:
        """A stored tensor as the model knows it, where `renames` cannot say."""
        return name, shape

    def carries(self, name: str) -> bool:
        """Whether the model has no use for a stored tensor, which then goes into the export as it came."""
        return False

    def convert_source(self, source: Source) -> None:
        """Make an open source give the tensors that need more than a new name."""

    def revert_export(self, folder: Path) -> None:
        """Undo `convert_source` in a folder that has just been written. One rank calls it."""

    def served_name(self, name: str) -> str:
        for pattern, replacement in self.served.items():
            name = re.sub(pattern, replacement, name)
        return name

    def takes_adapter(self, weight: Weight) -> bool:
        return (
            weight.key.startswith("decoder.")
            and ".linear_" in weight.key
            and len(weight.shape) == 2
            and not weight.experts
        )

    def weights(self, shapes: dict[str, Shape]) -> Iterator[Weight]:
        """Every Megatron tensor of a model that has these Hugging Face tensors."""
        for mapping in self.outer:
            yield from mapping.weights("", self.prefix, shapes, self.config)
        for index in range(self.layer_count):
            for mapping in self.layer:
                yield from mapping.weights(
                    f"decoder.layers.{index}.", f"{self.prefix}layers.{index}.", shapes, self.config
                )
        for mapping in HEADS:
            yield from mapping.weights("", "", shapes, self.config)
        if self.vision:
            for mapping in self._vision_mappings(shapes):
                yield from mapping.weights("", "", shapes, self.config)

    def _vision_mappings(self, shapes: dict[str, Shape]) -> Iterator[Mapping]:
        """The tower is transformers' own, so its tensors keep their names."""
        for name in shapes:
            in_tower = name.startswith("model.") and not name.startswith(self.prefix)
            if in_tower and not name.endswith(".bias"):  # a weight's mapping covers its bias
                yield Same(name.replace("model.", "vision.", 1), name)


def find_family(architecture: str, has_vision: bool, fallback: type[Family] | None = None) -> type[Family]:
    """A classifier belongs to the family of the language model that it is built on.

    `fallback` serves a model that has no family.
    """
    family = FAMILIES.get(CLASSIFIER.sub("ForCausalLM", architecture))
    if fallback and (family is None or (has_vision and family.vision is None)):
        return fallback
    if family is None:
        kind = "vision-language model" if has_vision else "architecture"
        raise UserError(
            f"The {kind} {architecture} has no family in the bridge. {suggest(architecture, FAMILIES)}\n"
            + _remedy(architecture)
        )
    if has_vision and family.vision is None:
        raise UserError(
            f"{architecture} has a vision config here, but {family.__name__} is a text family. "
            "Running it as text only would ignore its images; register a family with `vision` set. "
            + FSDP_ADVICE
        )
    return family


def _remedy(architecture: str) -> str:
    library = f"transformers {transformers.__version__}"
    if not hasattr(transformers, architecture):
        return f"{library} lacks it too, and code from a model's folder is never run."
    generative = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
    if CLASSIFIER.sub("ForCausalLM", architecture) not in generative:
        return f"{library} has it, but not as a causal language model or an image-text model."
    return f"docs/bridge.md shows how to add one from a file of your own. {FSDP_ADVICE}"
