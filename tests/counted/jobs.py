"""Updates that the simulated device has counted. Each has fixed settings, so that its count stays true."""

import random
from typing import Any

from archspan.bridge.lora import Lora
from archspan.config.engine import EngineConfig
from archspan.config.layout import Layout
from archspan.gpu_check import configs
from archspan.gpu_check.rows import Row
from archspan.planning.lengths import Group
from counted import models


def engine(tokens: int, recompute: Any = False, **settings: Any) -> EngineConfig:
    settings = {"optimizer_on": "device"} | settings
    return EngineConfig(max_tokens_per_microbatch=tokens, recompute=recompute, **settings)


def groups(count: int, prompt: int, *responses: int, image_tokens: int = 0) -> tuple[Group, ...]:
    return (Group(prompt, responses, image_tokens),) * count


def ragged(count: int, size: int, prompts: range, longest: int, image_tokens: int = 0) -> tuple[Group, ...]:
    """Most responses are far shorter than the longest, as in RL."""
    rng = random.Random(0)

    def responses() -> tuple[int, ...]:
        return tuple(min(longest, round(longest / 4 * rng.lognormvariate(0, 0.8))) for _ in range(size))

    return tuple(Group(rng.choice(prompts), responses(), image_tokens) for _ in range(count))


# The model was written with these counts in view, and with those of the benchmark's rows.
FITTING = {
    "1.7b-pipeline": Row(
        configs.QWEN3_1_7B, groups(4, 1024, *[1792] * 4), Layout(dp=2, tp=2, pp=2), engine(8192)
    ),
    "vl-2b": Row(
        configs.QWEN3_VL_2B, groups(2, 1200, *[724] * 4, image_tokens=1024), Layout(dp=2), engine(8192)
    ),
    "1.7b-fsdp": Row(
        configs.QWEN3_1_7B, groups(2, 512, 7680), Layout(dp=4), engine(8192, 14, backend="fsdp")
    ),
    "1.7b-lora": Row(configs.QWEN3_1_7B, groups(1, 512, 7680), Layout(tp=2), engine(8192), Lora(32)),
    "30b-8-layers": Row(
        models.QWEN3_30B_SHORT, groups(1, 512, 7680), Layout(dp=4, tp=2, ep=4), engine(8192, True)
    ),
    "30b-fsdp": Row(models.QWEN3_30B_SHORT, groups(2, 512, 7680), Layout(dp=8), engine(8192, backend="fsdp")),
    "30b-lora": Row(
        models.QWEN3_30B_SHORT,
        groups(1, 512, 7680),
        Layout(dp=2, ep=2),
        engine(8192),
        Lora(16, targets=("q_proj", "v_proj", "experts")),
    ),
    "latent-6-layers": Row(
        configs.MOONLIGHT_16B_A3B | {"num_hidden_layers": 6},
        groups(2, 512, *[896] * 4),
        Layout(dp=2, tp=2, ep=2, etp=2),
        engine(8192, ["activation", "rope", "norm"]),
    ),
    "30b-tp8": Row(models.QWEN3_30B_SHORT, groups(1, 512, 15872), Layout(tp=8, ep=8), engine(16384)),
    "qwen3.5-tp4": Row(models.QWEN3_5_SHORT, groups(1, 512, 15872), Layout(dp=2, tp=4, ep=8), engine(16384)),
    "glm-5.2-6-layers": Row(
        models.GLM_5_2_SHORT, groups(1, 512, 15872), Layout(dp=8, tp=4, ep=32), engine(16384)
    ),
    "gemma-4-6-layers": Row(models.GEMMA_4_26B_SHORT, groups(1, 512, 7680), Layout(dp=4, ep=4), engine(8192)),
    "vl-2b-fsdp": Row(
        configs.QWEN3_VL_2B,
        groups(1, 1200, *[724] * 4, image_tokens=1024),
        Layout(dp=8),
        engine(4096, backend="fsdp"),
        trains_tower=False,
    ),
    "1.7b-interleaved": Row(configs.QWEN3_1_7B, groups(6, 512, 3584), Layout(pp=2, vpp=2), engine(4096)),
    "2.5-vl-6-layers": Row(
        models.QWEN2_5_VL_3B_SHORT, groups(2, 620, 1428, image_tokens=576), Layout(), engine(4096)
    ),
    "1.7b-1k": Row(configs.QWEN3_1_7B, groups(2, 256, 768), Layout(tp=4), engine(1024)),
    "qwen3.5-8-layers": Row(
        models.QWEN3_5_SHORT, groups(1, 2048, *[3584] * 4), Layout(dp=4, cp=2, ep=8), engine(16384)
    ),
    "llama-8b-fsdp-4k": Row(
        models.LLAMA_3_8B,
        ragged(4, 4, range(300, 1000), 3072),
        Layout(dp=8),
        engine(12288, True, backend="fsdp"),
    ),
    "qwen2.5-vl-7b-3k": Row(
        models.QWEN2_5_VL_7B,
        ragged(4, 5, range(450, 600), 2048, image_tokens=400),
        Layout(dp=4, tp=2),
        engine(8192),
    ),
    "qwen3-vl-8b-2k": Row(
        models.QWEN3_VL_8B, groups(4, 1100, 948, image_tokens=1024), Layout(dp=8, tp=2), engine(8192)
    ),
}

# These were written down before they were counted. One that leads to a change of the model moves to those above.
HELD_OUT = {
    "qwen2.5-0.5b-1k": Row(models.QWEN2_5_0_5B, ragged(16, 5, range(80, 256), 768), Layout(), engine(16384)),
    "llama-8b-lora-4k": Row(
        models.LLAMA_3_8B, ragged(2, 8, range(300, 1000), 3072), Layout(), engine(10240), Lora(64)
    ),
    "qwen3-32b-fsdp-8k": Row(
        models.QWEN3_32B, groups(2, 1024, 7168), Layout(dp=32), engine(8192, 48, backend="fsdp")
    ),
    "qwen3-0.6b-1k": Row(models.QWEN3_0_6B, ragged(44, 5, range(80, 256), 768), Layout(), engine(16384)),
    "qwen3-32b-32k": Row(
        models.QWEN3_32B,
        groups(1, 2048, 30720),
        Layout(dp=2, tp=8, cp=2),
        engine(32768, ["activation", "rope"]),
    ),
    "llama-70b-8k": Row(
        models.LLAMA_3_70B, groups(8, 1024, 7168), Layout(dp=2, tp=8, pp=4, vpp=2), engine(8192, 2)
    ),
    "mixtral-2k": Row(
        models.MIXTRAL_8X7B,
        ragged(4, 8, range(200, 512), 1536),
        Layout(dp=64, ep=8),
        engine(4096, ["activation"]),
    ),
    "qwen3-30b-20k": Row(
        configs.QWEN3_30B_A3B,
        ragged(2, 8, range(200, 2048), 18432),
        Layout(dp=4, tp=2, cp=2, ep=8),
        engine(20480, 24),
    ),
    "qwen3-235b-16k": Row(
        models.QWEN3_235B_A22B, groups(4, 1024, 15360), Layout(dp=8, tp=4, pp=4, ep=16), engine(16384, True)
    ),
    "gpt-oss-120b-8k": Row(
        models.GPT_OSS_120B,
        ragged(2, 8, range(200, 1024), 7168),
        Layout(dp=32, tp=2, ep=32),
        engine(12288, 12),
    ),
    "deepseek-v3-4k": Row(
        models.DEEPSEEK_V3, groups(8, 512, 3584, 3584), Layout(dp=16, tp=2, pp=8, ep=32), engine(7680, True)
    ),
    "qwen3.5-27b-32k": Row(
        models.QWEN3_5_27B, groups(1, 4096, 28672), Layout(dp=4, tp=4), engine(32768, True)
    ),
    "qwen3.5-122b-ragged": Row(
        models.QWEN3_5_122B_A10B,
        ragged(2, 8, range(500, 2048), 6144),
        Layout(dp=32, tp=2, ep=32),
        engine(12288, 36),
    ),
    "qwen3.5-122b-8k": Row(
        models.QWEN3_5_122B_A10B,
        groups(1, 1024, 7168),
        Layout(dp=32, tp=2, ep=32),
        engine(8192, 24),
    ),
    "qwen2.5-vl-7b-short": Row(
        models.QWEN2_5_VL_7B,
        (*groups(1, 600, 2048, image_tokens=576), *groups(21, 600, *[4] * 5, image_tokens=576)),
        Layout(dp=4, tp=2),
        engine(8192),
    ),
    "qwen3-vl-8b-3k": Row(
        models.QWEN3_VL_8B,
        groups(3, 1100, 1900, 500, 400, 196, image_tokens=1024),
        Layout(dp=4, tp=2),
        engine(12288, 18),
    ),
    "qwen3-vl-8b-6k": Row(
        models.QWEN3_VL_8B,
        ragged(4, 8, range(1700, 2048), 4096, image_tokens=1600),
        Layout(dp=4, tp=2, pp=2),
        engine(12288),
        trains_tower=False,
    ),
}
