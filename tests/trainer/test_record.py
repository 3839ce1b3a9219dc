"""A run's folder says what was trained, and a run that stops loses and leaves nothing."""

import errno
import itertools
import json
import shutil
import signal
from pathlib import Path

import pytest
import yaml
from support import DP2, flags, steps_finished, wait_for

from archspan.errors import UserError
from archspan.rollout.sampler import Sampler
from archspan.trainer.collector import Collector
from archspan.trainer.episode_file import EpisodeFile
from archspan.trainer.run_folder import RunFolder
from archspan.workers.rollout_pool import RolloutPool


def contents(run):
    return {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def test_a_finished_run_keeps_its_record_and_says_so(job, capsys):
    before = contents(job.train())
    capsys.readouterr()
    assert contents(job.train("optim.lr=0.5")) == before
    output = capsys.readouterr().out
    assert "already finished" in output and "optim.lr from 0.001 to 0.5" in output


def test_a_resume_records_from_which_step_its_settings_hold(job, capsys):
    def changes():
        return [
            (s["from_step"], s["changed"])
            for s in json.loads((run.path / "run.json").read_text())["settings"]
        ]

    run = job.train()
    job.train("trainer.steps=2", "optim.lr=0.5")
    assert "From step 2 on" in capsys.readouterr().out
    steps = {"trainer.steps": {"from": 1, "to": 2}}
    assert changes() == [(1, {}), (2, {"optim.lr": {"from": 0.001, "to": 0.5}} | steps)]
    assert yaml.safe_load((run.path / "config.yaml").read_text())["optim"]["lr"] == 0.5

    shutil.rmtree(run.checkpoint(2))  # so step 2 is trained again, at the first rate
    job.train("trainer.steps=2")
    assert changes() == [(1, {}), (2, steps)]


def test_the_models_config_counts_by_its_meaning(job, model, tmp_path):
    source = shutil.copytree(model("mistral"), tmp_path / "source")
    config = json.loads((source / "config.json").read_text())

    def resume_with(values):
        (source / "config.json").write_text(json.dumps(values))
        return job.train(f"model.path={source}", "trainer.steps=2")

    job.train(f"model.path={source}")
    rope = config["rope_parameters"]
    for name, change in {
        "rope_theta": {"rope_parameters": rope | {"rope_theta": 500.0}},
        "factor": {"rope_parameters": rope | {"rope_type": "linear", "factor": 2.0}},
        "rms_norm_eps": {"rms_norm_eps": 1e-5},
        "sliding_window": {"sliding_window": None},
    }.items():
        with pytest.raises(UserError, match=rf"another model\.path's config.*{name}"):
            resume_with(config | change)
    respelled = {key: value for key, value in reversed(config.items()) if key != "rope_parameters"}
    respelled |= {"rope_theta": 300, "transformers_version": "4.40.0", "use_cache": False}
    assert resume_with(respelled).column("step") == [1, 2]


def test_a_changed_column_of_the_reward_is_refused(job):
    row = {"prompt": "count", "answer": "1", "data_source": "a", "tests": ["x"], "extra_info": {"level": 1}}
    job.rows([row])
    job.train()
    for change in ({"data_source": "b"}, {"tests": ["y"]}, {"extra_info": {"level": 2}}):
        job.rows([row | change])
        with pytest.raises(UserError, match=r"another data\.train"):
            job.train("trainer.steps=2")


@pytest.mark.parametrize("updates", [1, 2])
def test_a_critic_warms_up_on_responses_that_are_all_cut_off(job, updates):
    job.rows([{"prompt": "count", "answer": str(n)} for n in range(4)])
    run = job.train(
        "algorithm.advantage=gae",
        "critic.warmup_steps=1",
        "rollout.min_new_tokens=7",
        "trainer.steps=2",
        f"trainer.updates_per_step={updates}",
        "trainer.epochs_per_step=2",
    )
    assert run.column("response/cut_off") == [1, 1]
    assert len(run.column("critic/loss")) == 2 and run.column("actor/grad_norm")[0] > 0


@pytest.mark.parametrize(
    ("owner", "method", "error", "saved"),
    [
        (Sampler, "step", OSError(errno.EIO, "Input/output error"), 2),
        (Sampler, "step", ValueError("a bug"), 2),
        (Collector, "load_weights", OSError(errno.ENOSPC, "No space left on device"), 3),
    ],
)
def test_an_error_outside_an_update_saves_the_finished_steps(job, monkeypatch, owner, method, error, saved):
    action, finished = getattr(owner, method), steps_finished(monkeypatch)

    def failing(*args, **kwargs):
        if finished == [1, 2]:
            raise error
        return action(*args, **kwargs)

    monkeypatch.setattr(owner, method, failing)
    with pytest.raises(type(error)):
        job.train("trainer.steps=5", "trainer.save_every=0")
    assert job.run().checkpoint(saved).is_dir()


@pytest.mark.parametrize(("owner", "method"), [(RolloutPool, "records"), (RunFolder, "add_metrics")])
def test_a_record_that_cannot_be_written_saves_and_stops(job, monkeypatch, owner, method):
    action, finished, calls = getattr(owner, method), steps_finished(monkeypatch), itertools.count(1)

    def failing(*args):
        if next(calls) == 3:
            raise OSError(errno.ESTALE, "Stale file handle")
        return action(*args)

    monkeypatch.setattr(owner, method, failing)
    with pytest.raises(OSError, match="Stale"):
        job.train("trainer.steps=500", "trainer.save_every=0")
    assert 3 <= finished[-1] < 500 and job.run().checkpoint(finished[-1]).is_dir()
    assert (job.run().path / "rollouts/step_000003.jsonl").exists() == (owner is RunFolder)


def test_the_loop_does_not_wait_for_records_and_the_checkpoint_does(job, monkeypatch):
    append, finished, seen = EpisodeFile.append, steps_finished(monkeypatch), []

    def held_up(file, groups):
        wait_for(lambda: len(finished) == 3, 60)
        seen.append(job.run().checkpoint(3).exists())
        append(file, groups)

    monkeypatch.setattr(EpisodeFile, "append", held_up)
    run = job.train("trainer.steps=3")
    assert seen == [False] * 3 and run.column("step") == [1, 2, 3] and len(run.episodes(3)) == 9


FAILING_SAMPLER = """
import tempfile
import torch.distributed as dist
from archspan.rollout.sampler import Sampler

add = Sampler.add

def failing(sampler, request):
    sampler.litter = tempfile.TemporaryDirectory("litter")
    if dist.get_rank() == 1 and request.group[1] >= 6:  # in the third step
        raise ValueError("no sample")
    return add(sampler, request)

Sampler.add = failing
"""


@pytest.mark.slow
def test_a_rank_that_raises_while_sampling_loses_no_step_and_leaves_no_file(job, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    patch = job.file("failing.py", FAILING_SAMPLER)
    options = ("trainer.steps=4", "trainer.save_every=0", f"model.families=[{patch}]", *flags(DP2))
    output = job.start(*options, env={"TMPDIR": str(temporary)}).finish(1)
    left = [path.name for path in temporary.iterdir() if not path.name.startswith("torchinductor")]
    assert "no sample" in output and "Warning" not in output
    assert (job.run().checkpoint(2).is_dir(), left) == (True, [])


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_signal_while_ray_starts_leaves_no_folder(job, number):
    def ray_folder():
        for process in command.processes():
            if "archspan.workers.local_ray" in (arguments := process.cmdline()):
                return Path(json.loads(arguments[-1])["temp_dir"])

    command = job.start(*flags(DP2))
    folder = wait_for(ray_folder)
    wait_for(lambda: any(folder.iterdir()))
    command.process.send_signal(number)
    command.finish(-number)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("intact", "damaged"),
    [(b"{", b"\xff"), (b"reward", b"rew\xc3rd"), (b'"step": 1', b'"step": 9'), (b'"step"', b'"stop"')],
)
def test_a_damaged_line_of_the_metrics_is_kept_aside(job, capsys, intact, damaged):
    run = job.train("trainer.steps=2")
    first, second = (run.path / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    first = first.replace(intact, damaged, 1)
    (run.path / "metrics.jsonl").write_bytes(first + second)
    assert job.train("trainer.steps=3").column("step") == [2, 3]
    assert (run.path / "metrics.damaged.jsonl").read_bytes() == first
    assert "metrics.damaged.jsonl" in capsys.readouterr().out
