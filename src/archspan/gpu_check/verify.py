"""`archspan verify --shrink` on one model of each kind."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from archspan.config.layout import Layout
from archspan.gpu_check import configs
from archspan.gpu_check.configs import ModelConfig, write_config
from archspan.gpu_check.report import Result
from archspan.verify import verify_model

MODELS = {
    "dense": configs.with_window(configs.QWEN3_1_7B, 4096) | {"max_window_layers": 2},
    "MoE": configs.QWEN3_30B_A3B | {"num_experts": 16},
    "latent": configs.MOONLIGHT_16B_A3B | {"n_routed_experts": 16},
    "vision": configs.QWEN3_VL_2B,
}


def _verify(name: str, config: ModelConfig) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        found = verify_model(str(write_config(config, Path(scratch))), Layout(), shrink=True)
    figures = {
        check.name: {"error": check.error, "limit": check.limit, "where": check.where} for check in found
    }
    summary = ", ".join(f"{check.name} {check.error:.1e}" for check in found)
    passed = all(check.passed for check in found)
    return Result(name, "ok" if passed else "FAILED", summary, figures)


def checks(small: bool) -> dict[str, Callable[[], Result]]:
    return {name: partial(_verify, name, config) for name, config in MODELS.items()}
