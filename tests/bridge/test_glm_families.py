"""What test_families.py leaves out for GLM, MiniMax-M2, Kimi-K2 and DeepSeek-V3.2."""

import json
import shutil

import oracle
import pytest
import torch
from support import ONE, TP2, slow

from archspan.bridge import AutoBridge
from archspan.bridge.lora import Lora, factor_name
from archspan.bridge.state_dict_adapter import Stored
from archspan.config.engine import EngineConfig
from archspan.config.schema import OptimConfig
from archspan.engine.protocol import Head
from archspan.errors import UserError
from archspan.verify.episodes import random_episodes


def changed(source, folder, **values):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | values))
    return folder


def test_kimi_k2_is_deepseek_v3_whatever_code_it_names(model, tmp_path):
    code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    folder = changed(model("deepseek-v3"), tmp_path / "kimi", model_type="kimi_k2", auto_map=code)
    kimi, deepseek = (AutoBridge.from_pretrained(path) for path in (folder, model("deepseek-v3")))
    assert kimi.blueprint.layers == deepseek.blueprint.layers


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("minimax-m2", {"qk_norm_type": "per_head"}),
        ("minimax-m2", {"rotary_dim": 4}),
        ("glm-5", {"indexer_rope_interleave": False}),
        ("glm-5", {"indexer_types": ["shared"] * 5}),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(model, tmp_path, name, values):
    with pytest.raises(UserError, match=next(iter(values))):
        AutoBridge.from_pretrained(changed(model(name), tmp_path / "model", **values))


def test_the_servers_get_minimax_under_its_published_names(model):
    served = AutoBridge.from_pretrained(model("minimax-m2")).served(torch.bfloat16)
    assert "model.layers.0.block_sparse_moe.experts.5.w3.weight" in served
    assert served["model.layers.0.block_sparse_moe.e_score_correction_bias"].dtype == torch.float32


def start(folder, layout, dtype=torch.float32, lora=None, **settings):
    from archspan.engine.megatron import MegatronEngine
    from archspan.megatron import ranks

    ranks.initialize(layout)
    bridge = AutoBridge.from_pretrained(folder, lora=lora)
    engine = MegatronEngine(
        bridge,
        dtype,
        EngineConfig(**settings),
        OptimConfig(weight_decay=0.5),
        lambda key: lora is not None and ".lora_" not in key,
    )
    return engine, random_episodes(bridge.architecture)


def backward(engine, episodes):
    engine.forward_backward([episodes[:3], episodes[3:]], Head(), lambda batch: (batch["logprobs"].sum(), {}))


def their_logprobs(theirs, episodes):
    plain = [{"prompt_ids": e.prompt.ids.tolist(), "response_ids": e.response_ids.tolist()} for e in episodes]
    return torch.cat([oracle.logprobs(theirs, episode) for episode in plain])


def like(tensors):
    return {name: Stored(tuple(tensor.shape), torch.float32) for name, tensor in tensors.items()}


def recompute_and_step(folder, layout, recompute):
    engine, episodes = start(folder, layout, recompute=recompute)
    theirs = oracle.load(folder)
    expected = oracle.gradients(theirs, lambda model: their_logprobs(model, episodes).sum())
    backward(engine, episodes)
    torch.testing.assert_close(dict(engine.export_gradients(like(expected))), expected, atol=2e-4, rtol=1e-3)
    engine.step(0.1)
    for name, weight in engine.export_weights(like(expected)):
        if "indexer" in name or "self_attn" in name:
            assert torch.equal(weight, theirs.get_parameter(name)) == ("indexer" in name), name


@pytest.mark.parametrize(
    ("name", "layout", "recompute"),
    [
        ("glm-5", ONE, True),
        slow("glm-5", ONE, 1),
        slow("glm-5", TP2, True),
        slow("minimax-m2", ONE, 1),
    ],
    ids=str,
)
def test_recomputation_keeps_gradients_and_a_step_leaves_the_indexer(
    model, shared_ranks, name, layout, recompute
):
    shared_ranks.run(layout, recompute_and_step, model(name), layout, recompute)


def adapters_against_merged_weights(folder, layout):
    lora = Lora(rank=2, alpha=3)
    engine, episodes = start(folder, layout, lora=lora)
    backward(engine, episodes)
    engine.step(0.05)  # so that no factor is 0
    theirs = oracle.load(folder)
    theirs.load_state_dict(dict(engine.export_weights(like(theirs.state_dict()))))
    merged = oracle.gradients(theirs, lambda model: their_logprobs(model, episodes).sum())
    shapes = engine.bridge.architecture.factor_shapes
    factors = dict(engine.export_weights(like({name: torch.empty(shapes[name]) for name in shapes})))
    backward(engine, episodes)
    found = dict(engine.export_gradients({}))
    adapted = engine.bridge.architecture.adapted
    assert adapted and not any("indexer" in name for name in adapted)
    for name in adapted:
        a, b = (factor_name(name, letter) for letter in "AB")
        expected = {a: lora.scale * factors[b].T @ merged[name], b: lora.scale * merged[name] @ factors[a].T}
        torch.testing.assert_close({a: found[a], b: found[b]}, expected, atol=2e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), [("glm-5", ONE), ("glm-5", TP2), ("minimax-m2", ONE)], ids=str)
def test_lora(model, shared_ranks, name, layout):
    shared_ranks.run(layout, adapters_against_merged_weights, model(name), layout)


def in_bfloat16(folder):
    engine, episodes = start(folder, ONE, torch.bfloat16)
    found = torch.cat([output["logprobs"] for output in engine.forward([episodes], Head()).outputs])
    exact, rounded = (
        their_logprobs(oracle.load(folder, dtype), episodes) for dtype in (torch.float32, torch.bfloat16)
    )
    # Rounding tips a few choices of keys and experts, which a median ignores.
    assert (found - exact).abs().median() < 2 * (rounded - exact).abs().median()
    backward(engine, episodes)
    assert 0 < engine.step(0.1) < torch.inf


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm-5", "minimax-m2"])
def test_bfloat16(model, shared_ranks, name):
    shared_ranks.run(ONE, in_bfloat16, model(name))
