"""What transformers computes, one whole sequence at a time, with none of our code in the way."""

import inspect
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from archspan.batch.episode import Episode
from archspan.bridge.architecture import Architecture
from archspan.device import current_device

TOKEN_TYPES = {"mm_token_type_ids", "token_type_ids"}  # the inputs that mark a model's image tokens


class Sublayer(NamedTuple):
    layer: int
    kind: str  # attention or MLP


def _mixer(layer: nn.Module) -> nn.Module:
    return next(module for name, module in layer.named_children() if name.endswith("_attn"))


class Reference:
    def __init__(self, folder: Path, architecture: Architecture) -> None:
        options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
        if quantization := getattr(architecture.config, "quantization_config", None):
            from transformers import FineGrainedFP8Config, Mxfp4Config

            kind = Mxfp4Config if quantization["quant_method"] == "mxfp4" else FineGrainedFP8Config
            options["quantization_config"] = kind(dequantize=True)
        self.model = type(architecture.skeleton).from_pretrained(folder, use_safetensors=True, **options)
        self.model.to(current_device()).eval()
        self.is_classifier = architecture.is_classifier
        self.layers = self.model.get_submodule(architecture.family.prefix.rstrip(".")).layers

    def outputs(self, episode: Episode) -> Tensor:
        """Logits or a classifier's scores, from each position that predicts a response token."""
        ids = torch.tensor(
            [episode.prompt.ids.tolist() + episode.response_ids.tolist()], device=current_device()
        )
        inputs = {name: tensor.to(ids.device) for name, tensor in episode.prompt.images.items()}
        if inputs:
            for name in TOKEN_TYPES & inspect.signature(self.model.forward).parameters.keys():
                inputs[name] = (ids == self.model.config.image_token_id).int()
        self.model.base_model.rope_deltas = None  # it would carry the last image's offset over to plain text
        if self.is_classifier:
            everywhere = self.model.score(self.model.base_model(ids, use_cache=False).last_hidden_state)
        else:
            everywhere = self.model(ids, use_cache=False, **inputs).logits
        return everywhere[0, len(episode.prompt.ids) - 1 : -1]

    def logprobs(self, episode: Episode, temperature: float) -> Tensor:
        logprobs = (self.outputs(episode) / temperature).log_softmax(-1)
        return logprobs[range(len(logprobs)), episode.response_ids.tolist()]

    def activations(self, episode: Episode) -> dict[Sublayer, Tensor]:
        """The output of each layer's attention and MLP, in the order that they run."""
        activations = {}

        def record(
            sublayer: Sublayer, module: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]
        ) -> None:
            hidden = output[0] if isinstance(output, tuple) else output
            activations[sublayer] = hidden.squeeze(0).cpu()

        hooks = []
        for index, layer in enumerate(self.layers):
            for kind, module in (("attention", _mixer(layer)), ("MLP", layer.mlp)):
                hooks.append(module.register_forward_hook(partial(record, Sublayer(index, kind))))
        with torch.no_grad():
            self.outputs(episode)
        for hook in hooks:
            hook.remove()
        return activations
