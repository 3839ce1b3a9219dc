"""Receives weights in SGLang, which finds `register` through the entry point beside this file.

As a program, it starts SGLang with its key taken from a variable: any user can read a command line.
"""

import os
import runpy
import sys
from typing import Any

import torch
from archspan_receiver import Order, Receiver, Tensors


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
        return []


def _carry_out(context: Any, payload: Order) -> Tensors:
    [(_, runner)] = context.runners
    if "archspan" not in context.state:
        device = torch.device("cpu") if runner.device == "cpu" else torch.device(runner.device, runner.gpu_id)
        context.state["archspan"] = Receiver(context.tp_rank, device)
    context.state["archspan"].carry_out(payload, _Loader(runner))
    return []  # nothing is left for SGLang to load


def register() -> None:
    from sglang.srt.platforms.interface import SRTPlatform

    others = SRTPlatform.get_weight_update_handlers
    SRTPlatform.get_weight_update_handlers = lambda platform: others(platform) | {"archspan": _carry_out}


if __name__ == "__main__":
    key = os.environ["ARCHSPAN_SERVER_KEY"]
    sys.argv += [f"--api-key={key}", f"--admin-api-key={key}"]
    runpy.run_module("sglang.launch_server", run_name="__main__")
