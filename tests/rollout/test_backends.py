"""One contract for the built-in sampler, vLLM and SGLang. The servers are the real ones."""

import contextlib
import ipaddress
from pathlib import Path

import httpx
import oracle
import psutil
import pytest
import tiny
import torch
import transformers
from PIL import Image
from support import SMOLLM, Run, outputs_of, wait_for

import archspan
from archspan.algorithms.objectives import likelihood_objective
from archspan.batch.episode import Episode
from archspan.batch.handles import Fetcher
from archspan.config.load import load_config
from archspan.config.schema import Config
from archspan.engine.protocol import Head
from archspan.trainer.collector import TRAINING, Collector
from archspan.trainer.job import RlJob
from archspan.trainer.timer import Timer
from archspan.workers.group import Workers
from archspan.workers.passes import Pass
from rollout.test_agents import assert_multi_turn_step

SERVERS = [pytest.param(name, marks=pytest.mark.engines) for name in ("vllm", "sglang")]
SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,
}


def choose(backend):
    python = Path(__file__).parents[2] / f".engines/{backend}/bin/python"
    return [f"rollout.backend={backend}", f"rollout.servers.python={python}"]


class Session:
    """A trainer and two replicas, driven by hand."""

    def __init__(self, backend, folder, stack):
        source = tiny.write("LlamaForCausalLM", folder / "source", **SHAPE)
        (source / "generation_config.json").write_text(
            '{"do_sample": true, "top_k": 1, "repetition_penalty": 3.0}'
        )
        (folder / "rows.jsonl").write_text('{"prompt": "%s"}' % ("x" * 500))
        (folder / "reward.py").write_text("def compute_score(): return 0")
        values = {
            "model": {"path": str(source), "dtype": "float32"},
            "data": {"train": str(folder / "rows.jsonl")},
            "reward": {"function": str(folder / "reward.py"), "workers": 1},
            "rollout": {"temperature": 0.7, "max_new_tokens": 40, "servers": {"replicas": 2}},
            "trainer": {"output_dir": str(folder)},
        }
        self.config = load_config(Config, values, choose(backend))
        self.job = stack.enter_context(RlJob(self.config))
        self.workers = stack.enter_context(Workers(self.config, self.job.roles, self.job.bridges))
        self.collector = stack.enter_context(Collector(self.job, self.workers))
        self.fleet, self.targets = self.collector.backend, iter(range(20, 99))

    @property
    def worker(self):
        return self.collector.pool.members[0].host.worker

    def submit(self, groups=2, samples=2):
        return self.collector.submit(TRAINING, dict.fromkeys(range(groups), 0), [0.7] * samples)

    def gaps(self, pending):
        """From the trainer's current log-probs."""
        summaries = self.collector.wait(pending, Timer())
        handles = [summary.handle for summary in summaries]
        outputs = outputs_of(self.workers, "actor", handles, Head(temperature=0.7))
        episodes = list(map(Fetcher(), handles))
        for summary, episode in zip(summaries, episodes, strict=True):
            assert len(episode.response_ids) == 40 or (episode.response_ids[-1], summary.finish_reason) == (
                2,
                "stop",
            )
        return [
            (logprobs - torch.tensor(episode.per_token["rollout_logprobs"])).abs()
            for logprobs, episode in zip(outputs, episodes, strict=True)
        ]

    def train(self):
        targets = [next(self.targets) for _ in range(4)]
        handles = self.workers.store(
            [Episode(self.job.train.prompt(0), targets, per_token={"loss_weights": torch.ones(4)})]
        )
        [before] = outputs_of(self.workers, "actor", handles, Head())
        self.workers.update("actor", handles, Pass(Head()), likelihood_objective, 0.002)
        [after] = outputs_of(self.workers, "actor", handles, Head())
        assert (after - before).abs().mean() > 0.5


@pytest.fixture(scope="module", params=["builtin", *SERVERS])
def session(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Session(request.param, tmp_path_factory.mktemp(request.param), stack)


def test_log_probs_equal_the_trainers_at_a_temperature(session):
    assert torch.cat(session.gaps(session.submit())).max() < 2e-3


def test_the_models_generation_config_does_not_set_the_sampling(session):
    assert (
        len(
            {
                str(Fetcher()(episode.handle).response_ids)
                for episode in session.collector.wait(session.submit(), Timer())
            }
        )
        == 4
    )


def test_nothing_of_the_old_weights_outlives_an_update(session):
    session.gaps(session.submit())
    session.train()
    session.fleet.load_weights(session.workers.actor_version)
    assert torch.cat(session.gaps(session.submit())).max() < 2e-3


def test_an_update_during_sampling_loses_no_response(session):
    pending = session.submit(4, 4)
    wait_for(lambda: session.worker.generator.waiting)
    session.train()
    session.fleet.load_weights(session.workers.actor_version)
    assert len(session.gaps(pending)) == 16


@pytest.mark.parametrize("session", SERVERS, indirect=True)
def test_a_killed_replica_is_survived_and_comes_back_with_current_weights(session):
    replicas = session.fleet.replicas
    pending = session.submit(4, 4)
    wait_for(lambda: session.worker.client.connections[replicas[0].endpoint].outstanding)
    psutil.Process(replicas[0].host.child.pid).kill()
    assert torch.cat(session.gaps(pending)).max() < 2e-3
    session.train()
    session.fleet.load_weights(session.workers.actor_version)
    wait_for(
        lambda: (
            list(session.fleet.work(lambda: True)) and all(replica.state == "live" for replica in replicas)
        ),
        400,
    )
    assert torch.cat(session.gaps(session.submit())).max() < 2e-3
    assert {home.endpoint for home in session.worker.client.homes.values()} == {
        replica.endpoint for replica in replicas
    }


@pytest.mark.parametrize("session", SERVERS, indirect=True)
def test_servers_listen_on_loopback_and_want_the_key(session):
    replicas = session.fleet.replicas
    assert len(replicas) == 2
    for replica in replicas:
        assert httpx.post(
            replica.endpoint.url + session.fleet.dialect.pause.path, json={}, trust_env=False
        ).status_code in (401, 403)
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            assert not any(replica.endpoint.key in " ".join(process.cmdline()) for replica in replicas)
            for ip in (
                ipaddress.ip_address(own.laddr.ip)
                for own in process.net_connections()
                if own.status == "LISTEN"
            ):
                assert (getattr(ip, "ipv4_mapped", None) or ip).is_loopback, process.cmdline()


@pytest.mark.parametrize("backend", SERVERS)
def test_grpo_on_smollm2(tmp_path, backend):
    options = (
        "trainer.steps=3",
        "trainer.prompts_per_step=4",
        "trainer.val_every=0",
        f"trainer.output_dir={tmp_path}",
    )
    archspan.train("quickstart", f"model.path={SMOLLM}", *options, *choose(backend))
    assert (
        max(Run(tmp_path).column("rollout/logprob_gap")) < 0.1 < max(Run(tmp_path).column("actor/grad_norm"))
    )


@pytest.mark.parametrize("backend", SERVERS)
def test_images(job, tmp_path, backend):
    text = SHAPE | tiny.rope("default", mrope_section=[16, 8, 8])
    tower = tiny.GRID_TOWER | {
        "hidden_size": 128,
        "intermediate_size": 128,
        "out_hidden_size": 256,
        "patch_size": 14,  # SGLang takes no other
        "window_size": 56,
        "fullatt_block_indexes": [1],
    }
    source = tiny.write("qwen2.5-vl", tmp_path / "source", text_config=text, vision_config=tower)
    for colour in ("black", "white"):
        Image.new("RGB", (112, 84), colour).save(tmp_path / f"{colour}.png")
    job.rows(
        [{"prompt": "<image>", "images": [f"{colour}.png"], "answer": "x"} for colour in ("black", "white")]
    )
    run = job.train(f"model.path={source}", "trainer.steps=2", *choose(backend))
    theirs, processor = oracle.load(source), transformers.AutoProcessor.from_pretrained(source)
    for episode in run.episodes():
        picture = Image.open(tmp_path / f"{('black', 'white')[episode['row']]}.png")
        every = oracle.all_logprobs(
            theirs, episode, **processor.image_processor([picture], return_tensors="pt")
        )
        if backend == "sglang":  # it reports log-probs after the ban on placeholders
            every = every.index_fill(1, torch.tensor([5, 6]), -torch.inf).log_softmax(1)
        expected = every[range(len(every)), episode["response_ids"]]
        assert episode["rollout_logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)
    for episode in run.episodes(2):  # the ban can only raise a log-prob, and stale weights would not
        gaps = torch.tensor(episode["rollout_logprobs"]) - torch.tensor(episode["logprobs"])
        assert -1e-3 < gaps.min() <= gaps.max() < (0.1 if backend == "sglang" else 1e-3)


@pytest.mark.parametrize("backend", SERVERS)
def test_several_turns(job, tmp_path, backend):
    source = tiny.write("LlamaForCausalLM", tmp_path / "source", **SHAPE)
    assert_multi_turn_step(job, source, *choose(backend))
