"""The benchmark's rows. `make bench-sim` counts them all, and `archspan gpu-check` times those for one GPU."""

import random
from dataclasses import dataclass, field
from pathlib import Path

from archspan.bridge.lora import Lora
from archspan.config.engine import EngineConfig
from archspan.config.layout import Layout
from archspan.gpu_check import configs
from archspan.gpu_check.configs import ModelConfig
from archspan.planning.lengths import Group

MODELLED = Path(__file__).with_name("modelled.json")  # written by `make bench-sim ARGS=--publish`


@dataclass(frozen=True)
class Row:
    """The episodes of one data-parallel replica."""

    config: ModelConfig
    groups: tuple[Group, ...]
    layout: Layout = field(default_factory=Layout)
    engine: EngineConfig = field(default_factory=EngineConfig)
    lora: Lora | None = None
    trains_tower: bool = True

    def is_frozen(self, key: str) -> bool:
        if self.lora:
            return ".lora_" not in key
        return key.startswith("vision.") and not self.trains_tower


@dataclass(frozen=True)
class DecodingRow:
    """Sequences that all decode at once. Those of a group have the first `shared` tokens in common."""

    config: ModelConfig
    context: int = 8000  # tokens
    rows: int | None = None  # by default as many as the sampler takes
    shared: int = 0
    group_size: int = 1


def _one_response(length: int) -> tuple[Group, ...]:
    return (Group(512, (length,)),)


def _ragged(groups: int, size: int, prompts: range, responses: range) -> tuple[Group, ...]:
    rng = random.Random(0)
    return tuple(Group(rng.choice(prompts), tuple(rng.choices(responses, k=size))) for _ in range(groups))


ROWS = {
    "1.7b-4k": Row(configs.QWEN3_1_7B, _one_response(4096)),
    "1.7b-16k": Row(configs.QWEN3_1_7B, _one_response(16384)),
    "8b-16k": Row(configs.QWEN3_8B, _one_response(16384), Layout(dp=4, tp=2)),
    "30b-16k": Row(configs.QWEN3_30B_A3B, _one_response(16384), Layout(dp=16, tp=4, ep=8)),
    "qwen3.5-35b-16k": Row(configs.QWEN3_5_35B_A3B, _one_response(16384), Layout(dp=32, tp=2, ep=8)),
    "gpt-oss-20b-16k": Row(configs.GPT_OSS_20B, _one_response(16384), Layout(dp=16, tp=4, ep=8)),
    # Nothing was tuned to the rest.
    "1.7b-group": Row(configs.QWEN3_1_7B, (Group(4096, (512,) * 16),)),
    "1.7b-short": Row(configs.QWEN3_1_7B, _ragged(12, 8, range(60, 200), range(20, 250))),
    "1.7b-ragged": Row(configs.QWEN3_1_7B, _ragged(3, 4, range(101, 1500, 2), range(1, 5000, 2))),
    "1.7b-window": Row(configs.with_window(configs.QWEN3_1_7B, 4096), _one_response(16384)),
    "latent-8k": Row(configs.MOONLIGHT_16B_A3B, _one_response(7680), Layout(dp=8, ep=8)),
    "8b-32k-cp4": Row(configs.QWEN3_8B, _one_response(32768), Layout(dp=2, tp=2, cp=4)),
}

DECODING_ROWS = {
    "decode-1.7b": DecodingRow(configs.QWEN3_1_7B),
    "decode-8b": DecodingRow(configs.QWEN3_8B),
    "decode-30b": DecodingRow(configs.QWEN3_30B_A3B),
    "decode-1.7b-batch8": DecodingRow(configs.QWEN3_1_7B, rows=8),
    "decode-1.7b-groups": DecodingRow(configs.QWEN3_1_7B, context=4500, shared=4000, group_size=16),
}

GRPO_ROWS = {"grpo-1.7b": Row(configs.QWEN3_1_7B, _ragged(16, 8, range(256, 768), range(256, 4096)))}
