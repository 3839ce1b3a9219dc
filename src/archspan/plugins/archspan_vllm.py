"""Receives weights in vLLM: `--worker-extension-cls=archspan_vllm.Extension`."""

import re
import traceback
from typing import Any

from archspan_receiver import Order, Receiver, Tensors, keeping_buffers
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader
from vllm.model_executor.model_loader.reload import layerwise

STACK = re.compile(r"(.*\.experts)\.((?:gate_up|down)_proj(?:_bias)?)")


@register_model_loader("archspan")
class _RandomStart(DummyModelLoader):
    def load_weights(self, model: nn.Module, model_config: object) -> None:
        with keeping_buffers(model):
            super().load_weights(model, model_config)


class _Loader:
    """Layer by layer, so that vLLM packs or quantises each as it did at its start."""

    def __init__(self, model: Any, model_config: object) -> None:
        self.model, self.model_config = model, model_config

    def begin(self) -> None:
        """vLLM copies attention sinks past their loader, so those stay where they are."""
        holders = [layer for layer in self.model.modules() if "sinks" in layer._parameters]
        sinks = [layer.sinks for layer in holders]
        layerwise.initialize_layerwise_reload(self.model)
        for layer, parameter in zip(holders, sinks, strict=True):
            layer.sinks = parameter
            layerwise.get_layerwise_info(layer).reset()

    def load(self, tensors: Tensors) -> None:
        if type(self.model).__name__ == "GptOssForCausalLM":
            tensors = _by_expert(tensors)
        self.model.load_weights(tensors)

    def end(self) -> list[str]:
        incomplete = [name for name, layer in self.model.named_modules() if _is_incomplete(layer)]
        layerwise.finalize_layerwise_reload(self.model, self.model_config)
        for layer in self.model.modules():
            _pack_cpu_experts(layer)
        return incomplete


def _by_expert(tensors: Tensors) -> Tensors:
    """vLLM copies GPT-OSS's whole stacks past their loader too, and only single experts through it."""
    single = []
    for name, tensor in tensors:
        if stack := STACK.fullmatch(name):
            single += [(f"{stack[1]}.{index}.{stack[2]}", expert) for index, expert in enumerate(tensor)]
        else:
            single.append((name, tensor))
    return single


def _pack_cpu_experts(layer: nn.Module) -> None:
    """The CPU build packs them only at its start, and would read the new ones as if they were packed."""
    kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
    if kernel and hasattr(layer, "w13_weight") and layer.get_parameter("w13_weight").is_cpu:
        kernel.fused_experts.process_weights_after_loading(layer)


def _is_incomplete(layer: nn.Module) -> bool:
    """vLLM would fill the rest of such a layer with unset memory, or keep its old weights."""
    info = layerwise.get_layerwise_info(layer)
    if not info.can_load() or layerwise.is_deferred_attention_layer(layer):
        return False
    if isinstance(layer, VocabParallelEmbedding):  # its padding is never loaded
        return info.load_numel == 0
    weights = [tensor for name, tensor in layer.named_parameters(recurse=False) if "scale" not in name]
    expected = sum(tensor.numel() for tensor in weights if tensor.is_meta)
    return info.load_numel < expected


class Extension:
    """vLLM adds these methods to its worker."""

    def archspan_order(self: Any, order: Order) -> dict[str, str]:
        if not hasattr(self, "archspan_receiver"):
            parallel = self.vllm_config.parallel_config
            rank = parallel.data_parallel_index * parallel.world_size + self.rank
            self.archspan_receiver = Receiver(rank, self.device)
        try:
            with set_current_vllm_config(self.vllm_config):
                self.archspan_receiver.carry_out(
                    order, _Loader(self.model_runner.get_model(), self.model_config)
                )
        except Exception as error:  # raised, it would look as if the server had failed
            traceback.print_exc()
            return {"error": str(error)}
        return {}
