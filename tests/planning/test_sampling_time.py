"""The sampling and sync models against the simulated device's counts, and against what an H200 measured."""

import json
from functools import cache

import pytest
import torch

from archspan.gpu_check import configs
from archspan.gpu_check.rows import DECODING_ROWS, GRPO_ROWS, MODELLED
from archspan.planning.gpus import H100, H200
from archspan.planning.lengths import Group
from archspan.planning.sampling_time import Samplers, SamplingTime
from archspan.planning.step_lengths import StepLengths
from archspan.planning.sync_time import SyncTime
from archspan.recipes import load_rl

COUNTED = json.loads(MODELLED.read_text())
# Sequences and tokens a second, from docs/performance.md.
ON_AN_H200 = {
    "decode-1.7b": (149, 4250),
    "decode-8b": (105, 2893),
    "decode-30b": (101, 2151),
    "decode-1.7b-batch8": (8, 2039),
    "decode-1.7b-groups": (512, 27122),
}
AMPLE = Samplers(replicas=1, tp=1, cache_bytes=1e12)


@cache
def _architecture(text):
    return configs.architecture_of(json.loads(text))


def sampling(config, gpu=H100):
    return SamplingTime(_architecture(json.dumps(config)), torch.bfloat16, gpu)


def tokens_per_second(name, gpu, sequences):
    row = DECODING_ROWS[name]
    groups, drawn = sequences / row.group_size, row.context - row.shared
    return sequences / sampling(row.config, gpu).step_seconds(sequences, groups, row.shared, drawn, AMPLE)


@pytest.mark.parametrize("name", ON_AN_H200)
def test_a_decoding_step_is_near_the_count_and_the_measurement(name):
    counted, (sequences, measured) = COUNTED[name], ON_AN_H200[name]
    assert tokens_per_second(name, H100, counted["rows"]) == pytest.approx(counted["tokens_per_s"], rel=0.1)
    assert tokens_per_second(name, H200, sequences) == pytest.approx(measured, rel=0.2)


def test_a_whole_steps_sampling_and_sync_are_near_the_count_and_the_measurement():
    row, counted = GRPO_ROWS["grpo-1.7b"], COUNTED["grpo-1.7b"]
    lengths = StepLengths([Group(group.prompt, group.responses) for group in row.groups], len(row.groups))

    def seconds(gpu):
        free = gpu.memory - (COUNTED["1.7b-4k"]["static_gib"] + 3.2 + 4) * 2**30
        return sampling(row.config, gpu).seconds(lengths, Samplers(1, 1, free))

    assert seconds(H100).decoding == pytest.approx(counted["decoding_s"], rel=0.1)
    assert seconds(H100).prefill == pytest.approx(counted["prefill_s"], rel=0.25)
    assert seconds(H200).decoding == pytest.approx(25.0, rel=0.2)
    sync = SyncTime(sampling(row.config).architecture, torch.bfloat16, H100)
    assert sync.seconds(load_rl("quickstart")) == pytest.approx(counted["weight_sync_s"], rel=0.2)


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_an_update_of_separate_servers_is_near_the_count(backend):
    servers = "rollout.servers={placement: separate, tp: 2, replicas: 8}"
    config = load_rl(
        "quickstart", [f"rollout.backend={backend}", servers, "parallel={dp: 4, tp: 4, pp: 2, ep: 8}"]
    )
    sync = SyncTime(sampling(configs.QWEN3_30B_A3B).architecture, torch.bfloat16, H100)
    assert sync.seconds(config) == pytest.approx(COUNTED["sync-30b"][f"{backend}_s"], rel=0.05)


def test_a_small_cache_and_a_long_tail_take_longer():
    times, even = sampling(configs.QWEN3_1_7B), StepLengths([Group(100, (1000,) * 8)] * 8, 8)
    tailed = StepLengths([Group(100, (100,) * 7 + (7300,))] * 8, 8)
    ample = times.seconds(even, AMPLE).total
    four_at_once = Samplers(1, 1, times.cache_bytes(4 * 512, tp=1))
    assert times.seconds(even, four_at_once).total > 5 * ample
    assert times.seconds(tailed, AMPLE).total > 4 * ample


@pytest.mark.parametrize(
    ("config", "is_builtin", "bytes_a_token"),
    [
        (configs.QWEN3_8B, True, 36 * 2 * 8 * 128 * 2),
        (configs.MOONLIGHT_16B_A3B, True, 27 * (512 + 64) * 2),
        (configs.QWEN3_5_35B_A3B, True, 10 * 2 * 2 * 256 * 2),  # 30 layers are recurrent
        (configs.GPT_OSS_20B, False, 12 * 2 * 8 * 64 * 2),  # 12 layers have a window
        (configs.GPT_OSS_20B, True, 24 * 2 * 8 * 64 * 2),
    ],
)
def test_each_kind_of_cache_grows_at_its_own_rate(config, is_builtin, bytes_a_token):
    times = sampling(config)
    assert times.cache_bytes(2001, 1, is_builtin) - times.cache_bytes(2000, 1, is_builtin) == bytes_a_token
