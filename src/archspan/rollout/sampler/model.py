"""transformers' own model around our layers, or with only its attention replaced if we do not know its layers."""

import copy
from collections.abc import Collection

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.initialization import no_init_weights

from archspan.batch.routes import routes_dtype
from archspan.bridge.lora import Lora
from archspan.bridge.state_dict_adapter import Stored
from archspan.device import choose_experts, current_device
from archspan.errors import UserError
from archspan.modeling.vision import Vision
from archspan.ops import forms
from archspan.ops.attention.paged import Widths
from archspan.ops.attention.transformers_layers import settings_of
from archspan.ops.experts import has_grouped_mm
from archspan.ops.transformers_layers import fuse_layers
from archspan.rollout.sampler.cache import LayerState
from archspan.rollout.sampler.layers.known import KNOWN_LAYERS
from archspan.rollout.sampler.layers.mlp import Experts
from archspan.rollout.sampler.parallel import TensorParallel, require_divisible
from archspan.rollout.sampler.projection import Builder, Head, Part, Projection
from archspan.rollout.sampler.weights import Weights
from archspan.types import HfModel, HfModule

# In any model, nothing reads these layers' weights but the layers themselves.
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def _attention(
    module: HfModule, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: object
) -> tuple[Tensor, None]:
    """Its tensors are [1, heads, tokens, head_dim]."""
    widths = Widths(key=key.shape[-1], value_start=key.shape[-1], value=value.shape[-1])
    new = torch.cat([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=-1)
    scoring, window = settings_of(module, query, options)
    sinks = options.get("s_aux")  # as transformers calls them
    out = module.sampler.state.attend(module, query[0].transpose(0, 1), new, widths, scoring, window, sinks)
    return out[None], None


transformers.AttentionInterface.register("archspan_sampler", _attention)


def has_known_layers(model: HfModel) -> bool:
    layers = getattr(model.get_decoder(), "layers", [None])
    return all(type(layer).__name__ in KNOWN_LAYERS for layer in layers)


def require_splittable(skeleton: HfModel, tp: int) -> None:
    if tp == 1:
        return
    if not has_known_layers(skeleton):
        raise UserError(
            f"rollout.tp needs layers that the sampler knows, and {type(skeleton).__name__} has others."
        )
    config = skeleton.config.get_text_config()
    for layer in getattr(config, "per_layer_config", [config]):
        heads = layer.num_attention_heads
        require_divisible(tp, heads, getattr(layer, "num_key_value_heads", None) or heads)
    if hasattr(config, "linear_num_key_heads"):
        require_divisible(tp, config.linear_num_value_heads, config.linear_num_key_heads)


class SamplingModel:
    """Takes the tokens of many sequences as one row. It has no memory for weights until it is sent them."""

    state: LayerState

    def __init__(
        self,
        skeleton: HfModel,
        vision: Vision | None,
        dtype: torch.dtype,
        lora: Lora | None = None,
        adapted: Collection[str] = (),
        parallel: TensorParallel | None = None,
    ) -> None:
        """`adapted` names the weights whose adapters, of the kind `lora`, are to be kept apart."""
        self.device, self.vision, self.parallel = current_device(), vision, parallel or TensorParallel()
        require_splittable(skeleton, self.parallel.size)
        self.model = _without_weights(skeleton, dtype, self.device)
        self.weights = Weights(self.device)
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        builder = Builder(self.weights, names, self.parallel, lora, set(adapted))
        for name, buffer in self.model.state_dict(keep_vars=True).items():
            if not isinstance(buffer, nn.Parameter):
                self.weights.expect(name, buffer, buffer.copy_)
        self._replace_layers(builder)
        self._replace_head(builder)
        _place_the_rest(builder, self.model)
        decoder = self.model.get_decoder()
        decoder.config._attn_implementation = "archspan_sampler"
        fuse_layers(decoder)
        for module in decoder.modules():
            vars(module)["sampler"] = self
            # These scalings change nothing below a length that a run never reaches, but ask the device for it.
            if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
                module.rope_type = "default"

    def _replace_layers(self, builder: Builder) -> None:
        decoder = self.model.get_decoder()
        if has_known_layers(self.model):
            KNOWN_LAYERS[type(decoder.layers[0]).__name__](builder, decoder, lambda: self.state)
        else:
            choose_experts(self.model, self.model.dtype.itemsize)
        in_decoder = set(decoder.modules())
        for name, module in list(self.model.named_modules()):
            if type(module) is nn.Linear:
                is_projection = module in in_decoder and name.endswith(PROJECTIONS)
                if is_projection or builder.names[module.weight] in builder.adapted:
                    self.model.set_submodule(name, Projection(builder, [Part(module)]))

    def _replace_head(self, builder: Builder) -> None:
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        is_tied = head.weight is embedding.weight
        embedding.weight = self.weights.whole(builder.names[embedding.weight], embedding.weight)
        self.model.set_output_embeddings(Head(builder, head, embedding.weight if is_tied else None))

    @property
    def experts(self) -> list[Experts]:
        """Of each layer that has any of ours."""
        return [module for module in self.model.modules() if isinstance(module, Experts)]

    @property
    def routes_dtype(self) -> torch.dtype:
        """torch cannot index a tensor of uint16."""
        return torch.uint8 if routes_dtype(self.experts[0].count).itemsize == 1 else torch.int16

    def record_choices(self) -> list[Tensor]:
        """A list to which every forward pass adds each expert layer's choices, as [tokens, chosen]."""
        record: list[Tensor] = []
        for module in self.experts:
            module.record = record
        return record

    @property
    def waits_for_device(self) -> bool:
        """Without a grouped matmul, the experts' loop asks how many tokens each has."""
        stacks = [stack for module in self.experts for stack in (module.gate_up, module.down)]
        if stacks and forms.has_given_way("experts", "grouped_mm"):
            return True
        return not all(map(has_grouped_mm, stacks))

    def wanted(self) -> dict[str, Stored]:
        return self.weights.wanted

    def logits(self, tokens: Tensor, positions: Tensor, **inputs: Tensor) -> Tensor:
        """For every token, unless `logits_to_keep` names some. Any other input is the vision tower's."""
        return self.model(
            input_ids=tokens.unsqueeze(0), position_ids=positions.unsqueeze(-2), use_cache=False, **inputs
        ).logits[0]


def _without_weights(skeleton: HfModel, dtype: torch.dtype, device: torch.device) -> HfModel:
    """Its buffers, such as RoPE's frequencies, are real."""

    def to_meta(module: HfModule, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, no_init_weights(), device:
        model = type(skeleton)._from_config(copy.deepcopy(skeleton.config), dtype=dtype)
    model.tie_weights()
    return model.eval()


def _place_the_rest(builder: Builder, model: nn.Module) -> None:
    """Every rank keeps these parameters whole."""
    placed: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta:
                if parameter not in placed:
                    placed[parameter] = builder.weights.whole(builder.names[parameter], parameter)
                setattr(module, name, placed[parameter])
