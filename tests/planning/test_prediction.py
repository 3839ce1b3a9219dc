"""What a run records of its plan."""

from unittest import mock

import pytest
import torch
from simulated import on_device
from support import Command, Run

import archspan
from archspan.planning.gpus import A100, H100, H200
from archspan.planning.machine import gpu_named
from archspan.trainer import prediction


def test_a_gpu_is_known_by_its_name():
    names = [
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H200",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA H100 PCIe",
        "NVIDIA L4",
        "",
    ]
    assert list(map(gpu_named, names)) == [H100, H200, A100, None, None, None]


def test_each_predicted_phase_is_one_that_the_run_measures(job):
    with mock.patch.object(prediction, "gpu_named", return_value=H100):
        run = job.train("algorithm.advantage=gae", "algorithm.kl_coef=0.1", "trainer.updates_per_step=2")
    [metrics] = run.metrics
    phases = ["sample", "reference", "old_logprobs", "values", "update_critic", "update", "sync", "step"]
    assert {name for name in metrics if name.startswith("plan/")} == {
        "plan/peak_memory_gib",
        *(f"plan/{phase}_s" for phase in phases),
    }
    assert all(metrics[f"plan/{phase}_s"] > 0 and f"timing_s/{phase}" in metrics for phase in phases)


def test_a_cpu_gets_no_times_and_a_failing_prediction_stops_no_run(job, caplog):
    job.rows([{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}])
    with mock.patch.object(prediction, "resident_bytes", side_effect=[2**30, ZeroDivisionError, 2**31]):
        run = job.sft("trainer.steps=3")
    assert run.column("step") == [1, 2, 3] and run.column("plan/peak_memory_gib") == [1]
    assert run.column("plan/step_s") == [] and caplog.text.count("ZeroDivisionError") == 1


@pytest.mark.slow
@on_device(eager=True)
def test_on_a_gpu_the_predicted_peak_counts_the_samplers_cache(job):
    torch.cuda.reset_peak_memory_stats()
    # Under a lower limit on prompts, the sampler would not take all of that cache.
    run = job.train("rollout.cache_gib=1.5", "data.max_prompt_tokens=8000")
    assert run.column("plan/step_s")
    assert run.column("plan/peak_memory_gib") == pytest.approx(run.column("perf/peak_memory_gib"), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "recipe", "overrides"),
    [
        ("train", "quickstart", []),
        ("sft", "quickstart-sft", ["trainer.save_every=2"]),
        ("dpo", "quickstart-dpo", []),
        ("train", "quickstart", ["model.path=HuggingFaceTB/SmolLM2-360M-Instruct", "model.lora.rank=8"]),
    ],
)
def test_a_cpus_plan_is_within_15_percent_of_a_real_run(tmp_path, command, recipe, overrides):
    overrides = [
        *overrides,
        "trainer.steps=3",
        "trainer.val_every=0",
        f"trainer.output_dir={tmp_path / 'run'}",
    ]
    [plan] = archspan.plan(recipe, *overrides, gpu="cpu")
    Command(command, recipe, *overrides, *plan["overrides"]).finish(seconds=900)
    last = Run(tmp_path / "run").metrics[-1]
    assert plan["peak_gib"] == pytest.approx(last["perf/peak_memory_gib"], rel=0.15)
    assert last["plan/peak_memory_gib"] == pytest.approx(last["perf/peak_memory_gib"], rel=0.15)
