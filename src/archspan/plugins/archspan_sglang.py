"""Receives weights in SGLang, which finds `register` through the entry point beside this file.

As a program, it starts SGLang with its key taken from a variable: any user can read a command line.
"""

import dataclasses
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

import torch
from archspan_receiver import Order, Receiver, Tensors, keeping_buffers


class _Loader:
    """SGLang's own calls before and after an order prepare and finish the update."""

    def __init__(self, runner: Any) -> None:
        self.model, self.updater = runner.model, runner.weight_updater

    def begin(self) -> None:
        pass

    def load(self, tensors: Tensors) -> None:
        has_loaded, message = self.updater.load_weights_from_distributed(tensors)
        if not has_loaded:
            raise RuntimeError(message)

    def end(self) -> list[str]:
        # Gemma 4's router folds its scale into a buffer at its first forward, and never again.
        for module in self.model.modules():
            if hasattr(module, "fuse_scale"):
                module.fuse_scale()
        return []


def _carry_out(context: Any, payload: Order) -> Tensors:
    [(_, runner)] = context.runners
    if "archspan" not in context.state:
        device = torch.device("cpu") if runner.device == "cpu" else torch.device(runner.device, runner.gpu_id)
        context.state["archspan"] = Receiver(context.tp_rank, device)
        if manager := getattr(runner, "lora_manager", None):  # which would read adapters as "dummy" too
            manager.load_config = dataclasses.replace(manager.load_config, load_format="safetensors")
    context.state["archspan"].carry_out(payload, _Loader(runner))
    return []  # nothing is left for SGLang to load


def _random_start(initialize: Callable[..., None], model: torch.nn.Module, **options: object) -> None:
    with keeping_buffers(model):
        initialize(model, **options)


def register() -> None:
    from sglang.srt.platforms.interface import SRTPlatform
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    others = SRTPlatform.get_weight_update_handlers
    SRTPlatform.get_weight_update_handlers = lambda platform: others(platform) | {"archspan": _carry_out}
    HookRegistry.register(
        "sglang.srt.model_loader.loader.initialize_dummy_weights", _random_start, HookType.AROUND
    )


if __name__ == "__main__":
    key = os.environ["ARCHSPAN_SERVER_KEY"]
    sys.argv += [f"--api-key={key}", f"--admin-api-key={key}"]
    runpy.run_module("sglang.launch_server", run_name="__main__")
