"""transformers' own model, with any adapters and a critic's head. Its parameters are built without storage."""

import copy
import math
import re
from functools import partial

import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from archspan.bridge.architecture import Architecture
from archspan.device import choose_experts
from archspan.engine.hugging_face_experts import add_expert_adapters
from archspan.types import HfConfig, HfModel, HfModule

# Counts of tokens in a config, past which attention works differently.
WINDOW_KEYS = re.compile(r".*window(_size|_length|_len)?s?|attention_chunk_size|index_topk|floor_scale")


class _ReachedHead(Exception):
    """Ends a forward pass, with the head's input."""


class HuggingFaceModel(nn.Module):
    """Dropout is off: it is never put into training mode."""

    def __init__(self, architecture: Architecture, dtype: torch.dtype, max_window: int | None = None) -> None:
        """`max_window` shortens the model's windows, for the start-up check."""
        super().__init__()
        self.blueprint, self.adapters_on, skeleton = architecture.blueprint, True, architecture.skeleton
        self.decoder_name = architecture.family.prefix.rstrip(".")
        self.head_name = "score" if architecture.is_classifier else architecture.family.head
        config = copy.deepcopy(skeleton.config)
        if hasattr(
            config, "rescale_every"
        ):  # RWKV would divide its weights in place, as it is not in training mode
            config.rescale_every = 0
        if max_window:
            _shorten_windows(config.get_text_config(), max_window)
        with (
            no_init_weights(),
            nn.modules.module.register_module_parameter_registration_hook(_without_storage),  # type: ignore[arg-type]
        ):
            self.model = type(skeleton)._from_config(config, dtype=dtype).eval()
        self.model.tie_weights()
        if architecture.new_head and not architecture.is_classifier:
            self.model.set_submodule(self.head_name, nn.Identity())
            width = architecture.new_head["score.weight"][1]
            self.model.score = nn.Linear(width, 1, dtype=dtype, device="meta")
        self._add_adapters(architecture, dtype)
        _fit_tensors(self.model)
        choose_experts(self.model, 2)

    @property
    def decoder(self) -> HfModel:
        return self.model.get_submodule(self.decoder_name)

    @property
    def head(self) -> HfModule:
        return self.model.get_submodule(self.head_name)

    def _add_adapters(self, architecture: Architecture, dtype: torch.dtype) -> None:
        add_expert_adapters(self.model, architecture, dtype, lambda: self.adapters_on)
        for name, shape in architecture.factor_shapes.items():
            if len(shape) == 2:  # the others are on stacks of experts
                path, factor, _ = name.rsplit(".", 2)
                linear = nn.Linear(shape[1], shape[0], bias=False, dtype=dtype, device="meta")
                self.model.get_submodule(path).add_module(factor, linear)
        for module in self.model.modules():
            if architecture.lora and hasattr(module, "lora_A"):
                module.register_forward_hook(partial(self._adapt, architecture.lora.scale))

    def _adapt(self, scale: float, linear: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if not self.adapters_on:
            return output
        down, up = linear.get_submodule("lora_A"), linear.get_submodule("lora_B")
        return output + scale * up(down(inputs[0]))

    def set_attention(self, implementation: str) -> None:
        """Of the language model. A vision tower keeps its own."""
        self.decoder.config._attn_implementation = implementation

    def hidden_states(self, inputs: dict[str, Tensor]) -> Tensor:
        """Run the model's own forward as far as its head, and give the head's input."""

        def stop(head: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            raise _ReachedHead(arguments[0])

        try:
            with self.head.register_forward_pre_hook(stop):
                self.model(**inputs, use_cache=False)
        except _ReachedHead as reached:
            return reached.args[0]
        raise NotImplementedError(f"its forward never calls {self.head_name}")

    def replace_parameters(self, replacements: dict[Tensor, nn.Parameter]) -> None:
        _replace_parameters(self.model, replacements)


def _replace_parameters(model: nn.Module, replacements: dict[Tensor, nn.Parameter]) -> None:
    """Tied ones stay tied."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in replacements:
                setattr(module, name, replacements[parameter])


def _fit_tensors(model: HfModel) -> None:
    """FSDP shards rows, so a scalar parameter gets one. Buffers get the dtypes that transformers loads them in."""
    scalars = [parameter for parameter in model.parameters() if not parameter.dim()]
    _replace_parameters(model, {scalar: nn.Parameter(scalar.detach()[None]) for scalar in scalars})
    in_float32 = (*(getattr(model, "_keep_in_fp32_modules_strict", None) or ()), "correction_bias")
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() and any(part in name for part in in_float32):
            buffer.data = buffer.float()


def _without_storage(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
    if parameter is None or parameter.is_meta:
        return None
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def long_windows(config: HfConfig, limit: int) -> set[str]:
    """The fields that `max_window` cannot shorten, since they lie in a list or in a section of the config."""
    config = copy.deepcopy(config)
    _shorten_windows(config, limit)
    positions = getattr(config, "max_position_embeddings", None) or math.inf

    def find(key: str, value: object) -> set[str]:
        if isinstance(value, dict):
            return set().union(*(find(str(name), own) for name, own in value.items()))
        if isinstance(value, list | tuple):
            return set().union(*(find(key, own) for own in value))
        is_long = isinstance(value, int) and limit < value < positions
        return {key} if is_long and WINDOW_KEYS.fullmatch(key) else set()

    return find("", config.to_dict())


def _shorten_windows(config: HfConfig, limit: int) -> None:
    """A window that holds all of the model's positions is never reached, and stays."""
    positions = getattr(config, "max_position_embeddings", None) or math.inf
    for key, value in list(vars(config).items()):
        if WINDOW_KEYS.fullmatch(key) and isinstance(value, int) and limit < value < positions:
            setattr(config, key, limit)
