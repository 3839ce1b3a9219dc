import gzip
import json
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import torch
from support import Command, Run, assert_same_tensors, read_lines, slow

import archspan
from archspan.recipes import CONFIGS, RECIPES, load
from archspan.trainer.evaluation import estimate, pass_at

ROOT = Path(__file__).parents[2]
DAPO_ROW = {"prompt": [{"role": "user", "content": "1+1?"}], "reward_model": {"ground_truth": "2"}}


def test_help_and_config_import_no_heavy_library():
    code = "import sys, archspan.cli, archspan.recipes, archspan.verl.translate; print({'torch', 'transformers', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert "verify" in Command("--help").finish()


def test_the_bridge_needs_neither_ray_nor_pydantic_nor_datasets(model):
    code = (
        "import sys; sys.modules.update(ray=None, pydantic=None, datasets=None)\n"
        f"from archspan.bridge import AutoBridge; print(len(AutoBridge.from_pretrained({str(model('llama'))!r}).load_model()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.rl=1", "Unknown key optim.rl"),
        ("data.train=gone.csv", "There is no data file"),
        ("parallel.pp=9", "pp*vpp is 9"),
    ],
)
def test_a_mistake_is_a_short_message_before_any_worker_starts(job, override, message):
    output = job.start(override).finish(2)
    assert message in output and len(output.splitlines()) <= 2 and not job.run().path.exists()


def test_the_run_folder_and_what_is_printed(job, model):
    output = job.start(
        "trainer.steps=2",
        f"data.val={job.folder / 'rows.jsonl'}",
        "data.string_prompts=raw",
        "trainer.profile_steps=[2]",
        "trainer.saved_episodes=7",
    ).finish()
    run = job.run()
    assert output.startswith("engine.max_tokens_per_microbatch=4096 engine.recompute=false")
    assert [line.split()[0] for line in output.splitlines()[2:]] == ["step"] * 3 + [
        "All",
        f"transformers.AutoModelForCausalLM.from_pretrained('{run.model}')",
    ]
    assert (run.column("step"), run.column("val/count"), len(run.episodes())) == ([0, 1, 2], [10, 10], 6)
    assert {
        "reward/mean",
        "actor/grad_norm",
        "actor/lr",
        "rollout/logprob_gap",
        "timing_s/step",
        "perf/utilization",
        "perf/peak_memory_gib",
    } <= run.metrics[1].keys()
    for episode in read_lines(run.path / "validation/step_000000.jsonl"):  # greedy
        assert (
            oracle.all_logprobs(oracle.load(model("llama")), episode).argmax(1).tolist()
            == episode["response_ids"]
        )
    assert json.loads(gzip.decompress((run.path / "profiles/step_000002_rank_0.json.gz").read_bytes()))[
        "traceEvents"
    ]
    assert_same_tensors(
        archspan.train(run.path / "config.yaml", f"trainer.output_dir={job.folder / 'again'}"), run.model
    )

    Command("export", run.checkpoint(2), job.folder / "half", "--dtype", "bfloat16").finish()
    torch.testing.assert_close(
        oracle.load(job.folder / "half").state_dict(), oracle.load(run.model).state_dict(), atol=0, rtol=2**-8
    )


def test_init_then_dry_run(tmp_path, model):
    Command("init", tmp_path / "new").finish()
    output = Command(
        "train",
        "config.yaml",
        f"model.path={model('qwen2')}",
        "parallel.pp=2",
        "--dry-run",
        cwd=tmp_path / "new",
    ).finish()
    for expected in (
        "<|im_start|>user\nWhat is",
        "a score of 1",
        "64 episodes",
        "rank  weights  gradients  optimizer  activations  sampling",
        "engine.max_tokens_per_microbatch=4096 engine.recompute=false",
        "GiB",
    ):
        assert expected in output
    assert not (tmp_path / "new/run").exists()


def test_eval(job):
    rows = job.rows(
        [{"prompt": "x", "answer": str(n), "data_source": "odd" if n % 2 else "even"} for n in range(8)]
    )
    job.reward("def compute_score(ground_truth): return int(ground_truth) > 4")
    records = archspan.evaluate(
        job.config, f"data.val={rows}", "rollout.val_samples=3", "rollout.val_temperature=1"
    )
    values = {(record["data_source"], record["measure"]): record["value"] for record in records}
    assert values == {
        (source, measure): value
        for source, value in (("even", 0.25), ("odd", 0.5))
        for measure in ("reward mean@3", "pass@1", "pass@2", "pass@3")
    }


def test_pass_at_k_and_intervals():
    assert pass_at(2, 4, 1) == 0.5 and pass_at(3, 4, 2) == 1
    wilson = estimate([1.0] * 81 + [0.0] * 182)  # Newcombe 1998, table II
    assert (round(wilson["low"], 4), round(wilson["high"], 4)) == (0.2553, 0.3662)


@pytest.mark.slow
def test_trackers(job, monkeypatch):
    import mlflow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    job.start("trainer.steps=2", "trainer.trackers=[tensorboard, wandb, mlflow]", cwd=job.folder).finish()
    run, rewards = job.run(), pytest.approx(job.run().column("reward/mean"))
    assert [
        event.value
        for event in EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("reward/mean")
    ] == rewards
    client = mlflow.MlflowClient(f"sqlite:///{run.path}/mlflow.db")
    (tracked,) = client.search_runs([client.get_experiment_by_name("archspan").experiment_id])
    assert [
        metric.value for metric in client.get_metric_history(tracked.info.run_id, "reward/mean")
    ] == rewards
    assert b"reward/mean" in next(run.path.glob("wandb/offline-run-*/*.wandb")).read_bytes()


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_is_valid(name):
    command = next((command for command in ("sft", "dpo") if command in name), "train")
    assert load(CONFIGS[command], name).trainer.output_dir.endswith(name)


@pytest.mark.parametrize(
    ("recipe", "task", "name", "rows"),
    [
        ("gsm8k-ppo-qwen2.5-0.5b", "gsm8k", "qwen2", {"question": "1+1?", "answer": "So\n#### 2"}),
        ("gsm8k-grpo-qwen2-7b", "gsm8k", "qwen2", {"question": "1+1?", "answer": "So\n#### 2"}),
        ("dapo-qwen3-30b-a3b", "dapo", "qwen3-moe", DAPO_ROW),
        slow("gsm8k-agent-qwen3-8b", "gsm8k", "qwen3", {"question": "1+1?", "answer": "So\n#### 2"}),
        slow("dapo-qwen3.5-35b-a3b", "dapo", "qwen3.5-vl-moe", DAPO_ROW),
        slow("dapo-distill-qwen3-8b", "dapo", "qwen3", DAPO_ROW),
        (
            "geometry3k-qwen2.5-vl-7b",
            "geometry3k",
            "qwen2.5-vl",
            {"problem": "<image>Find x.", "answer": "2", "images": [{"bytes": None}]},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gpu_recipe_runs_shrunken_on_its_prepared_data(
    tmp_path, model, monkeypatch, recipe, task, name, rows
):
    from archspan.data.tasks import shapes
    from archspan.recipes import prepare

    rows = rows | ({"images": next(shapes("val"))["images"]} if "images" in rows else {})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(prepare, "read_rows", lambda *_: [("row 0", rows)] * 3)
    prepare.prepare(task, Path("data") / task)
    small = [
        f"model.path={model(name)}",
        "parallel={}",
        "cluster={}",
        "rollout.backend=builtin",
        "rollout.tp=1",
        "reward.workers=1",
        "rollout.val_samples=1",
    ]
    if "distill" in recipe:
        small += [f"teacher.path={model(name)}", "teacher.parallel=null"]
    small += [
        "trainer={steps: 1, prompts_per_step: 2, output_dir: run}",
        "rollout.max_new_tokens=8",
        "algorithm.overlong_buffer=2",
        "algorithm.max_sampling_rounds=1",
    ]
    archspan.train(recipe, *small)
    assert Run("run").column("reward/failed") == [0] and Run("run").column("val/count")[0] > 0


def test_the_generated_pages_are_current():
    sys.path.insert(0, str(ROOT / "docs"))
    import generate

    for path, text in generate.pages().items():
        assert path.read_text() == text, "run `python docs/generate.py`"
