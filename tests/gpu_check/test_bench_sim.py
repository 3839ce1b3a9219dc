"""`make bench-sim`: its FLOPs, its modelled figures, and the memory model against its peaks."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
from simulated import on_device, record

from archspan.batch.episode import Episode, Prompt
from archspan.gpu_check import configs
from archspan.gpu_check.rows import DECODING_ROWS, GRPO_ROWS, MODELLED, ROWS, Group, Row
from archspan.ops.attention.trees import Tree, visibility
from archspan.workers.flops import FlopCounter

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "simulated_h100.py"
PUBLISHED = json.loads(MODELLED.read_text())
LEAST_MFU = {"1.7b-4k": 0.48, "1.7b-16k": 0.48, "8b-16k": 0.47, "30b-16k": 0.25}
LEAST_MFU["qwen3.5-35b-16k"] = 0.19  # short of its goal of 0.24, as docs/performance.md explains
LEAST_TOKENS_PER_S = {"decode-1.7b": 2300, "decode-8b": 1400}


@pytest.mark.parametrize(
    ("config", "window", "per_pair"),
    [
        (configs.QWEN3_1_7B, None, 28 * 16 * 2 * (128 + 128)),
        (configs.with_window(configs.QWEN3_1_7B, 300), 300, 28 * 16 * 2 * (128 + 128)),
        (configs.MOONLIGHT_16B_A3B, None, 27 * 16 * 2 * (192 + 128)),
    ],
    ids=["full", "window", "latent"],
)
def test_attention_counts_the_keys_that_are_seen(config, window, per_pair):
    counter, prompt = FlopCounter(configs.architecture_of(config)), Prompt([0] * 200)
    counter.per_token = counter.per_output = 0
    seen = visibility([Tree(200, (Tree(900), Tree(50)))], window).sum().item()
    found = counter([Episode(prompt, [0] * 901), Episode(prompt, [1] * 51)])
    assert found == pytest.approx(seen * per_pair, rel=0.01)


@on_device(eager=True)
def test_more_micro_batches_make_the_host_wait_no_more_often():
    from archspan.gpu_check.benchmark import Benchmark
    from archspan.gpu_check.training import MODELS

    benchmark, syncs = Benchmark(Row(MODELS["dense"], (Group(9, (5, 3)),)), 2**33), []
    for repeats in (1, 1, 3):  # the first checks the fast forms
        with record() as ledger:
            benchmark.forward_backward(repeats)
        syncs.append(len(ledger.syncs))
    assert syncs[1] == syncs[2]


@pytest.mark.parametrize("name", ROWS)
def test_the_published_figures_meet_their_targets(name):
    figures = PUBLISHED[name]
    assert figures["mfu"] >= LEAST_MFU.get(name, 0.3) and figures["peak_gib"] <= 72
    # The memory model leaves room for uneven routing, and the simulated router is even.
    margin = 1.07 if ROWS[name].layout.ep > 1 else 1.03
    assert figures["peak_gib"] <= figures["planned_gib"] <= margin * figures["peak_gib"]


@pytest.mark.parametrize("name", DECODING_ROWS)
def test_the_published_decoding_rates_lie_between_their_targets_and_the_bound(name):
    figures = PUBLISHED[name]
    assert LEAST_TOKENS_PER_S.get(name, 1) <= figures["tokens_per_s"] < figures["bound_tokens_per_s"]
    assert figures["syncs"] <= 1 and figures["host_ms"] < figures["device_ms"]


@on_device(eager=True)
def test_paged_attention_is_charged_what_all_its_programs_touch():
    from simulated import paged_traffic, triton_traffic

    from archspan.ops.attention import Scoring
    from archspan.ops.attention.paged import PagedBatch, PagedLayer, Widths, tasks

    def traced_too(launch):
        if paged_traffic.is_paged_attention(launch):
            traced.append(triton_traffic.sample(launch, most_programs=10**6))
        return estimate(launch)

    traced, estimate, device = [], triton_traffic.estimate, torch.device("cuda", 0)
    layer = PagedLayer(2, 2, Widths(64, 64, 64), Scoring(0.1), None, torch.bfloat16, 64)
    tables = [[1, 2, 3], [1, 2, 4], list(range(5, 15)), [15, 16]]
    batch = PagedBatch(64, tables, numpy.array([130, 190, 600, 100]), numpy.array([1, 1, 1, 70]), decoding=3)
    query, cache = (
        torch.zeros(shape, dtype=layer.dtype, device=device) for shape in [(73, 4, 64), (99, 64, 2, 128)]
    )
    with mock.patch.object(triton_traffic, "estimate", traced_too), mock.patch.object(tasks, "PROGRAMS", 16):
        attend = tasks.TritonAttention(layer, device)
        attend.plan(batch, len(query))
        with record() as ledger:
            attend(query, cache, torch.from_numpy(batch.queries()[1]).to(device))
    charged = ledger.by_name()["attend"].entries
    assert [entry.flops for entry in charged] == [traffic.flops for traffic in traced]
    assert [entry.nbytes for entry in charged] == pytest.approx(
        [traffic.nbytes for traffic in traced], rel=0.02
    )


@on_device(dry=True)
def test_an_expert_without_a_token_is_not_read():
    rows, experts = (
        torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in [(8, 512), (4, 512, 512)]
    )
    ends = torch.tensor([0, 5, 5, 8], dtype=torch.int32, device="cuda")
    with record() as ledger:
        torch.nn.functional.grouped_mm(rows, experts, offs=ends)
    assert ledger.nbytes == experts.nbytes / 2 + 2 * rows.nbytes + ends.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DECODING_ROWS, *GRPO_ROWS])
def test_the_published_sampling_rates_are_current(tmp_path, name):
    subprocess.run([sys.executable, SCRIPT, name], cwd=tmp_path, check=True)
    counted = json.loads((tmp_path / "runs" / "bench-sim.json").read_text())[name]
    advice = "Run `make bench-sim ARGS=--publish`."
    assert counted["tokens_per_s"] == pytest.approx(PUBLISHED[name]["tokens_per_s"], rel=0.01), advice


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_the_published_figures_are_current(tmp_path, name):
    subprocess.run([sys.executable, SCRIPT, name], cwd=tmp_path, check=True)
    counted = json.loads((tmp_path / "runs" / "bench-sim.json").read_text())[name]
    advice = "Run `make bench-sim ARGS=--publish`."
    assert counted["settings"] == PUBLISHED[name]["settings"], advice
    for figure in ("mfu", "peak_gib", "planned_gib", "device_ms"):
        assert counted[figure] == pytest.approx(PUBLISHED[name][figure], rel=0.005), advice
