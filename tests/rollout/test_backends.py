"""One contract for the built-in sampler, vLLM and SGLang. The servers are the real ones."""

import contextlib
import ipaddress
import re
import shutil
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
from archspan import plugins
from archspan.algorithms.objectives import likelihood_objective
from archspan.batch.episode import Episode
from archspan.batch.handles import Fetcher
from archspan.config.load import load_config
from archspan.config.schema import Config
from archspan.engine.protocol import Head
from archspan.rollout.request import Request, Sampling
from archspan.rollout.servers import fleet
from archspan.rollout.servers.commands import COMMANDS, Launch, Node
from archspan.rollout.servers.host import Host
from archspan.trainer.collector import TRAINING, Collector
from archspan.trainer.job import RlJob
from archspan.trainer.timer import Timer
from archspan.workers.group import Workers
from archspan.workers.passes import Pass
from rollout.test_agents import assert_multi_turn_step

SERVERS = [pytest.param(name, marks=pytest.mark.engines) for name in ("vllm", "sglang")]
COLOURS = ("black", "white")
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
    assert torch.cat(session.gaps(session.submit())).max() < 1e-4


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
    assert torch.cat(session.gaps(session.submit())).max() < 1e-4


def test_an_update_during_sampling_loses_no_response(session):
    pending = session.submit(4, 4)
    wait_for(lambda: session.worker.generator.waiting)
    session.train()
    session.fleet.load_weights(session.workers.actor_version)
    assert len(session.gaps(pending)) == 16


@pytest.mark.parametrize("session", SERVERS, indirect=True)
def test_a_killed_replica_is_survived_and_comes_back_with_current_weights(session):
    replicas = session.fleet.replicas.all
    pending = session.submit(4, 4)
    wait_for(lambda: session.worker.generator.waiting)
    psutil.Process(replicas[0].site.hosts[0].child.pid).kill()
    assert torch.cat(session.gaps(pending)).max() < 1e-4
    session.train()
    session.fleet.load_weights(session.workers.actor_version)
    wait_for(
        lambda: (
            list(session.fleet.work(lambda: True)) and all(replica.state == "live" for replica in replicas)
        ),
        400,
    )
    assert torch.cat(session.gaps(session.submit())).max() < 1e-4
    assert session.fleet.routing.endpoints == [replica.endpoint for replica in replicas]
    assert len(session.fleet.probe([Request(session.job.train.prompt(0), Sampling(0.7), 2)])) == 2


@pytest.mark.parametrize("session", SERVERS, indirect=True)
def test_servers_listen_on_loopback_and_want_the_key(session):
    replicas = session.fleet.replicas.all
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
    """Its head is tied. With a stale one, the second step's gap is 0.014."""
    options = ("trainer.steps=3", "trainer.prompts_per_step=2", "trainer.val_every=0", "model.dtype=float32")
    archspan.train(
        "quickstart",
        f"model.path={SMOLLM}",
        "optim.lr=1e-4",
        f"trainer.output_dir={tmp_path}",
        *options,
        *choose(backend),
    )
    assert max(Run(tmp_path).column("rollout/logprob_gap")) < 1e-4
    assert max(Run(tmp_path).column("actor/grad_norm")) > 0.1


def write_model(kind, job):
    folder = job.folder / "source"
    if kind == "moe":
        return tiny.write("qwen3-moe", folder, **SHAPE, moe_intermediate_size=64)
    if kind != "vision":
        return tiny.write("LlamaForCausalLM", folder, **SHAPE, tie_word_embeddings=kind == "tied")
    text = SHAPE | tiny.rope("default", mrope_section=[16, 8, 8])
    tower = tiny.GRID_TOWER | {
        "hidden_size": 128,
        "intermediate_size": 128,
        "out_hidden_size": 256,
        "patch_size": 14,  # SGLang takes no other
        "window_size": 56,
        "fullatt_block_indexes": [1],
    }
    for colour in COLOURS:
        Image.new("RGB", (112, 84), colour).save(job.folder / f"{colour}.png")
    job.rows([{"prompt": "<image>", "images": [f"{colour}.png"], "answer": "x"} for colour in COLOURS])
    return tiny.write("qwen2.5-vl", folder, text_config=text, vision_config=tower)


def assert_three_large_updates(job, kind, source, *overrides):
    """At each step every token's log-prob is the trainer's, and after the first, far from the first model's."""
    options = ["model.lora.rank=4", "optim.lr=0.02"] if kind == "lora" else ["optim.lr=0.002"]
    # A response's first tokens must be drawn again under a ban, since so many ids stop it.
    options += [
        "rollout.min_new_tokens=3",
        f"rollout.stop_tokens={list(range(100, 130))}",
        "model.freeze_vision=false",
    ]
    run = job.train(f"model.path={source}", "trainer.steps=4", *options, *overrides)
    first = oracle.load(source)
    for step in range(1, 5):
        gaps, moves = [], []
        for episode in run.episodes(step):
            images = {}
            if kind == "vision":
                picture = Image.open(job.folder / f"{COLOURS[episode['row']]}.png")
                processor = transformers.AutoProcessor.from_pretrained(source).image_processor
                images = processor([picture], return_tensors="pt")
            sampled = torch.tensor(episode["rollout_logprobs"])
            with torch.no_grad():
                moves.append((sampled - oracle.logprobs(first, episode, **images)).abs())
            if episode["logprobs"]:
                gaps.append((sampled - torch.tensor(episode["logprobs"])).abs())
        print(f"step {step}: gap {torch.cat(gaps).max():.1e}, moved {torch.cat(moves).mean():.1e}")
        assert torch.cat(gaps).max() < 1e-4
        assert torch.cat(moves).max() < 1e-4 if step == 1 else torch.cat(moves).mean() > 0.05


@pytest.mark.parametrize("kind", ["tied", "untied", "moe", "lora", "vision"])
@pytest.mark.parametrize("backend", SERVERS)
def test_three_large_updates_with_no_file(job, monkeypatch, capfd, backend, kind):
    remove, written = shutil.rmtree, []

    def looking_first(folder, **options):
        if ".weights." in str(folder):
            written.extend(Path(folder).rglob("*.safetensors"))
        remove(folder, **options)

    monkeypatch.setattr(shutil, "rmtree", looking_first)
    assert_three_large_updates(
        job, kind, write_model(kind, job), "rollout.servers.placement=separate", *choose(backend)
    )
    contents = "the adapter alone" if (backend, kind) == ("vllm", "lora") else "their weights"
    output = "".join(capfd.readouterr())
    print(output)
    assert f"get {contents} by a collective" in " ".join(output.split()) and not written


NO_PINNING = """
import torch

for name in ("tensor", "zeros", "empty"):
    def unpinned(*arguments, pin_memory=False, make=getattr(torch, name), **options):
        return make(*arguments, **options)
    setattr(torch, name, unpinned)
torch.Tensor.pin_memory = lambda tensor: tensor
"""


@pytest.mark.engines
@pytest.mark.parametrize("kind", ["untied", "moe"])
def test_sglang_takes_the_adapter_alone(job, monkeypatch, kind):
    """Its LoRA runs on a CPU but for pinning memory, which the test takes out."""
    (job.folder / "shim").mkdir()
    job.file("shim/sitecustomize.py", NO_PINNING)
    monkeypatch.setenv("PYTHONPATH", str(job.folder / "shim"), prepend=":")
    monkeypatch.setattr(fleet, "why_merged", lambda *_: None)
    backend = "rollout.servers.args=[--lora-backend=torch_native]"
    assert_three_large_updates(job, "lora", write_model(kind, job), backend, *choose("sglang"))


@pytest.mark.parametrize("backend", SERVERS)
def test_a_server_as_it_comes_is_attached(job, monkeypatch, capfd, backend):
    source, host = write_model("tied", job), Host("127.0.0.1", None)
    config = load_config(Config, job.values, choose(backend))
    launch = Launch(config, source, "float32", True, False, None, 512, "key")
    arguments, variables = COMMANDS[backend](launch, Node(0, "", 0))
    arguments = [own for own in arguments if not re.search("=archspan|dummy|incremental", own)]
    if backend == "sglang":
        arguments[1] = "sglang.launch_server"
        arguments += ["--api-key=key", "--admin-api-key=key"]
    monkeypatch.setenv("ARCHSPAN_SERVER_KEY", "key")
    monkeypatch.setattr(plugins, "__path__", [])
    url = host.start(config.rollout.servers.python, arguments, variables, job.folder / "server.log")
    try:
        assert_three_large_updates(
            job, "tied", source, f"rollout.backend={backend}", f"rollout.servers.urls={url}"
        )
    finally:
        host.stop()
    assert "lacks Archspan's plug-in" in " ".join("".join(capfd.readouterr()).split())


@pytest.mark.parametrize("backend", SERVERS)
def test_several_turns(job, tmp_path, backend):
    source = tiny.write("LlamaForCausalLM", tmp_path / "source", **SHAPE)
    assert_multi_turn_step(job, source, *choose(backend))
