"""What the simulated device cannot show of the time model: batches, schedules, nodes and other GPUs."""

import random
from dataclasses import replace

import pytest
import tiny
import torch

from archspan.batch.planning import plan
from archspan.batch.size import Size
from archspan.bridge.architecture import Architecture
from archspan.config.layout import Layout
from archspan.engine.inventory import inventory
from archspan.engine.memory import Model
from archspan.gpu_check import configs
from archspan.modeling.kinds.attention import Attention
from archspan.ops.attention.trees import Tree, visibility
from archspan.planning.gpus import GPUS, H100
from archspan.planning.lengths import Batch, Group
from archspan.planning.update_time import UpdateTime
from counted import models
from counted.jobs import engine, groups, ragged

LONG = Batch(groups(1, 512, 7680), repeats=64)


@pytest.fixture(scope="module")
def dense():
    return Model(configs.architecture_of(configs.QWEN3_8B))


@pytest.fixture(scope="module")
def sparse():
    return Model(configs.architecture_of(configs.QWEN3_30B_A3B))


def update(model, layout, gpu=H100, batch=LONG, recompute=False, **settings):
    return UpdateTime(model, layout, torch.bfloat16, gpu).update(batch, engine(8192, recompute, **settings))


@pytest.mark.parametrize("seed", range(12))
def test_a_replicas_share_is_near_what_the_planner_gives_it(seed):
    rng = random.Random(seed)
    replicas, longest = rng.choice([1, 2, 8]), rng.choice([1024, 8192])
    batch, budget = (
        ragged(128, rng.choice([1, 8]), range(100, 600), longest),
        rng.choice([1, 2, 4]) * (longest + 600),
    )
    sizes = [
        Size(response, response, group.prompt, group.prompt + response, index)
        for index, group in enumerate(batch)
        for response in group.responses
    ]
    planned = plan(sizes, replicas, budget)

    def tokens(microbatch):
        prompts = {sizes[index].prompt_hash: sizes[index].prompt_tokens for index in microbatch}
        return sum(prompts.values()) + sum(sizes[index].response_tokens for index in microbatch)

    trees = Batch(batch).trees(budget, replicas)
    share = trees.share(budget, replicas, 1)
    busiest = max(sum(map(tokens, microbatches)) for microbatches in planned)
    assert share.microbatches * share.of_batch * trees.tokens == pytest.approx(busiest, rel=0.03)
    assert share.microbatches == pytest.approx(len(planned[0]), rel=0.25, abs=1)


def test_replicas_beyond_the_episodes_save_no_time(dense):
    batch = Batch(groups(2, 512, 1024, 1024))
    two, four, sixteen = (update(dense, Layout(dp=dp), batch=batch).compute for dp in (2, 4, 16))
    assert two > 1.5 * four and four == sixteen


@pytest.mark.parametrize("window", [None, 300])
def test_attention_is_priced_for_the_keys_that_are_seen(window):
    kind = Attention(heads=1, key_heads=1, head_dim=8, scale=1.0, window=window)
    seen = visibility([Tree(1100, (Tree(1000), Tree(2100), Tree(50)))], window).sum().item()
    pairs = Batch([Group(1100, (1000, 2100, 50))]).trees(8192, 1).pairs(kind)
    assert sum(pairs) == pytest.approx(seen, rel=0.01)
    assert (pairs.in_large_blocks > 0) == (window is None)


@pytest.mark.parametrize(("pp", "vpp"), [(2, 1), (4, 1), (4, 3)])
def test_the_bubble_is_that_of_megatrons_paper(pp, vpp):
    """Narayanan et al. (2021): (pp - 1) / (vpp * micro-batches), if the stages are equal."""
    model = Model(configs.architecture_of(configs.QWEN3_8B | {"vocab_size": 256}))
    seconds = update(model, Layout(pp=pp, vpp=vpp))
    busy = seconds.compute + seconds.communication
    assert seconds.bubble / busy == pytest.approx((pp - 1) / (vpp * 64), rel=0.02)


def test_recomputing_every_layer_adds_about_a_forward_pass(dense):
    forward = UpdateTime(dense, Layout(), torch.bfloat16, H100).forward(LONG, engine(8192))
    never, cheap, always = (update(dense, Layout(), recompute=how).total for how in (False, ["rope"], True))
    assert never < cheap < 1.02 * never
    assert 0.85 < (always - never) / forward.total < 1  # but for the head
    assert 2.9 < never / forward.total < 3.4


def test_only_a_group_that_leaves_its_node_pays_for_the_network(dense, sparse):
    slow = replace(H100, network=H100.network / 10)
    assert update(dense, Layout(tp=8), slow) == update(dense, Layout(tp=8))
    spread, usual = (update(dense, Layout(dp=2, tp=8), gpu) for gpu in (slow, H100))
    assert spread.communication == usual.communication and spread.gradients > 5 * usual.gradients
    within, across = (update(sparse, Layout(dp=16, ep=ep)).communication for ep in (8, 16))
    assert across / within == pytest.approx(H100.nvlink / H100.network / 2, rel=0.05)


def test_frozen_weights_and_the_hosts_optimizer_change_what_they_should(dense):
    trained, on_host = update(dense, Layout()), update(dense, Layout(), optimizer_on="host")
    assert on_host.optimizer > 10 * trained.optimizer and on_host.compute == trained.compute
    frozen = replace(dense, is_frozen=lambda key: True)
    weights = 2 * dense.architecture.parameters
    for model, moved in ((frozen, weights), (dense, 2 * 7 * weights)):
        times = UpdateTime(model, Layout(), torch.bfloat16, H100)
        assert times.offload(engine(8192)) == 0
        seconds = times.offload(engine(8192, offload=["parameters", "gradients", "optimizer"]))
        assert seconds == pytest.approx(moved / H100.pinned_copy)


def test_later_gpus_are_faster(dense, sparse):
    for model, layout in ((dense, Layout(dp=4, tp=2)), (sparse, Layout(dp=8, ep=8))):
        a100, h100, h200, b200 = (update(model, layout, gpu).total for gpu in GPUS.values())
        assert a100 > 2 * h100 and h100 > h200 > b200 > h200 / 2.3


def test_fsdp_repeats_the_prompt_of_a_model_that_it_cannot_pack(dense):
    shared, alone = Batch(groups(1, 4096, *[64] * 8)), Batch(groups(8, 4096, 64))
    hybrid = Model(configs.architecture_of(models.QWEN3_5_SHORT))
    for model, is_packed in ((dense, True), (hybrid, False)):
        once, eight = (
            update(model, Layout(), batch=batch, backend="fsdp").total for batch in (shared, alone)
        )
        assert once < eight / 4 if is_packed else once == eight


@pytest.mark.parametrize("name", [*tiny.MODELS, *tiny.UNBRIDGED])
def test_every_family_has_an_inventory_and_a_time(model, name):
    architecture = Architecture(model(name), any_family=True)
    listed = sum(own.size * max(1, len(own.layers)) for own in inventory(architecture))
    assert listed == architecture.parameters
    batch = Batch([Group(40, (9, 30), image_tokens=16)])
    for backend in ["fsdp"] if name in tiny.UNBRIDGED else ["megatron", "fsdp"]:
        times = UpdateTime(Model(architecture), Layout(dp=2), torch.bfloat16, H100)
        settings = engine(64, backend=backend)
        assert 0 < times.forward(batch, settings).total < times.update(batch, settings).total
