"""Chooses how to run a model that nobody has tested here, by comparing each faster way with transformers alone.

The model is the run's own, in float32 whatever the run's dtype, since bfloat16's rounding would hide a small fault.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from archspan.batch.episode import Episode, Prompt
from archspan.bridge.architecture import Architecture
from archspan.bridge.base import Bridge
from archspan.bridge.unbridged import Unbridged
from archspan.device import current_device
from archspan.engine.fsdp.mode import PACKED, Mode
from archspan.engine.fsdp.model import FsdpModel
from archspan.engine.fsdp.units import find_layers
from archspan.engine.hugging_face import HuggingFaceModel, long_windows
from archspan.engine.protocol import Engine, Head, Tensors
from archspan.errors import UserError

# The tests compare these with transformers on packs, for every config that their families accept.
TESTED_ON_PACKS = frozenset(
    {
        "deepseek_v3",
        "glm4_moe",
        "idefics3",
        "llama",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen2_5_vl",
        "qwen2_moe",
        "qwen3",
        "qwen3_moe",
        "qwen3_vl",
        "qwen3_vl_moe",
        "smolvlm",
    }
)
PACKS = Mode(PACKED, fused_head=True)
OUTPUT_GAP = 1e-3  # of any token's log-prob, entropy or value
GRADIENT_GAP = 2e-3  # of any tensor's gradient, as a share of its norm
NOISE = 1e-5  # as a share of the whole gradient's norm. Some gradients are 0 but for rounding.
WINDOW = 8  # the model's windows are cut to this, so that short episodes go past them
LONGEST = 48
RESPONSE = 8


class Trial(Engine, Protocol):
    """An FSDP engine in float32, with short windows and no optimizer state."""

    bridge: Bridge
    model: FsdpModel
    local: dict[str, Tensor]  # this rank's shards
    trained: dict[str, Tensor]


Build = Callable[[Mode], Trial]


class Measured(NamedTuple):
    outputs: Tensor
    gradients: list[Tensor]  # this rank's shards


def is_tested(architecture: Architecture) -> bool:
    has_family = not isinstance(architecture.family, Unbridged)
    return has_family and architecture.config.model_type in TESTED_ON_PACKS


def may_be_packed(architecture: Architecture) -> bool:
    """As far as is known before the check at start-up."""
    return is_tested(architecture) or not _why_not_packable(architecture)


def choose_mode(architecture: Architecture, build: Build) -> Mode:
    """Every rank calls this, and gets the same answer."""
    if is_tested(architecture):
        return PACKS
    proof = _Proof(architecture, build)
    mode = proof.plain
    proof.require_causal()
    reason = _why_not_packable(architecture) or proof.fault_of(replace(PACKS, in_root=mode.in_root))
    if not reason:
        return replace(PACKS, in_root=mode.in_root)
    mode = replace(mode, why_not_packed=reason)
    steps: list[dict[str, object]] = [{"fused_head": True}, {"padded": True}]
    if _may_use_sdpa(architecture):
        steps.append({"attention": "sdpa"})
    for step in steps:
        faster = replace(mode, **step)  # type: ignore[arg-type]
        if not proof.fault_of(faster):
            mode = faster
    return mode


def _why_not_packable(architecture: Architecture) -> str | None:
    """What short episodes of text could fail to show."""
    skeleton = architecture.skeleton
    layer_types = getattr(skeleton.config.get_text_config(), "layer_types", None) or ()
    kinds = set(layer_types) - {"full_attention", "sliding_attention", "attention"}
    if kinds:
        return f"it has layers of the kind {' and '.join(sorted(map(str, kinds)))}"
    has_convolutions = any(isinstance(own, nn.Conv1d) for own in architecture.family.language_model.modules())
    if has_convolutions or (getattr(skeleton, "_is_stateful", False) and not layer_types):
        return "it has recurrent or convolutional layers"
    if not skeleton._supports_attention_backend:
        return "its attention cannot be replaced"
    if fields := long_windows(skeleton.config.get_text_config(), WINDOW):
        return f"the check cannot shorten its {' and '.join(sorted(fields))}"
    if architecture.blueprint.vision:
        return "its images have not been tested on packs"
    return None


def _may_use_sdpa(architecture: Architecture) -> bool:
    """transformers' SDPA leaves out a cap on the scores, which shows only when they are large."""
    config = architecture.skeleton.config.get_text_config()
    is_capped = any("attn" in key and "cap" in key and value for key, value in vars(config).items())
    return architecture.skeleton._supports_sdpa and not is_capped


class _Proof:
    def __init__(self, architecture: Architecture, build: Build) -> None:
        self.name, self.build, self.rng = architecture.name, build, random.Random(0)
        blueprint = architecture.blueprint
        self.head = Head("values" if blueprint.labels else "logprobs", temperature=0.8)
        config = architecture.config
        special = {
            value for key, value in vars(config).items() if "token_i" in key and isinstance(value, int)
        }
        # Special tokens, which may stand for images or sound, tend to come last.
        self.words = [word for word in range(blueprint.vocab_size * 3 // 4) if word not in special]
        longest = int(min(LONGEST, architecture.max_positions, architecture.fixed_up_to))
        prompts = [Prompt(self._text(length)) for length in (max(1, longest - RESPONSE), 5)]
        self.episodes = [Episode(prompts[index], self._text(RESPONSE - index)) for index in (0, 0, 1)]
        self.engine: Trial | None = None
        self.plain = Mode()
        self.reference = self._measure_reference()

    def _text(self, length: int) -> list[int]:
        return self.rng.choices(self.words, k=length)

    def _engine(self) -> Trial:
        if self.engine is None:
            self.engine = self.build(self.plain)
            generator = torch.Generator().manual_seed(0)
            for name, local in self.engine.local.items():
                if name.startswith("score.") and self.engine.bridge.architecture.new_head:
                    local.copy_(torch.randn(local.shape, generator=generator) / local.shape[-1] ** 0.5)
        return self.engine

    def _measure_reference(self) -> Measured:
        """A layer can be a unit if text runs it, and nothing else reads its weights."""
        idle = _watch_layers(self._engine().model)
        names = frozenset(idle)
        sums = _sums(self._engine())
        reference = self._measure(self.plain)
        self.plain = Mode(in_root=frozenset(idle))
        if isinstance(reference, str):
            self.plain = Mode(in_root=names)
            reference = self._measure(self.plain)
        if isinstance(reference, str):
            raise UserError(f"{self.name} cannot be trained here: on a sequence of text {reference}.")
        if _largest((_sums(self._engine()) - sums).abs().max()) > 0:
            raise UserError(f"{self.name} cannot be trained here: its forward changes its own weights.")
        return reference

    def _measure(self, mode: Mode) -> Measured | str:
        """Or else what went wrong. All ranks have the same episodes, so they fail alike."""
        engine = self._engine()
        try:
            engine.model.use(mode)
            if engine.trained:
                result = engine.forward_backward([self.episodes], self.head, self._loss)
            else:
                result = engine.forward([self.episodes], self.head)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model can fail in any way
            self.engine = None  # FSDP is left in the middle of a pass
            return f"it fails with {type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
        gradients = [local.grad for local in engine.trained.values() if local.grad is not None]
        engine.drop_gradients()
        return Measured(_joined(result.outputs), gradients)

    def _loss(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensors]:
        outputs = batch[self.head.output]
        return outputs.square().sum() + outputs.sum(), {}

    def fault_of(self, mode: Mode) -> str | None:
        found = self._measure(mode)
        if isinstance(found, str):
            return f"on packs {found}"
        gap = _largest((found.outputs - self.reference.outputs).abs().max())
        if not gap <= OUTPUT_GAP:
            return f"on packs a token's result differs from transformers' by {gap:.2g}"
        if not found.gradients:
            return None
        pairs = zip(found.gradients, self.reference.gradients, strict=True)
        squares = torch.stack(
            [torch.stack([(ours - own).norm(), own.norm()]) for ours, own in pairs]
        ).square()
        dist.all_reduce(squares)
        errors, norms = squares.sqrt().unbind(1)
        if not (errors <= GRADIENT_GAP * norms + NOISE * norms.norm()).all():
            return "on packs its gradient differs from transformers'"
        return None

    def require_causal(self) -> None:
        """Two responses that differ only after a point must agree up to it."""
        prompt, start = self.episodes[-1].prompt, self._text(RESPONSE // 2)
        episodes = [Episode(prompt, start + self._text(RESPONSE)) for _ in range(2)]
        first, second = self._engine().forward([episodes], self.head).outputs
        gap = _largest((first[self.head.output] - second[self.head.output])[: len(start)].abs().max())
        if not gap <= OUTPUT_GAP / 10:
            raise UserError(
                f"{self.name} is not causal: later tokens change an earlier one's result by {gap:.2g}. "
                "If its config has is_decoder or causal, set that to true."
            )


def _watch_layers(model: HuggingFaceModel) -> set[str]:
    """The layers' names. Each leaves the set when its layer runs."""
    layers = find_layers(model)
    idle = set(layers)
    for name, layer in layers.items():
        layer.register_forward_pre_hook(lambda *_, name=name: idle.discard(name))
    return idle


def _sums(engine: Trial) -> Tensor:
    return torch.stack([local.float().nan_to_num(0, 0, 0).sum() for local in engine.local.values()])


def _joined(outputs: list[Tensors]) -> Tensor:
    return torch.cat([tensor.flatten() for own in outputs for tensor in own.values()])


def _largest(gap: Tensor) -> float:
    """Over the ranks."""
    gap = gap.nan_to_num(nan=torch.inf).to(current_device())
    dist.all_reduce(gap, dist.ReduceOp.MAX)
    return gap.item()
