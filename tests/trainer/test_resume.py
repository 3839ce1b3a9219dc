"""A run that stops in any way goes on as an unbroken one would."""

import json
import os
import random
import shutil
import signal
import time
import zipfile
from pathlib import Path

import pytest
from support import DP2, EP2, ONE, PP2, REWARD, TP2, assert_same_tensors, flags, slow, tensors, wait_for

from archspan.bridge import AutoBridge
from archspan.bridge.convert import to_hugging_face
from archspan.config.layout import Layout
from archspan.errors import RunError, UserError
from archspan.trainer.attempt import Attempt

# Ten rows in batches of three, so steps straddle epochs. A large epsilon keeps Adam from blowing up rounding.
LONG = (
    "trainer.steps=6",
    "trainer.save_every=2",
    "trainer.updates_per_step=2",
    "optim.warmup_steps=3",
    "optim.schedule=cosine",
    "optim.eps=1e-4",
)
ROUNDING = 2e-5


class Crash(BaseException):
    pass


def stop_after(step, monkeypatch, action):
    remaining_steps = Attempt.remaining_steps

    def crashing(attempt):
        for number in remaining_steps(attempt):
            yield number
            if number == step:
                raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Attempt, "remaining_steps", crashing)
        action()


def assert_same_run(run, unbroken, atol=0.0):
    assert run.column("step") == unbroken.column("step")
    assert run.column("actor/lr") == unbroken.column("actor/lr")
    assert sorted(path.name for path in (run.path / "rollouts").iterdir()) == sorted(
        path.name for path in (unbroken.path / "rollouts").iterdir()
    )
    for step in filter(None, run.column("step")):
        first, second = (
            [(e["row"], e["response_ids"]) for e in own.episodes(step)] for own in (run, unbroken)
        )
        assert first == second
    assert_same_tensors(run.model, unbroken.model, atol)
    assert not list(run.path.rglob("*.partial"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", []),
        ("qwen2", ["model.dtype=bfloat16"]),
        (
            "llama",
            [
                "algorithm.advantage=gae",
                "algorithm.kl_coef=0.1",
                "algorithm.kl_in=reward",
                "algorithm.kl_target=0.01",
            ],
        ),
        slow("glm4-moe", ["model.lora.rank=2", "model.dtype=bfloat16"]),
        ("qwen3-vl", ["model.freeze_vision=true", "engine.offload=[optimizer, parameters]"]),
        slow("gemma2", ["engine.backend=fsdp", "model.dtype=bfloat16"]),
    ],
    ids=str,
)
def test_resuming_is_exact(job, monkeypatch, name, options):
    stop_after(3, monkeypatch, lambda: job.train(*LONG, *options, model=name))
    assert job.run().column("step") == [1, 2, 3]
    assert_same_run(
        job.train(*LONG, *options, model=name), job.train(*LONG, *options, model=name, name="unbroken")
    )


@pytest.mark.parametrize(
    ("name", "layout", "then", "options"),
    [
        ("qwen2", TP2, PP2, []),
        ("llama-odd-heads", TP2, DP2, []),
        slow("qwen2", DP2, ONE, []),
        ("qwen2", PP2, TP2, ["model.lora.rank=2"]),
        slow("deepseek-v3", EP2, ONE, []),
        ("qwen3-moe", EP2, Layout(tp=2, etp=2), []),
        slow("olmo2", DP2, ONE, ["engine.backend=fsdp"]),
    ],
    ids=str,
)
def test_resuming_on_another_layout(job, monkeypatch, shared_ranks, name, layout, then, options):
    stop_after(2, monkeypatch, lambda: job.train(*LONG, *options, *flags(layout), model=name))
    assert_same_run(
        job.train(*LONG, *options, *flags(then), model=name),
        job.train(*LONG, *options, model=name, name="unbroken"),
        ROUNDING,
    )


@pytest.mark.parametrize("backends", [("fsdp", "megatron"), ("megatron", "fsdp")], ids=str)
def test_resuming_with_the_other_engine(job, monkeypatch, backends):
    first, second = (f"engine.backend={backend}" for backend in backends)
    stop_after(2, monkeypatch, lambda: job.train(*LONG, first, model="qwen2-moe"))
    assert_same_run(
        job.train(*LONG, second, model="qwen2-moe"),
        job.train(*LONG, model="qwen2-moe", name="unbroken"),
        ROUNDING,
    )


KILLS = [(ONE, ONE)] * 6 + [
    (TP2, TP2),
    (PP2, PP2),
    (DP2, DP2),
    (EP2, EP2),
    (TP2, PP2),
    (PP2, DP2),
    (DP2, ONE),
    (ONE, TP2),
]
KILLS += [(TP2, ONE), (PP2, TP2), (DP2, TP2), (ONE, DP2), (EP2, ONE), (EP2, PP2)]
HELD_REWARD = """
import os, time, zlib

def compute_score(solution_str, trainer_state):
    while trainer_state.global_step == 5 and os.path.exists(__file__ + ".held"):
        time.sleep(0.05)
    return zlib.crc32(solution_str.encode()) % 100 / 100
"""


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[] if n == 0 else pytest.mark.slow) for n in range(20)]
)
def test_sigkill_at_a_random_moment(job, shared_ranks, seed):
    """Odd seeds kill while a checkpoint is being written. The last step waits, so the kill is never too late."""
    job.reward(HELD_REWARD)
    held = job.file("reward.py.held", "")
    rng, (first, second), run = random.Random(seed), KILLS[seed], job.run()
    name, step = "qwen3-moe" if first == EP2 else "qwen2", rng.randint(1, 4)
    command = job.start(*LONG, "trainer.save_every=1", *flags(first), model=name)
    wait_for(lambda: run.steps_logged >= step and command.processes())
    if seed % 2:
        wait_for(
            lambda: list(run.path.glob("checkpoints/.step_*.partial/actor/*")) or run.checkpoint(5).exists()
        )
    time.sleep(rng.uniform(0, 0.01 if seed % 2 else 0.3))
    command.process.kill()
    command.finish(-signal.SIGKILL)
    held.unlink()
    assert not run.model.exists()
    unbroken = job.train(*LONG, *flags(second), model=name, name="unbroken")
    assert_same_run(
        job.train(*LONG, *flags(second), model=name), unbroken, 0 if first == second else ROUNDING
    )


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_signal_saves_and_exits(job, number):
    job.reward(REWARD.replace("    return", "    time.sleep(0.05)\n    return") + "import time")
    command = job.start(*LONG, "trainer.save_every=0")
    wait_for(lambda: job.run().steps_logged)
    command.process.send_signal(number)
    assert "The same command resumes" in command.finish(128 + number)
    assert job.run().checkpoint(job.run().steps_logged).is_dir()
    job.reward(REWARD)
    assert_same_run(job.train(*LONG), job.train(*LONG, name="unbroken"))


@pytest.mark.slow
def test_a_second_ctrl_c_exits_at_once_and_a_second_run_is_refused(job):
    flag = job.folder / "updating"
    slow = job.file(
        "slow.py", f"import time\ndef loss(*_):\n    open({str(flag)!r}, 'w')\n    time.sleep(600)\n"
    )
    command = job.start(f"algorithm.loss={slow}")
    wait_for(flag.exists)
    with pytest.raises(UserError, match="Another run is writing"):
        job.train()
    for _ in range(2):
        command.process.send_signal(signal.SIGINT)
        time.sleep(0.3)
    command.finish(130, seconds=5)


@pytest.mark.parametrize("layout", [TP2], ids=str)
@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, signal.SIGSTOP],
    ids=["killed", "stopped"],
)
@pytest.mark.slow
def test_a_lost_rank_is_replaced(job, shared_ranks, number, layout):
    command = job.start(*LONG, *flags(layout), "trainer.worker_timeout_s=20")
    wait_for(lambda: job.run().steps_logged >= 3)
    command.ranks()[-1].send_signal(number)
    assert "Restarting the ranks (1 of 3)" in command.finish()
    assert_same_run(job.run(), job.train(*LONG, *flags(layout), name="unbroken"))


@pytest.mark.slow
def test_restarts_are_bounded(job):
    dying = job.file("dying.py", "import os\ndef loss(*_): os._exit(1)\n")
    assert "used up trainer.max_restarts" in job.start(
        f"algorithm.loss={dying}", *flags(DP2), "trainer.max_restarts=0"
    ).finish(1)


@pytest.mark.parametrize("damage", ["truncated", "one bit", "missing file", "no manifest"])
def test_a_damaged_checkpoint_is_skipped_and_kept(job, monkeypatch, capsys, damage):
    stop_after(4, monkeypatch, lambda: job.train(*LONG))
    newest = job.run().checkpoint(4)
    shard = next(newest.glob("actor/*.distcp"))
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    if damage in ("truncated", "one bit"):
        shard.write_bytes(content[:1000] if damage == "truncated" else content)
    else:
        (shard if damage == "missing file" else newest / "archspan.json").unlink()
    run = job.train(*LONG, "trainer.keep_last=1")
    assert "Skipping a checkpoint" in capsys.readouterr().out
    assert len(list(run.path.glob("checkpoints/damaged/step_000004*/actor/tensors.json"))) == 1
    assert_same_run(run, job.train(*LONG, name="unbroken"))


def test_a_full_disk_during_a_save(job, monkeypatch):
    """The kernel's limit on a file's size fails the checkpoint's writes as a full disk does."""
    stop_after(2, monkeypatch, lambda: job.train(*LONG, "trainer.keep_last=1"))
    limit = ["sh", "-c", 'ulimit -f 200; exec "$@"', "sh"]
    assert "could not be written" in job.start(*LONG, "trainer.keep_last=1", prefix=limit).finish(1)
    assert [path.name for path in (job.run().path / "checkpoints").iterdir()] == ["step_000002"]
    assert_same_run(job.train(*LONG), job.train(*LONG, name="unbroken"))


def test_old_checkpoints_go_but_the_best_stays(job, monkeypatch):
    scores = iter([9, 1, 5, 2, 3, 4])
    monkeypatch.setattr(
        "archspan.trainer.metrics.Scores.metrics", lambda _: {"val/reward/mean": next(scores)}
    )
    run = job.train(
        f"data.val={job.folder / 'rows.jsonl'}",
        "trainer.steps=5",
        "trainer.val_every=1",
        "trainer.save_every=1",
        "trainer.keep_last=2",
        "trainer.keep_best=true",
    )
    assert sorted(path.name[-1] for path in (run.path / "checkpoints").iterdir()) == ["2", "4", "5"]


def test_another_model_or_data_set_is_refused(job):
    run = job.train()
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=r"another model\.path"):
        job.train(model="mistral")
    job.rows([{"prompt": "other", "answer": "1"}])
    with pytest.raises(UserError, match=r"another data\.train"):
        job.train()
    assert before == {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def test_a_folder_of_somebody_elses_is_refused(job):
    (job.run().model).mkdir(parents=True)
    with pytest.raises(UserError, match="would overwrite its model"):
        job.train()


def test_a_finished_run_is_left_alone_and_can_be_extended(job):
    written = (job.train().model / "model.safetensors").stat().st_mtime_ns
    assert (job.train().model / "model.safetensors").stat().st_mtime_ns == written
    assert_same_run(job.train("trainer.steps=3"), job.train("trainer.steps=3", name="unbroken"))
    with pytest.raises(UserError, match=r"past trainer\.steps"):
        job.train("trainer.steps=2")


def test_a_finished_run_without_checkpoints_keeps_its_records(job):
    shutil.rmtree(job.train().path / "checkpoints")
    with pytest.raises(UserError, match="without its checkpoints"):
        job.train("trainer.steps=2")
    assert job.run().column("step") == [1]


def test_a_template_that_writes_the_time_still_resumes(job):
    template = job.file("dated.jinja", "{{ strftime_now('%f') }} {{ messages[0].content }}")
    job.train(f"data.chat_template={template}")
    assert job.train(f"data.chat_template={template}", "trainer.steps=2").column("step") == [1, 2]


def test_a_later_format_is_refused_and_not_skipped(job):
    path = job.train().checkpoint(1) / "archspan.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        job.train("trainer.steps=2")


def test_a_non_finite_gradient_is_skipped_and_repeats_stop_the_run(job, model):
    broken = job.file(
        "broken.py", "def loss(tokens, config): return tokens.logprobs * float('nan'), tokens.mask\n"
    )
    run = job.train(f"algorithm.loss={broken}", "trainer.steps=2")
    assert run.column("actor/skipped_updates") == [1, 1]
    assert_same_tensors(run.model, model("llama"))
    with pytest.raises(RunError, match="not finite in 3 updates in a row"):
        job.train(f"algorithm.loss={broken}", "trainer.steps=3")


def test_out_of_memory_names_a_setting(job):
    greedy = job.file("greedy.py", "def loss(tokens, config): tokens.logprobs.new_empty(2**50)\n")
    with pytest.raises(RunError, match=r"Lower engine\.max_tokens_per_microbatch"):
        job.train(f"algorithm.loss={greedy}")


def test_a_run_folder_of_format_1_opens_and_resumes(tmp_path, monkeypatch):
    """The archive holds a model, its data, a run stopped after step 2, and that run's weights at steps 2 and 4."""
    import archspan

    zipfile.ZipFile(Path(__file__).parents[1] / "fixtures/format_1.zip").extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    to_hugging_face(AutoBridge.from_pretrained("run/checkpoints/step_000002"), tmp_path / "exported")
    assert_same_tensors(tmp_path / "exported", tmp_path / "at_2")
    shutil.rmtree(tmp_path / "run/model")
    assert_same_tensors(tensors(archspan.train("job.yaml", "trainer.steps=4")), tmp_path / "at_4", ROUNDING)


HOLDS_UP_A_SAVE = """
import os, time
from archspan.checkpoint import torch_dist

def write_half(path, chunks, common, write=torch_dist.write_chunks):
    if "step_000004" in str(path) and common is not None and os.path.exists({flag!r}):
        write(path, list(chunks)[::2], common)
        with open({flag!r}, "w") as file:
            file.write(str(os.getpid()))
        time.sleep(600)
    return write(path, chunks, common)

torch_dist.write_chunks = write_half
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "victim"), [(ONE, "controller"), (DP2, "controller"), (DP2, "rank")], ids=str
)
def test_sigkill_during_a_background_save(job, shared_ranks, layout, victim):
    """Rank 0 stops halfway through step 4's file, and training is past that step when the kill comes."""
    flag, run = job.file("writer.pid", ""), job.run()
    on_every_rank = job.file("hold.py", HOLDS_UP_A_SAVE.format(flag=str(flag)))
    options = (*LONG, *flags(layout), "trainer.keep_last=1")
    command = job.start(*options, f"model.families=[{on_every_rank}]")
    writer = int(wait_for(lambda: run.steps_logged == 6 and command.processes() and flag.read_text()))
    flag.unlink()
    assert [path.name for path in run.path.glob("checkpoints/step_*")] == ["step_000002"]
    if victim == "rank":
        os.kill(writer, signal.SIGKILL)
        assert "Restarting the ranks (1 of 3)" in command.finish()
    else:
        command.process.kill()
        command.finish(-signal.SIGKILL)
        job.train(*options)
    assert_same_run(run, job.train(*options, name="unbroken"))
