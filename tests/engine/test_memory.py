"""The memory model and `auto`, recomputation, offload, and the optimizer on the host."""

import gc
import json
import os
import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import oracle
import published
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from simulated import Kind, on_device, record
from support import DP2, EP2, ONE, PP2, TP2, Job, assert_same_tensors, flags

from archspan import api
from archspan.algorithms.objectives import likelihood_objective
from archspan.batch.episode import Episode, Prompt
from archspan.bridge import AutoBridge
from archspan.bridge.architecture import Architecture
from archspan.config.engine import CHEAP_PARTS, EngineConfig
from archspan.config.layout import Layout
from archspan.config.load import dump_config, load_config, parse_yaml
from archspan.config.schema import ClusterConfig, Config, OptimConfig
from archspan.engine import auto, offload
from archspan.engine.auto import choose, choose_for_model
from archspan.engine.memory import GIB, BuiltinSampler, Device, MemoryModel, Model, Workload
from archspan.engine.protocol import Head
from archspan.engine.recompute import ALL_LAYERS, Recompute
from archspan.engine.streams import CopyStream
from archspan.errors import UserError
from archspan.megatron import ranks
from archspan.ops import forms
from archspan.trainer.job import Job as Training
from archspan.workers.engines import build_engine
from archspan.workers.executor import Ranks
from archspan.workers.group import Workers
from archspan.workers.launcher import Launcher
from archspan.workers.passes import Pass
from archspan.workers.worker import Worker

H100 = Device("cuda", 79 * GIB)
EVERYTHING = ["parameters", "gradients", "optimizer"]
OFFLOAD = "engine.offload=[parameters, gradients, optimizer]"
PPO = ("algorithm.advantage=gae", "algorithm.kl_coef=0.1", "trainer.updates_per_step=3")
QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 128,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
}


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    return Architecture(published.write_config(QWEN3_8B, tmp_path_factory.mktemp("8b")))


@pytest.fixture
def late_copies(monkeypatch):
    """Each copy happens as late as a real stream could make it, so that a missing wait changes the result."""

    def start(stream, copies):
        vars(stream).setdefault("pending", []).extend(copies)

    def finish(stream):
        for target, source in vars(stream).pop("pending", ()):
            target.copy_(source)

    monkeypatch.setattr(CopyStream, "start", start)
    monkeypatch.setattr(CopyStream, "wait", finish)
    monkeypatch.setattr(CopyStream, "synchronize", finish)


def chosen(architecture, layout, longest, gib=79, **settings):
    engine = EngineConfig(**settings)
    return choose_for_model(architecture, layout, torch.bfloat16, longest, int(gib * GIB), engine)


def remembered(run):
    return json.loads((run.path / "run.json").read_text())["memory"]["settings"]


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("false", Recompute()),
        ("true", Recompute(layers=ALL_LAYERS)),
        ("0", Recompute(frozenset(CHEAP_PARTS))),
        ("1", Recompute(frozenset(CHEAP_PARTS), 1)),
        ("[rope, norm]", Recompute(frozenset({"rope", "norm"}))),
    ],
)
def test_numbers_of_layers_are_not_truth_values(job, text, meaning):
    config = load_config(Config, job.config, [f"engine.recompute={text}"])
    reread = load_config(Config, parse_yaml(dump_config(config), "config.yaml"))
    assert Recompute.from_setting(config.engine.recompute) == meaning
    assert Recompute.from_setting(reread.engine.recompute) == meaning


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["engine.recompute=[attention]"], "a list among activation, rope, norm"),
        (["engine.recompute=-1"], "a number of layers"),
        (["engine.max_tokens_per_microbatch=true"], "auto, or a number of tokens"),
        (["engine.backend=fsdp", "engine.recompute=[norm]"], "only whole layers"),
        (["engine.backend=fsdp", "engine.optimizer_on=host"], "only to engine.backend=megatron"),
    ],
)
def test_a_wrong_setting_gets_one_message(job, overrides, message):
    with pytest.raises(UserError, match=message) as caught:
        load_config(Config, job.config, overrides)
    assert "\n" not in str(caught.value)


def test_a_smaller_device_climbs_the_ladder_and_always_fits(qwen3_8b):
    choices = [chosen(qwen3_8b, Layout(dp=4, tp=2), 16384, gib) for gib in range(110, 35, -1)]
    assert all(choice.fits and choice.engine.max_tokens_per_microbatch == 16384 for choice in choices)
    on_device = [choice.engine.recompute for choice in choices if choice.engine.optimizer_on == "device"]
    rungs = list(dict.fromkeys(map(repr, on_device)))
    assert rungs[:4] == ["False", *(repr(list(CHEAP_PARTS[:count])) for count in (1, 2, 3))]
    layers = [Recompute.from_setting(setting).layers for setting in on_device]
    assert layers == sorted(layers) and layers[-1] > 30
    assert choices[-1].engine.optimizer_on == "host"


def test_the_budget_shrinks_before_anything_is_recomputed(qwen3_8b):
    engines = [chosen(qwen3_8b, Layout(dp=4, tp=2), 1000, gib).engine for gib in (140, 79, 50)]
    roomy, middle, tight = ((engine.max_tokens_per_microbatch, engine.recompute) for engine in engines)
    assert roomy == (16384, False)
    assert 4096 < middle[0] < 16384 and middle[1] is False
    assert tight[0] >= 4096 and tight[1] is not False


def test_settings_that_are_given_stay(qwen3_8b):
    layout = Layout(dp=4, tp=2)
    budget = chosen(qwen3_8b, layout, 1000, max_tokens_per_microbatch=32768)
    assert budget.fits and budget.engine.max_tokens_per_microbatch == 32768 and budget.engine.recompute
    recomputed = chosen(qwen3_8b, layout, 1000, recompute=True).engine
    assert recomputed.recompute is True and recomputed.max_tokens_per_microbatch == 16384


def test_a_job_that_cannot_fit_saves_all_it_can_and_says_so(qwen3_8b):
    choice = chosen(qwen3_8b, ONE, 32768, gib=24)
    assert choice.engine.optimizer_on == "host"
    assert Recompute.from_setting(choice.engine.recompute).layers >= 36
    assert not choice.fits and "may not fit" in str(choice)


def test_other_roles_count_unless_they_are_offloaded(qwen3_8b):
    def peak(models, **settings):
        workload = Workload(models, Layout(tp=2), torch.bfloat16, 4096)
        engine = EngineConfig(max_tokens_per_microbatch=4096, **settings)
        return MemoryModel(workload, "megatron", H100).peak(engine)

    actor, reference, weights = Model(qwen3_8b), Model(qwen3_8b, lambda key: True), 2 * qwen3_8b.parameters
    alone = peak([actor])
    assert peak([actor, reference]) - alone == pytest.approx(weights / 2, rel=0.01)
    assert peak([actor, reference, actor], offload=EVERYTHING) == alone
    assert alone - peak([actor], optimizer_on="host") == pytest.approx(6 * weights / 2, rel=0.01)


def test_the_sampler_counts_during_the_sync_and_sampling_but_not_training(qwen3_8b):
    def footprint(sampler, **settings):
        workload = Workload([Model(qwen3_8b)], Layout(tp=2), torch.bfloat16, 4096, sampler=sampler)
        engine = EngineConfig(max_tokens_per_microbatch=4096, **settings)
        return MemoryModel(workload, "megatron", H100).stages(engine)[0]

    weights, embedding, episode = 2 * qwen3_8b.parameters, 2 * 151936 * 4096, 4096 * 36 * 2 * 8 * 128 * 2
    alone = footprint(None)
    assert footprint(BuiltinSampler()) == replace(alone, sampling=alone.resting + weights + episode)
    assert footprint(BuiltinSampler(tp=2)).sampling == alone.resting + (weights + embedding + episode) / 2
    assert footprint(BuiltinSampler(), offload=EVERYTHING).sampling == weights + alone.resting
    assert footprint(BuiltinSampler(cache_bytes=99 * GIB), offload=EVERYTHING).sampling == weights + 99 * GIB


def test_a_job_does_not_fit_unless_the_cache_holds_its_longest_episode(qwen3_8b):
    def choice(tokens, sampler):
        workload = Workload([Model(qwen3_8b)], Layout(tp=8, cp=16), torch.bfloat16, tokens, sampler=sampler)
        return choose(MemoryModel(workload, "megatron", H100), EngineConfig())

    assert choice(500_000, None).fits and choice(500_000, BuiltinSampler(tp=2)).fits
    assert not choice(500_000, BuiltinSampler()).fits
    small = choice(8192, BuiltinSampler(cache_bytes=GIB))
    assert not small.fits and "Raise rollout.cache_gib by 0.13 or more" in str(small)
    assert small.engine == choice(8192, BuiltinSampler()).engine


def test_early_pipeline_stages_hold_more_micro_batches(qwen3_8b):
    memory = MemoryModel(Workload([Model(qwen3_8b)], Layout(pp=4), torch.bfloat16, 8192), "megatron", H100)
    _, second, third, _ = memory.stages(EngineConfig(max_tokens_per_microbatch=8192))
    saved_by_layer = 8192 * 2 * (4 * 4096 + 2 * 6144 + 4096 + 3 * 12288)
    assert second.activations - third.activations == 9 * saved_by_layer


def test_a_cpu_keeps_its_budget_unless_memory_is_short(qwen3_8b):
    def settings(gib):
        workload = Workload([Model(qwen3_8b)], ONE, torch.float32, 500, 100, 8100)
        return choose(MemoryModel(workload, "megatron", Device("cpu", gib * GIB)), EngineConfig()).settings

    assert settings(512) == {"max_tokens_per_microbatch": 4096, "recompute": False, "optimizer_on": "device"}
    assert settings(145)["recompute"] and settings(145)["optimizer_on"] == "device"


def test_a_dry_run_plans_for_gpus_that_are_elsewhere(job, capsys):
    api.dry_run(job.config, "cluster.device=cuda", "parallel.pp=2")
    output = "".join(capsys.readouterr())
    assert "engine.max_tokens_per_microbatch=8192 engine.recompute=false" in output
    assert "activations" in output and "80 GB" in output


def test_a_resumed_run_keeps_its_choice_until_the_settings_change(job, monkeypatch, capsys):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(auto, "CPU_BUDGET", 40)
        assert remembered(job.train())["max_tokens_per_microbatch"] == 40
    capsys.readouterr()
    assert remembered(job.train("trainer.steps=2"))["max_tokens_per_microbatch"] == 40
    assert "".join(capsys.readouterr()).count("engine.max_tokens_per_microbatch=40 ") == 1
    changed = remembered(job.train("trainer.steps=3", "engine.recompute=1"))
    assert json.dumps(changed, sort_keys=True) == json.dumps(
        {"max_tokens_per_microbatch": 4096, "optimizer_on": "device", "recompute": 1}
    )


@pytest.mark.parametrize(
    ("name", "layout", "overrides"),
    [
        ("qwen3", ONE, ["engine.recompute=1"]),
        ("llama", ONE, ["engine.recompute=1", "engine.backend=fsdp"]),
        ("qwen2", PP2, ["engine.optimizer_on=host", "engine.recompute=1", OFFLOAD]),
        ("llama", TP2, ["engine.optimizer_on=host"]),
        ("qwen3-moe", EP2, ["engine.optimizer_on=host"]),
    ],
    ids=str,
)
def test_saving_memory_leaves_the_gradient_as_it_is(job, model, shared_ranks, name, layout, overrides):
    run = job.train(*oracle.PLAIN_DESCENT, *flags(layout), *overrides, model=name)
    oracle.assert_grpo_step(run, model(name))


@pytest.mark.parametrize("backend", ["megatron", "fsdp"])
def test_only_the_first_layers_run_twice(model, backend):

    ranks.initialize(ONE)
    bridge, calls = AutoBridge.from_pretrained(model("llama")), []
    engine = build_engine(bridge, torch.float32, EngineConfig(backend=backend, recompute=1), OptimConfig())
    for index, layer in enumerate(engine.chunks[0].decoder.layers):
        layer.mlp.register_forward_pre_hook(lambda *_, index=index: calls.append(index))
    episode = Episode(Prompt([5, 6, 7]), [8, 9])
    engine.forward_backward([[episode]], Head(), lambda batch: (batch["logprobs"].sum(), {}))
    assert calls == [*range(len(bridge.blueprint.sparse)), 0]


@pytest.mark.parametrize(("layout", "dtype"), [(ONE, "bfloat16"), (DP2, "float32")], ids=str)
@pytest.mark.usefixtures("late_copies")
def test_a_run_resumes_with_its_optimizer_in_the_other_place(job, monkeypatch, shared_ranks, layout, dtype):
    monkeypatch.setattr("archspan.engine.megatron.host_optimizer.STAGED", 1024)  # so that tensors are cut
    options = (*flags(layout), f"model.dtype={dtype}", "optim.eps=1e-4", "optim.clip_grad=0.1")
    for steps, place in enumerate(("host", "device", "host"), 1):
        moved = job.train(*options, f"trainer.steps={steps}", f"engine.optimizer_on={place}")
    unbroken = job.train(*options, "trainer.steps=3", name="unbroken")
    assert min(unbroken.column("actor/grad_norm")) > 0.1
    assert_same_tensors(moved.model, unbroken.model, 1e-6)


@pytest.mark.parametrize("options", [PPO, ("model.lora.rank=2", "model.dtype=bfloat16")], ids=["ppo", "lora"])
@pytest.mark.usefixtures("late_copies")
def test_offload_changes_no_weight_and_no_checkpoint(job, options):
    options = (*options, "trainer.steps=3", "trainer.save_every=1", "trainer.val_every=1")
    options += (f"data.val={job.folder / 'rows.jsonl'}",)  # so each save comes after an offload
    plain, offloaded = job.train(*options, name="plain"), job.train(*options, OFFLOAD)
    assert_same_tensors(offloaded.model, plain.model)
    for later in (offloaded.checkpoint(3), offloaded.checkpoint(2), offloaded.model):
        shutil.rmtree(later)
    assert_same_tensors(job.train(*options, OFFLOAD).model, plain.model)


@given(st.integers(1, 2**36))
def test_pinned_blocks_waste_almost_nothing(size):
    sizes = offload.block_sizes(size)
    allocated = sum(2 ** (block - 1).bit_length() for block in sizes)
    assert sum(sizes) == size and allocated - size < offload.SMALLEST_BLOCK


def test_cuda_without_a_gpu_is_refused(job):
    with pytest.raises(UserError, match="finds no GPU"):
        job.train("cluster.device=cuda")


@pytest.fixture
def llama(model):
    return model("llama")


@pytest.fixture
def wide(tmp_path):
    """Large enough that its state outweighs whatever else is on the device."""
    return tiny.write("llama", tmp_path / "wide", hidden_size=128, intermediate_size=512)


@pytest.mark.slow
@on_device(eager=True)
def test_offload_moves_state_once_a_step_through_pinned_memory(tmp_path, llama):
    job, moved, real_start = Job(tmp_path, lambda name: llama), [Counter()], CopyStream.start

    def counted(stream, copies):
        copies = list(copies)
        for target, _ in copies:
            moved[-1]["up" if target.is_cuda else "down"] += target.nbytes
        with record() as ledger:
            real_start(stream, copies)
        assert {entry.kind for entry in ledger.entries} <= {Kind.PINNED_COPY}  # so no sync either

    def start_sampling(worker, real=Worker._prepare_to_sample):
        real(worker)
        engines = worker.engines.values()
        assert not any(p.untyped_storage().nbytes() for e in engines for p in e.chunks[0].parameters())
        moved.append(Counter())

    options = (
        "algorithm.kl_coef=0.1",
        "trainer.updates_per_step=3",
        "trainer.steps=3",
        "trainer.save_every=1",
    )
    plain = job.train(*options, name="plain")
    with (
        mock.patch.object(CopyStream, "start", counted),
        mock.patch.object(Worker, "_prepare_to_sample", start_sampling),
    ):
        assert_same_tensors(job.train(*options, OFFLOAD).model, plain.model)
    # In float32 the actor has its weights and two moments. The reference's weights only ever come up.
    weights = 4 * Architecture(llama).parameters
    steps = [counts for counts in moved[1:] if counts]
    assert steps == [pytest.approx({"up": 4 * weights, "down": 3 * weights}, rel=0.02)] * 3


@on_device(eager=True)
def test_the_host_optimizer_matches_the_devices_and_never_holds_state_there(wide):
    ranks.initialize(ONE)
    episode, results = Episode(Prompt([5, 6, 7]), [8, 9]), {}
    for place in ("host", "device", "host"):  # the first time, the peak is that of the fast forms' checks
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before, bridge = torch.cuda.memory_allocated(), AutoBridge.from_pretrained(wide)
        settings = EngineConfig(optimizer_on=place)
        engine = build_engine(bridge, torch.bfloat16, settings, OptimConfig(lr=1e-3))
        engine.forward_backward([[episode]], Head(), lambda batch: (batch["logprobs"].sum(), {}))
        with record() as ledger:
            engine.step(1e-3)
        parameters = bridge.architecture.parameters
        results[place] = SimpleNamespace(
            peak=(torch.cuda.max_memory_allocated() - before) / parameters,
            pinned=ledger.where(lambda entry: entry.kind is Kind.PINNED_COPY).nbytes / parameters,
            pageable=ledger.where(lambda entry: entry.kind is Kind.PAGEABLE_COPY).nbytes,
            weights={name: tensor.cpu() for name, tensor in engine.export_weights()},
        )
        del engine, bridge
    device, host = results["device"], results["host"]
    assert_same_tensors(host.weights, device.weights)
    assert host.peak < 9 and device.peak > 18  # bytes a weight
    assert host.pinned == pytest.approx(4 + 2, rel=0.01) and host.pageable <= 4


@pytest.fixture
def shared_experts(model):
    return model("deepseek-v3")


@on_device(eager=True)
def test_an_activation_is_checked_once_for_all_layers_and_models(shared_experts):
    ranks.initialize(ONE)
    forms.forget()
    for _ in range(2):
        bridge = AutoBridge.from_pretrained(shared_experts)
        engine = build_engine(bridge, torch.float32, EngineConfig(), None)
        engine.forward([[Episode(Prompt([5, 6, 7]), [8, 9])]], Head())
    # The dense layer's, the routed experts' and the shared experts'.
    assert [choice.operation for choice in forms.choices].count("gated") == 3


@on_device(eager=True)
def test_servers_that_share_the_gpu_find_it_empty(tmp_path, wide):
    job = Job(tmp_path, lambda name: wide)
    config = load_config(Config, job.config, ["rollout.backend=vllm", *PPO])
    episode = Episode(Prompt([5, 6, 7]), [8, 9], per_token={"loss_weights": torch.ones(2)})
    gc.collect()
    before, weights = torch.cuda.memory_allocated(), 4 * Architecture(wide).parameters
    with Training(config) as loaded, Workers(config, loaded.roles, loaded.bridges) as workers:
        workers.update("actor", workers.store([episode]), Pass(Head()), likelihood_objective, 1e-3)
        assert torch.cuda.memory_allocated() - before == pytest.approx(4 * weights, rel=0.05)
        workers.yield_to_servers(keep_weights=True)
        assert torch.cuda.memory_allocated() - before == pytest.approx(weights, rel=0.05)
        workers.yield_to_servers()
        assert torch.cuda.memory_allocated() - before < 0.05 * weights
        workers.start_save(tmp_path)
        workers.yield_to_servers()
        assert torch.cuda.memory_allocated() - before < 0.05 * weights


def test_a_cpu_rank_on_a_machine_with_gpus_cannot_see_them(monkeypatch, _rank_pool):
    _rank_pool.close()  # a process joins one Ray at a time
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with Launcher(ClusterConfig(device="cpu"), 120, devices=1) as launcher:
        started = launcher.start(ONE)
        assert Ranks(started, lambda: dict(os.environ)).call(dict.get, "CUDA_VISIBLE_DEVICES") == [""]
        assert started.places[0].gpus == []
