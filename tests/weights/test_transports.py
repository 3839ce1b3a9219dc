"""Whole jobs on doubles of the servers, whose log-probs come from transformers and the weights that they were sent."""

import os
import shutil
import socket
import subprocess
import time
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from rollout import doubles
from simulated import on_device
from support import EP2, ONE, PP2, TP2, Job, flags
from torch.multiprocessing.reductions import StorageWeakRef

from archspan.bridge import AutoBridge
from archspan.bridge.buckets import Bucket
from archspan.bridge.export import Export
from archspan.bridge.lora import Lora
from archspan.config.load import load_config
from archspan.config.schema import Config
from archspan.errors import RunError, UserError
from archspan.rollout.servers.commands import COMMANDS, Launch, Node
from archspan.rollout.servers.host import Host
from archspan.weights import transport
from archspan.workers import placement
from archspan.workers.executor import Place
from archspan.workers.worker import Worker

BACKENDS = ["vllm", "sglang"]
STEPS = ("trainer.steps=3", "optim.lr=0.01", "rollout.max_new_tokens=4")
SEPARATE = (*STEPS, "rollout.servers.placement=separate", "rollout.servers.replicas=2")


def use_small_buckets():
    transport.BUCKET_BYTES = 20_000


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(transport, "BUCKET_BYTES", 20_000)


def assert_current(run):
    assert max(run.column("rollout/logprob_gap")) < 1e-5 < 0.1 < min(run.column("actor/grad_norm"))


@pytest.mark.parametrize(
    ("backend", "name", "layout", "overrides"),
    [
        ("vllm", "qwen2", ONE, []),
        ("sglang", "qwen3-moe", ONE, ["engine.backend=fsdp", "rollout.servers.weights=folder"]),
        ("sglang", "qwen3-moe", EP2, []),
        ("vllm", "qwen3", TP2, ["model.lora.rank=2"]),
        ("sglang", "qwen2", PP2, ["rollout.servers.tp=2"]),
    ],
    ids=str,
)
def test_separate_replicas_have_each_steps_weights(job, shared_ranks, backend, name, layout, overrides):
    shared_ranks.run(layout, use_small_buckets)
    with doubles.launching() as servers:
        run = job.train(f"rollout.backend={backend}", *SEPARATE, *flags(layout), *overrides, model=name)
    assert_current(run)
    assert len(servers) == 2
    if "model.lora.rank=2" in overrides:
        assert len(servers[0].received) == len(set(servers[0].received))  # the base, once
        folders = [folder for server in servers for folder in server.adapter_folders]
        assert len(set(folders)) == 8 and not any(folder.exists() for folder in folders)
    if backend == "vllm":
        assert "lm_head.weight" in servers[0].received


def test_a_group_is_formed_once_and_the_next_bucket_is_gathered_while_one_is_sent(job, monkeypatch):
    from archspan.weights import collective

    events, fill, finish = [], Export.fill, collective.finish
    monkeypatch.setattr(Export, "fill", lambda *arguments: events.append("gather") or fill(*arguments))
    monkeypatch.setattr(collective, "finish", lambda *arguments: events.append("sent") or finish(*arguments))
    with mock.patch.object(collective, "Group", wraps=collective.Group) as groups, doubles.launching():
        job.train("rollout.backend=sglang", *SEPARATE)
    assert groups.call_count == 1
    assert events[:5] == ["gather", "gather", "sent", "gather", "sent"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("skipped", ["layers.1.mlp.experts.2.up_proj", "model.norm"])
def test_a_tensor_that_a_server_skips_stops_the_run(job, backend, skipped):
    def prepare(number, double):
        double.on_bucket = lambda tensors: [(name.replace(skipped, "unknown"), own) for name, own in tensors]

    message = rf"(?s)refused the weights.*1 of its weights.*{skipped[:12]}"
    with doubles.launching(prepare), pytest.raises(RunError, match=message):
        job.train(f"rollout.backend={backend}", *SEPARATE, model="qwen3-moe")
    assert not job.run().steps_logged


@pytest.mark.parametrize(("backend", "fault"), [("vllm", "dies"), ("sglang", "dies"), ("vllm", "hangs")])
def test_a_replica_that_fails_in_an_update_samples_nothing_until_it_has_the_weights(job, backend, fault):
    def prepare(number, double):
        def on_bucket(tensors):
            if double.version == "1" and any("layers.1." in name for name, _ in tensors):
                double.calls.clear()
                while fault == "hangs" and not double.is_dead:
                    time.sleep(0.05)
                raise doubles.Died
            return tensors

        if number == 0:
            double.on_bucket = on_bucket

    job.reward(
        Path(job.values["reward"]["function"])
        .read_text()
        .replace("    return", "    __import__('time').sleep(0.1)\n    return")
    )
    with doubles.launching(prepare) as servers:
        run = job.train(
            f"rollout.backend={backend}", *SEPARATE, "trainer.steps=6", "rollout.servers.request_timeout_s=5"
        )
    assert_current(run)
    failed, survivor, successor = servers
    assert not any("generate" in path for path in failed.calls)
    assert survivor.version == successor.version == "6"
    assert any("generate" in path for path in successor.calls)


def test_a_replica_that_has_the_adapter_is_not_sent_it_again_when_another_dies(job):
    def prepare(number, double):
        def load(body):
            if number == 0 and double.version == "1":
                shutil.rmtree(body["lora_path"])  # which a dead replica leaves
                raise doubles.Died

        double.faults["/v1/load_lora_adapter"] = load

    with doubles.launching(prepare) as servers:
        assert_current(job.train("rollout.backend=vllm", *SEPARATE, "model.lora.rank=2"))
    assert [server.version for server in servers[:2]] == ["1", "3"]


def test_a_receiver_holds_two_buckets_at_most(job, monkeypatch):
    import archspan_receiver

    unpack, buffers, alive = archspan_receiver._unpack, [], []

    def watched(buffer, bucket):
        buffers.append(StorageWeakRef(buffer.untyped_storage()))
        alive.append(sum(not earlier.expired() for earlier in buffers))
        return unpack(buffer, bucket)

    monkeypatch.setattr(archspan_receiver, "_unpack", watched)
    with doubles.launching():
        job.train("rollout.backend=vllm", "rollout.servers.placement=separate")
    assert len(alive) > 10 and max(alive) == 1  # and the one that is arriving


def test_fp8_experts_that_vllm_would_pad_are_refused(job):
    with pytest.raises(UserError, match=r"multiple of 128 .* rollout\.servers\.ep=true"):
        job.train("rollout.backend=vllm", "rollout.servers.quantization=fp8", model="qwen3-moe")


def test_pauses_while_sampling_ahead_restart_nothing(job):
    with doubles.launching() as servers:
        options = (
            "rollout.max_staleness=2",
            "rollout.max_new_tokens=30",
            "rollout.min_new_tokens=30",
            "optim.lr=1e-4",
        )
        run = job.train("rollout.backend=vllm", *SEPARATE, *options)
    assert len(servers) == 2 and len(run.column("perf/sampler_idle")) == 3
    assert any(len(episode["versions"]) > 1 for step in (2, 3) for episode in run.episodes(step))


def test_servers_with_another_nccl_get_gloo(job, capfd, monkeypatch):
    monkeypatch.setattr(Worker, "nccl_settings", lambda worker: {"version": "2.28.9"})
    with doubles.launching():
        assert_current(job.train("rollout.backend=vllm", *SEPARATE))
    assert "over gloo, which is slow. The two sides cannot share NCCL" in " ".join(
        "".join(capfd.readouterr()).split()
    )


def shared_gpu_job(folder, model, backend, overrides):
    """Gives the run, the server, and the bytes on the GPU at each of its wakings."""
    held = []

    def prepare(number, double):
        def note(body):
            held.append(("weights" in double.asleep, torch.cuda.memory_allocated()))

        double.faults = {"/wake_up": note, "/resume_memory_occupation": note}

    with mock.patch.object(transport, "BUCKET_BYTES", 20_000), doubles.launching(prepare) as servers:
        run = Job(folder, model).train(
            f"rollout.backend={backend}", *STEPS, "trainer.save_every=1", *overrides
        )
    [server] = servers
    return run, server, held


@on_device(eager=True)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_replica_on_a_shared_gpu_is_sent_weights_after_every_sleep(tmp_path, model, backend):
    run, server, held = shared_gpu_job(tmp_path, model, backend, [])
    assert_current(run)
    sleeps = sum(bool({"/sleep?level=2", "/release_memory_occupation"} & {path}) for path in server.calls)
    assert sleeps == server.received.count("model.norm.weight") > 4  # each checkpoint is one more
    assert server.option("gpu-memory-utilization|mem-fraction-static") == "0.5"

    weights = 4 * AutoBridge.from_pretrained(model("llama")).architecture.parameters
    assert [for_weights for for_weights, _ in held] == [True, False] * sleeps
    for (_, at_weights), (_, at_cache) in zip(held[2::2], held[3::2], strict=True):
        assert 0.9 * weights < at_weights - at_cache < 1.5 * weights, (
            weights,
            held,
        )  # they alone stay, and then go


@on_device(eager=True)
@pytest.mark.parametrize("backend", BACKENDS)
def test_under_lora_a_sleeping_replica_keeps_the_base(tmp_path, model, backend):
    run, server, _ = shared_gpu_job(
        tmp_path, model, backend, ["model.lora.rank=2", "model.dtype=bfloat16", "optim.lr=0.05"]
    )
    assert server.received.count("model.norm.weight") == 1 and len(server.adapters) == 1
    assert max(run.column("rollout/logprob_gap")) < 0.02


@pytest.mark.parametrize("name", [*tiny.DENSE, *tiny.SPARSE, *tiny.VISION])
def test_served_names_lead_back_to_every_tensor_and_hold_stacks_only_for_gpt_oss(model, name):
    bridge = AutoBridge.from_pretrained(model(name))
    served = bridge.served(torch.bfloat16)
    parts = bridge.architecture.find_parts({name: stored.shape for name, stored in served.items()})
    assert [part.name for own in parts.values() for part in own] == list(bridge.architecture.shapes)
    assert any(len(own) > 1 for own in parts.values()) == bridge.architecture.family.interleaved_experts
    if name in ("mixtral", "qwen2.5-vl"):  # transformers writes these as they were published
        assert served.keys() == bridge.stored.keys()
    bucket = Bucket.holding(served, None)
    assert all(entry.offset % 16 == 0 for entry in bucket.entries)


def configured(job, *overrides):
    return load_config(Config, job.values, overrides)


def test_replicas_span_nodes_on_the_trainers_gpus(job, monkeypatch):
    monkeypatch.setattr(placement, "_beside", lambda place: place)
    places = [Place(f"node {rank // 4}", f"10.0.0.{rank // 4}", [str(rank % 4)]) for rank in range(20)]
    config = configured(
        job, "rollout.backend=vllm", "rollout.servers.tp=8", "rollout.servers.nodes=2", "cluster.address=auto"
    )
    sites = placement.server_sites(config.rollout, places, places, config.cluster)
    assert [site.neighbours for site in sites] == [tuple(range(8)), tuple(range(8, 16))]
    assert [(host.node, len(host.gpus)) for host in sites[1].hosts] == [("node 2", 4), ("node 3", 4)]
    config = configured(job, "rollout.backend=vllm", "rollout.servers.tp=8", "cluster.address=auto")
    with pytest.raises(UserError, match=r"rollout\.servers\.nodes lets a replica span more"):
        placement.server_sites(config.rollout, places, places, config.cluster)


def test_a_server_keeps_the_users_pythonpath_and_takes_ipv6(tmp_path, monkeypatch):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("This machine has no IPv6.")
    monkeypatch.setenv("PYTHONPATH", "/mine")
    host, program = Host("::1", None), "import os, archspan_link; print(os.environ['PYTHONPATH'])"
    assert host.start(None, ["-c", program], {}, tmp_path / "log").startswith("http://[::1]:")
    host.child.wait()
    assert host.last_words().strip().endswith(f"plugins{os.pathsep}/mine")
    host.stop()


PARSERS = {
    "vllm": "from vllm.entrypoints.launchers.cli_args import make_arg_parser\n"
    "from vllm.utils.argparse_utils import FlexibleArgumentParser\n"
    "own = make_arg_parser(FlexibleArgumentParser()).parse_args(sys.argv[4:])\n"
    "print(own.tensor_parallel_size, own.nnodes, own.node_rank, own.enable_expert_parallel, own.gpu_memory_utilization)",
    "sglang": "import argparse; from sglang.srt.server_args import ServerArgs\n"
    "ServerArgs.add_cli_args(parser := argparse.ArgumentParser())\n"
    "own = parser.parse_args(sys.argv[3:])\n"
    "print(own.tp_size, own.nnodes, own.node_rank, own.ep_size == 16, own.mem_fraction_static)",
}


@pytest.mark.engines
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_real_parsers_take_the_command_of_a_gpu_replica_on_two_nodes(job, backend):
    options = ["rollout.servers.tp=16", "rollout.servers.nodes=2", "rollout.servers.ep=true"]
    options += ["rollout.servers.quantization=fp8"] if backend == "vllm" else []
    config = configured(job, f"rollout.backend={backend}", *options)
    launch = Launch(
        config, job.model("llama"), "bfloat16", False, True, Lora(24, targets=("q_proj",)), 512, "key"
    )
    arguments = COMMANDS[backend](launch, Node(1, "10.0.0.1", 5000)).arguments
    python = Path(__file__).parents[2] / f".engines/{backend}/bin/python"
    command = [
        python,
        "-c",
        f"import sys\n{PARSERS[backend]}",
        *(word.replace("{port}", "1") for word in arguments),
    ]
    output = subprocess.run(command, capture_output=True, text=True)
    assert output.stdout.splitlines()[-1:] == ["16 2 1 True 0.5"], output.stderr
