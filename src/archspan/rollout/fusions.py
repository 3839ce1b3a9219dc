"""Faster CPU versions of the layers in transformers' model."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from archspan import native
from archspan.native.operators import rms_norm
from archspan.native.products import PackedWeight

# Nothing reads these layers' weights but the layers themselves.
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class PackedLinear:
    def __init__(self, linear: Any, keep_plain: bool) -> None:
        self.bias = linear.bias
        if not keep_plain:
            linear.weight.data = linear.weight.new_zeros(()).expand_as(linear.weight)
        linear.forward = self.forward

    def load(self, weight: Tensor) -> None:
        self.weight = PackedWeight(weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.weight.linear(hidden, self.bias)


def pack_linears(model: Any) -> dict[Tensor, PackedLinear]:
    """By their plain weights, of which only a head that is also the embedding keeps its values."""
    layers = [module for name, module in model.get_decoder().named_modules() if name.endswith(PROJECTIONS)]
    return {
        linear.weight: PackedLinear(linear, linear.weight is model.get_input_embeddings().weight)
        for linear in (*layers, model.get_output_embeddings())
        if type(linear) is nn.Linear and PackedWeight.is_possible(linear.weight)
    }


def fuse_layers(model: Any) -> None:
    """Only layers whose forward is, to the instruction, Llama's: transformers copies it into most families."""

    def is_copy(module: Any, original: Any) -> bool:
        own, theirs = type(module).forward.__code__, original.forward.__code__
        return (own.co_code, own.co_names, own.co_consts) == (
            theirs.co_code,
            theirs.co_names,
            theirs.co_consts,
        )

    for module in (
        model.get_decoder().modules() if native.applies(model.get_input_embeddings().weight) else ()
    ):
        if is_copy(module, LlamaRMSNorm) and module.weight.dim() == 1:
            module.forward = partial(rms_norm, weight=module.weight, eps=module.variance_epsilon)
        elif is_copy(module, LlamaMLP) and type(module.act_fn).__name__.startswith("SiLU"):
            module.forward = partial(_gated_mlp, module)


def _gated_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(hidden).contiguous(), mlp.up_proj(hidden).contiguous()
    width = gate.shape[-1]
    native.run("swiglu", gate, up, width, gate, gate.numel() // width, width)
    return mlp.down_proj(gate)
