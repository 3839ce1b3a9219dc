"""Kept steps and their replay, and saved episodes under another reward."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
from PIL import Image
from support import DP2, TP2, flags, read_lines, slow, write_lines
from typer.testing import CliRunner

import archspan
from archspan.batch.archive import read_episodes, write_episodes
from archspan.batch.episode import Episode, PlacedImage, Prompt
from archspan.cli import app
from archspan.errors import RunError, UserError
from archspan.trainer.debugging import keeper
from archspan.workers import updates

from .test_guards import shift_logprobs

# It gives NaN, or raises, for a group's best episodes while a file says so.
LOSS = """
import pathlib, torch
from archspan.algorithms.losses import ppo

def loss(tokens, config):
    value, clipped = ppo(tokens, config)
    fault = pathlib.Path(__file__).with_name("fault")
    if fault.exists() and fault.read_text() == "raise":
        raise ValueError("a planted fault")
    if fault.exists():
        value = value * torch.where(tokens.advantages > 0, torch.nan, 1.0)
    return value, clipped
"""
PLANT = """
import pathlib

def on_step(event):
    if event.step == 1:
        pathlib.Path(__file__).with_name("fault").write_text({fault!r})
"""


def faulty(job, fault):
    """From step 2 on."""
    callback = job.file("plant.py", PLANT.format(fault=fault))
    return f"algorithm.loss={job.file('loss.py', LOSS)}", f"trainer.callbacks={callback}:on_step"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def assert_as_logged(replayed, run, role="actor", rel=1e-6):
    [logged] = [row for row in run.metrics if row["step"] == replayed["step"]]
    own = [update for update in replayed["updates"] if update["role"] == role]
    assert replayed["other_weights"] is None and logged[f"{role}/grad_norm"] > 0
    for name in ("grad_norm", "loss"):
        expected = pytest.approx(logged[f"{role}/{name}"], rel=rel, abs=1e-6)
        assert numpy.mean([update[name] for update in own]) == expected
        assert numpy.mean([update[f"original_{name}"] for update in own]) == expected


def test_an_archive_holds_all_of_an_episode(tmp_path):
    pixels = {"pixel_values": torch.rand(4, 3).bfloat16().T}
    image = PlacedImage(1, Prompt([7, 7], {"pixel_values": torch.rand(2, 3)}), key=-5)
    prompt = Prompt([1, 7, 7, 2], pixels, row=3, later_images=(image,))
    columns = {"advantages": numpy.float32([1, numpy.nan, 0, 2]), "kept_ids": numpy.int32([[1, -1]] * 4)}
    routes = numpy.arange(16, dtype=numpy.uint16).reshape(8, 1, 2)
    first = Episode(prompt, [4, 7, 7, 5], [1, 0, 0, 1], 0, ((3, 0),), columns, ((0, 2),), (image,), routes)
    write_episodes(tmp_path / "part", [first, Episode(prompt, [2], overlap=1)])
    read, second = read_episodes(tmp_path / "part")
    assert read.prompt is second.prompt and read.prompt.row == 3 and second.overlap == 1
    assert read.size() == first.size() and (read.branches, read.versions) == (first.branches, first.versions)
    numpy.testing.assert_equal((read.per_token, read.routes), (columns, routes))
    torch.testing.assert_close(read.prompt.images, pixels, rtol=0, atol=0)
    torch.testing.assert_close(read.images[0].content.images, image.content.images, rtol=0, atol=0)
    (tmp_path / "part").write_bytes(b"cut")
    with pytest.raises(UserError, match="missing or damaged"):
        read_episodes(tmp_path / "part")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", ("trainer.updates_per_step=2", "algorithm.kl_coef=0.1")),
        slow("llama", ("algorithm.advantage=gae", "trainer.epochs_per_step=2", "trainer.keep_steps=[1,2]")),
        slow("llama", ("engine.backend=fsdp", "trainer.save_every=1", "trainer.keep_last=1")),
        slow("llama", ("model.lora.rank=2", "trainer.keep_steps=[1,2]")),
        slow("qwen3-moe", ("rollout.router_replay=true",)),
    ],
)
def test_a_replayed_step_gives_the_original_gradient_norm(job, name, options):
    run = job.train("trainer.steps=2", "trainer.keep_steps=[2]", *options, model=name)
    before = contents(run.path)
    for kept in (run.path / "kept").iterdir():
        replayed = archspan.replay(run.path, step=int(kept.name[-1]))
        for role in {"actor"} | {update["role"] for update in replayed["updates"]}:
            assert_as_logged(replayed, run, role)
    assert contents(run.path) == before
    with pytest.raises(UserError, match=r"cannot change algorithm\.gamma"):
        archspan.replay(run.path, "algorithm.gamma=0.5")
    with pytest.raises(UserError, match="keeps only step"):
        archspan.replay(run.path, step=3)


@pytest.mark.slow
def test_a_step_with_images_is_replayed_and_rescored(job):
    Image.effect_mandelbrot((24, 16), (-2, -1, 1, 1), 40).convert("RGB").save(job.folder / "a.png")
    job.rows([{"prompt": f"see {n} <image>", "images": ["a.png"], "answer": "x"} for n in range(3)])
    run = job.train("trainer.keep_steps=[1]", model="qwen2.5-vl")
    assert_as_logged(archspan.replay(run.path), run)
    assert archspan.rescore(run.path, reward=lambda images: len(images))["steps"][0]["after"] == 1


@pytest.mark.slow
def test_a_teachers_step_is_replayed_and_another_model_is_named(job, model):
    run = job.train("trainer.keep_steps=[1]", f"teacher.path={model('qwen3')}", "teacher.top_k=4")
    assert_as_logged(archspan.replay(run.path), run)
    other = archspan.replay(run.path, f"model.path={model('qwen3')}")
    assert "did not begin with" in other["other_weights"]


@pytest.mark.slow
@pytest.mark.parametrize("train", [archspan.dpo, archspan.reward_model])
def test_a_step_of_pairs_is_replayed(job, train):
    job.rows([{"prompt": f"count {n}", "chosen": f"{n} x", "rejected": "no"} for n in range(6)])
    values = {key: value for key, value in job.values.items() if key not in ("reward", "rollout")}
    train(values, *job.arguments(["trainer.steps=2", "trainer.keep_steps=[2]"], "run", None))
    assert_as_logged(archspan.replay(job.run().path), job.run())


@pytest.mark.slow
def test_an_sft_step_is_replayed(job):
    chat = [{"role": "user", "content": "count"}]
    job.rows([{"messages": [*chat, {"role": "assistant", "content": f"{n} x"}]} for n in range(6)])
    run = job.sft("trainer.steps=2", "trainer.keep_steps=[2]")
    assert_as_logged(archspan.replay(run.path), run)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP2], ids=str)
def test_a_step_is_replayed_on_another_layout(job, shared_ranks, layout):
    options = ("trainer.steps=2", "trainer.keep_steps=[2]", "trainer.updates_per_step=2")
    run = job.train(*options, *flags(DP2))
    assert_as_logged(archspan.replay(run.path), run, rel=1e-4)
    assert_as_logged(archspan.replay(run.path, *flags(layout)), run, rel=1e-4)
    fault = f"algorithm.loss={job.file('loss.py', LOSS)}"
    job.file("fault", "nan")
    alone, split = (archspan.replay(run.path, fault, *own)["updates"][0] for own in ([], flags(DP2)))
    assert alone["not_finite"]["episodes"] and alone["not_finite"] == split["not_finite"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [DP2], ids=str)
def test_ranks_that_raise_leave_the_batch_and_no_weights(job, shared_ranks, layout):
    with pytest.raises(Exception, match="a planted fault"):
        job.train("trainer.steps=2", *faulty(job, "raise"), *flags(layout))
    (job.folder / "fault").unlink()
    replayed = archspan.replay(job.run().path)
    assert "the initial ones" in replayed["other_weights"] and replayed["updates"][0]["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("option", ["engine.backend=megatron", "engine.backend=fsdp", "model.lora.rank=2"])
def test_skipped_steps_are_kept_and_their_faults_named(job, option):
    with pytest.raises(RunError, match="not finite in 3 updates"):
        job.train("trainer.steps=5", option, *faulty(job, "nan"))
    run = job.run()
    assert sorted(path.name for path in (run.path / "kept").iterdir()) == ["step_000003", "step_000004"]
    [update] = json.loads(command("replay", run.path, "--step", 3, "--json"))["updates"]
    assert update["grad_norm"] == update["original_grad_norm"] == "nan"
    found = update["not_finite"]
    best = {(saved["row"], saved["sample"]) for saved in run.episodes(3) if saved["advantage"] > 0}
    assert {(episode["row"], episode["sample"]) for episode in found["episodes"]} == best
    assert not found["weights"] and any("layers.0.self_attn.q_proj" in name for name in found["gradients"])
    shown = command("replay", run.path)
    assert "Step 4 stopped the run" in shown and "Not finite in update 1" in shown
    assert archspan.replay(run.path, "algorithm.loss=ppo")["updates"][0]["grad_norm"] > 0


@pytest.mark.slow
def test_a_critics_fault_is_named(job):
    job.reward("def compute_score(solution_str):\n    return 1e30 * len(solution_str)\n")
    run = job.train("algorithm.advantage=gae")
    critic = archspan.replay(run.path)["updates"][0]
    assert critic["role"] == "critic" and "loss" in critic["not_finite"]["episodes"][0]["in"]


@pytest.mark.slow
def test_an_update_that_raised_is_replayed_from_its_own_weights(job):
    options = ("trainer.steps=2", *faulty(job, "raise"))
    with pytest.raises(ValueError, match="a planted fault"):
        job.train(*options)
    with pytest.raises(ValueError, match="a planted fault"):
        archspan.replay(job.run().path)
    [update] = archspan.replay(job.run().path, "algorithm.loss=ppo")["updates"]
    healthy = job.train("trainer.steps=2", name="healthy")
    assert update["grad_norm"] == pytest.approx(healthy.column("actor/grad_norm")[1], rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("save_every", [0, 1])
def test_a_gap_is_replayed_and_other_weights_are_named(job, monkeypatch, save_every):
    shift_logprobs(monkeypatch, -8, after=1)
    with pytest.raises(RunError, match="log-probs differ"):
        job.train("trainer.steps=2", f"trainer.save_every={save_every}")
    replayed = archspan.replay(job.run().path)
    [update] = replayed["updates"]
    assert update["logprob_gap"] == pytest.approx(8, abs=0.5)
    if save_every:
        assert not replayed["other_weights"]
        assert update["grad_norm"] == pytest.approx(update["original_grad_norm"], rel=1e-6)
    else:
        assert "from after its updates" in replayed["other_weights"]


@pytest.mark.slow
def test_failing_to_keep_a_step_costs_nothing_else(job, monkeypatch, capsys):
    def full(*_):
        raise OSError("No space left")

    monkeypatch.setattr(updates, "write_episodes", full)
    monkeypatch.setattr(keeper, "ROOM_IN_CHECKPOINTS", shutil.disk_usage(job.folder).total)
    with pytest.raises(RunError, match="not finite in 3 updates"):
        job.train("trainer.steps=5", "trainer.save_every=2", *faulty(job, "nan"))
    shown = capsys.readouterr().out
    assert "Step 4 was not kept" in shown and "to leave room" in shown
    assert job.run().checkpoint(2).exists() and not any(job.run().path.glob("kept/*"))


def test_rescore_shows_what_moved_in_a_run_of_format_1(tmp_path, monkeypatch):
    zipfile.ZipFile(Path(__file__).parents[1] / "fixtures/format_1.zip").extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    Path("model/model.safetensors").unlink()
    Path("new.py").write_text("def compute_score(response_ids):\n    return response_ids[0]\n")
    before = contents(tmp_path / "run")
    result = json.loads(command("rescore", "run", "reward.function=new.py", "reward.workers=1", "--json"))
    steps = [read_lines(f"run/rollouts/step_00000{step}.jsonl") for step in (1, 2)]
    for row, saved in zip(result["steps"], steps, strict=True):
        assert row["before"] == pytest.approx(numpy.mean([own["reward"] for own in saved]))
        assert row["after"] == pytest.approx(numpy.mean([own["response_ids"][0] for own in saved]))
    largest = max(abs(own["response_ids"][0] - own["reward"]) for saved in steps for own in saved)
    assert abs(result["episodes"][0]["after"] - result["episodes"][0]["before"]) == largest
    assert result["groups"] and not result["notes"] and contents(tmp_path / "run") == before
    with pytest.raises(UserError, match=r"cannot change optim\.lr"):
        archspan.rescore("run", "optim.lr=1")


EVERYTHING = """
import zlib

def compute_score(solution_str, ground_truth, messages, prompt, finish_reason, response_ids, trainer_state, scale=1):
    seen = (solution_str, ground_truth, messages, prompt, finish_reason, response_ids, trainer_state)
    return scale * (zlib.crc32(ascii(seen).encode()) % 1000)
"""


@pytest.mark.slow
def test_the_same_reward_moves_nothing_and_a_scaled_one_no_ranking(job):
    job.reward(EVERYTHING)
    val = write_lines(job.folder / "val.jsonl", [{"prompt": f"say {n}", "answer": "1"} for n in range(3)])
    run = job.train("trainer.steps=2", f"data.val={val}", "algorithm.overlong_buffer=3")
    same = archspan.rescore(run.path)
    places = [("train", 1), ("train", 2), ("validation", 0), ("validation", 2)]
    assert [(row["split"], row["step"]) for row in same["steps"]] == places
    assert not any(row["moved"] or row["failed_after"] for row in same["steps"]) and not same["notes"]
    shown = command("rescore", run.path, "reward.kwargs={scale: 2}")
    assert "24 of 24 rewards moved" in shown and "ranking changed" not in shown
    assert "ranking changed" in command("rescore", run.path, "reward.kwargs={scale: -1}")


AGENT = """
async def agent(conversation):
    await conversation.generate(2)
    conversation.reward_turn(0.25)
    conversation.observe([{"role": "user", "content": "more"}])
    await conversation.generate(2)
    return 3.0
"""


@pytest.mark.slow
def test_an_agents_parts_stay_and_its_chat_is_refused(job):
    run = job.train(f"rollout.agent={job.file('agent.py', AGENT)}", "rollout.max_new_tokens=60")
    result = archspan.rescore(run.path, reward=lambda solution_str: 1.0)
    assert result["steps"][0]["after"] == 4.25
    assert "the agent's reward cannot be computed again" in result["notes"][0]
    assert archspan.rescore(run.path, "reward.function=gsm8k")["steps"][0]["after"] == 3.25
    with pytest.raises(UserError, match="needs `messages`"):
        archspan.rescore(run.path, reward=lambda messages: 1.0)
