"""transformers' own model, fed with packs: our attention, our head, and any adapters."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from archspan.batch.episode import Episode
from archspan.batch.pack import MASKED, Pack, pack
from archspan.bridge.architecture import Architecture
from archspan.device import choose_experts, current_device, to_device
from archspan.engine.protocol import Head, Tensors
from archspan.ops.attention import Plan, attention
from archspan.ops.attention.transformers_layers import settings_of
from archspan.ops.head import logprobs_and_entropy
from archspan.ops.transformers_layers import fuse_layers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

PACKED = "archspan_packed"
# Counts of tokens in a config, past which attention works differently.
WINDOW_KEYS = (
    "sliding_window",
    "sliding_window_size",
    "window_size",
    "attention_window_size",
    "keep_window_size",
    "attention_chunk_size",
    "index_topk",
    "floor_scale",
)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: object
) -> tuple[Tensor, None]:
    scoring, window = settings_of(module, query, options)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    owner: PackedTransformer = vars(module)["packed"]
    return attention(query, key, value, owner.plan(window), scoring)[None], None


transformers.AttentionInterface.register(PACKED, _attention)


def _without_storage(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
    if parameter is None or parameter.is_meta:
        return None
    return nn.Parameter(parameter.to("meta"))


def _shorten_windows(config: "PreTrainedConfig", limit: int) -> None:
    """A window that holds all of the model's positions is never reached, and stays."""
    positions = getattr(config, "max_position_embeddings", None) or math.inf
    for key in WINDOW_KEYS:
        if limit < (getattr(config, key, None) or 0) < positions:
            setattr(config, key, limit)


class PackedTransformer(nn.Module):
    """Its parameters are built without storage, and its buffers with."""

    def __init__(self, architecture: Architecture, dtype: torch.dtype, max_window: int | None = None) -> None:
        super().__init__()
        self.blueprint, self.adapters_on, skeleton = architecture.blueprint, True, architecture.skeleton
        config = copy.deepcopy(skeleton.config)
        if max_window:
            _shorten_windows(config.get_text_config(), max_window)
        with (
            no_init_weights(),
            nn.modules.module.register_module_parameter_registration_hook(_without_storage),  # type: ignore[arg-type]
        ):
            self.model = type(skeleton)._from_config(config, dtype=dtype)
            self.model.eval()
            if architecture.new_head:
                del self.model.lm_head
                self.model.score = nn.Linear(architecture.text_config.hidden_size, 1, dtype=dtype)
            for name, (rows, columns) in architecture.adapter_shapes.items():
                path, factor, _ = name.rsplit(".", 2)
                self.model.get_submodule(path).add_module(
                    factor, nn.Linear(columns, rows, False, dtype=dtype)
                )
        if not self.blueprint.labels:
            self.model.tie_weights()
        for module in self.model.modules():
            if architecture.lora and hasattr(module, "lora_A"):
                module.register_forward_hook(
                    partial(self._adapt, architecture.lora.alpha / architecture.lora.rank)
                )
        self.decoder_name = architecture.family.prefix.rstrip(".")
        self.decoder.config._attn_implementation = PACKED
        for module in self.decoder.modules():
            vars(module)["packed"] = self
        choose_experts(self.model, 2)
        fuse_layers(self.decoder)

    @property
    def decoder(self) -> "PreTrainedModel":
        return self.model.get_submodule(self.decoder_name)

    def _adapt(self, scale: float, linear: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if not self.adapters_on:
            return output
        down, up = linear.get_submodule("lora_A"), linear.get_submodule("lora_B")
        return output + scale * up(down(inputs[0]))

    def plan(self, window: int | None) -> Plan:
        """For the pack in hand, which stays until its backward pass is done."""
        if window not in self.plans:
            self.plans[window] = Plan(self.trees, window, current_device())
        return self.plans[window]

    def forward(self, episodes: Sequence[Episode], head: Head, unpacked: bool = False) -> Tensors:
        if unpacked:
            return self._unpacked_forward(episodes)
        vision, device = self.blueprint.vision, current_device()
        packed = pack(episodes, vision=vision, score_last=head.last_token_only)
        self.trees, self.adapters_on = packed.trees, head.adapters
        self.plans: dict[int | None, Plan] = {}
        hidden = self.model.base_model(
            input_ids=to_device(packed.tokens[None], device),
            position_ids=to_device(packed.positions.unsqueeze(-2), device),
            use_cache=False,
            **_images(packed),
        ).last_hidden_state[0]
        if vision and not packed.images:  # every rank must have a gradient for every parameter
            in_decoder = set(self.decoder.parameters())
            tower = [tensor for tensor in self.model.base_model.parameters() if tensor not in in_decoder]
            hidden = hidden + sum(0 * parameter.flatten()[0] for parameter in tower)
        sources = packed.sources
        is_kept = sources != MASKED
        kept = to_device(torch.arange(len(sources))[is_kept], device)
        rows = to_device(sources[is_kept], device)
        targets = to_device(packed.targets[is_kept], device)
        outputs = self._head(hidden[rows], targets, head)
        return {
            name: output.new_zeros(len(sources), *output.shape[1:]).index_copy(0, kept, output)
            for name, output in outputs.items()
        }

    def _head(self, hidden: Tensor, targets: Tensor, head: Head) -> Tensors:
        if head.output == "values":
            return {"values": self.model.score(hidden).float()}
        config, output = self.decoder.config, self.model.get_output_embeddings()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        weight, hidden = output.weight, hidden * scale
        if output.bias is not None:  # as one more column
            weight = torch.cat([weight, output.bias[:, None]], dim=1)
            hidden = nn.functional.pad(hidden, (0, 1), value=scale)
        cap = getattr(config, "final_logit_softcapping", None)
        logprobs, entropy = logprobs_and_entropy(
            hidden, weight, targets, len(weight), head.temperature, cap=cap
        )
        return {"logprobs": logprobs, "entropy": entropy}

    def _unpacked_forward(self, episodes: Sequence[Episode]) -> Tensors:
        """Log-probs as transformers alone gives them, one sequence at a time."""
        self.decoder.config._attn_implementation = "eager"
        parts = []
        for episode in episodes:
            ids = torch.tensor(
                [episode.prompt.ids.tolist() + episode.response_ids.tolist()], device=current_device()
            )
            logits = self.model(ids, use_cache=False).logits[0, len(episode.prompt.ids) - 1 : -1]
            parts.append(logits.float().log_softmax(-1)[range(len(logits)), episode.response_ids.tolist()])
        self.decoder.config._attn_implementation = PACKED
        return {"logprobs": torch.cat(parts)}


def _images(packed: Pack) -> Tensors:
    """The pack's images as those of one long prompt. Tiled models keep a leading axis for the batch."""
    if not packed.images:
        return {}
    inputs = {}
    for name, first in packed.images[0].images.items():
        parts = [prompt.images[name] for prompt in packed.images]
        inputs[name] = torch.cat(parts, dim=1 if first.dim() > 2 else 0).to(current_device())
    return inputs
