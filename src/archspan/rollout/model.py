"""transformers' own model, with our attention and cache. No code here knows a family."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from archspan.batch.episode import Prompt
from archspan.batch.pack import text_positions
from archspan.bridge.lora import Lora, factor_name
from archspan.bridge.state_dict_adapter import Stored
from archspan.device import choose_experts, current_device
from archspan.errors import RunError, some
from archspan.modeling.vision import Vision
from archspan.ops.attention.transformers_layers import settings_of
from archspan.ops.transformers_layers import fuse_layers
from archspan.rollout.adapted_linear import AdaptedLinear
from archspan.rollout.cache import Cache
from archspan.rollout.packed_linears import pack_linears


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    tensors = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    out = module.sampler.cache.attend(module.layer_idx, *tensors, *settings_of(module, query, options))
    return out[None], None


transformers.AttentionInterface.register("archspan_sampler", _attention)


class SamplingModel:
    """Takes the tokens of many sequences as one row."""

    def __init__(
        self,
        skeleton: Any,
        vision: Vision | None,
        dtype: torch.dtype,
        lora: Lora | None = None,
        adapted: Iterable[str] = (),
    ) -> None:
        """`adapted` names the weights whose adapters, of the kind `lora`, are to be kept apart."""
        self.device, self.vision = current_device(), vision
        with no_init_weights(), self.device:
            self.model = type(skeleton)._from_config(copy.deepcopy(skeleton.config), dtype=dtype)
        self.model.tie_weights()
        self.model.eval().requires_grad_(False)
        decoder = self.model.get_decoder()
        decoder.config._attn_implementation = "archspan_sampler"
        for module in decoder.modules():
            vars(module)["sampler"] = self
        choose_experts(self.model, dtype.itemsize)
        self.tensors: dict[str, Tensor] = {}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if not any(tensor is other for other in self.tensors.values()):  # a tied head is filled once
                self.tensors[name] = tensor
        fuse_layers(decoder)
        linears = {name: self.model.get_submodule(name.removesuffix(".weight")) for name in adapted}
        if lora:
            for name, linear in linears.items():
                layer = AdaptedLinear(linear, lora.rank, lora.scale)
                self.tensors |= {factor_name(name, "A"): layer.lora_a, factor_name(name, "B"): layer.lora_b}
        self.packed = pack_linears(self.model, skipped=set(linears.values()))
        self.cache: Cache | None = None

    def wanted(self) -> dict[str, Stored]:
        return {name: Stored(tuple(tensor.shape), tensor.dtype) for name, tensor in self.tensors.items()}

    @torch.no_grad()
    def load_weights(self, stream: Iterable[tuple[str, Tensor]]) -> None:
        missing = set(self.tensors)
        for name, tensor in stream:
            own = self.tensors[name]
            if own in self.packed:
                self.packed[own].load(tensor.to(own.dtype))
            if own.is_contiguous():  # else only its packed form is kept
                own.copy_(tensor)
            missing.discard(name)
        if missing:
            raise RunError(f"The sampler was sent no weights for {some(sorted(missing))}.")

    def positions_of(self, prompt: Prompt) -> Tensor:
        return self.vision.positions(prompt) if self.vision else text_positions(prompt)

    def logits(
        self, tokens: list[int], positions: Tensor, sequences: list[int], images: dict[str, Tensor]
    ) -> Tensor:
        """At the last token of each sequence. `sequences` gives their lengths."""
        return self.forward(
            torch.tensor(tokens, device=self.device),
            positions.to(self.device),
            logits_to_keep=torch.tensor(sequences, device=self.device).cumsum(0) - 1,
            **{name: tensor.to(self.device) for name, tensor in images.items()},
        )

    def forward(self, tokens: Tensor, positions: Tensor, **inputs: Tensor) -> Tensor:
        return self.model(
            input_ids=tokens.unsqueeze(0), position_ids=positions.unsqueeze(-2), use_cache=False, **inputs
        ).logits[0]
