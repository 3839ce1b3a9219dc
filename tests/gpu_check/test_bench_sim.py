"""`make bench-sim`: its FLOPs, its modelled figures, and the memory model against its peaks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from simulated import on_device, record

from archspan.batch.episode import Episode, Prompt
from archspan.gpu_check import configs
from archspan.gpu_check.rows import MODELLED, ROWS, Group, Row
from archspan.ops.attention.trees import Tree, visibility
from archspan.workers.flops import FlopCounter

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "simulated_h100.py"
PUBLISHED = json.loads(MODELLED.read_text())
LEAST_MFU = {"1.7b-4k": 0.48, "1.7b-16k": 0.48, "8b-16k": 0.47, "30b-16k": 0.25}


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


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_the_published_figures_are_current(tmp_path, name):
    subprocess.run([sys.executable, SCRIPT, name], cwd=tmp_path, check=True)
    counted = json.loads((tmp_path / "runs" / "bench-sim.json").read_text())[name]
    advice = "Run `make bench-sim ARGS=--publish`."
    assert counted["settings"] == PUBLISHED[name]["settings"], advice
    for figure in ("mfu", "peak_gib", "planned_gib", "device_ms"):
        assert counted[figure] == pytest.approx(PUBLISHED[name][figure], rel=0.005), advice
