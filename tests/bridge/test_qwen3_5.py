"""Qwen3.5 and Qwen3-Next in training: recomputation, bfloat16, adapters and the published files' extras."""

import oracle
import pytest
import tiny
import torch
from safetensors.torch import save_file
from support import CP2, ONE, TP2, assert_same_tensors, flags, slow

from archspan.bridge import AutoBridge
from archspan.bridge.convert import to_checkpoint, to_hugging_face
from bridge.test_models import assert_trains_on, write_adapter

CHEAP_PARTS = "engine.recompute=[norm, rope, activation]"
# The first two share more than a chunk, so their groups' prompts are themselves forked from a prefix.
ROWS = [{"prompt": prompt, "answer": "x"} for prompt in ("p" * 70 + "q" * 60, "p" * 70 + "r", "s")]


@pytest.mark.parametrize(
    ("name", "layout", "recompute"),
    [
        ("qwen3.5", ONE, CHEAP_PARTS),
        slow("qwen3-next", ONE, "engine.recompute=true"),
        slow("qwen3.5", CP2, CHEAP_PARTS),
        slow("qwen3.5-moe", CP2, "engine.recompute=true"),
        slow("qwen3.5", TP2, CHEAP_PARTS),
    ],
    ids=str,
)
def test_recomputing_forked_states_changes_no_gradient(job, model, shared_ranks, name, layout, recompute):
    job.rows(ROWS)
    run = job.train(*oracle.PLAIN_DESCENT, *flags(layout), recompute, model=name)
    oracle.assert_grpo_step(run, model(name))


def with_gates_joined(gradients):
    """The rounding of a tensor of six numbers says little of how much another computation's may be."""
    gates = [name for name in gradients if name.endswith(("A_log", "dt_bias"))]
    others = {name: gradient for name, gradient in gradients.items() if name not in gates}
    return others | {"A_log and dt_bias": torch.cat([gradients[name] for name in gates])}


@pytest.mark.slow
def test_bfloat16_is_as_close_as_transformers_own(job, tmp_path):
    source = tiny.write("qwen3.5", tmp_path / "source", dtype=torch.bfloat16)
    job.rows(ROWS)
    run = job.train(f"model.path={source}", "model.dtype=bfloat16", *oracle.PLAIN_DESCENT)
    to_hugging_face(AutoBridge.from_pretrained(run.checkpoint(1)), tmp_path / "masters", torch.float32)
    after = dict(oracle.load(tmp_path / "masters").named_parameters())
    found = {name: (before - after[name]).detach() for name, before in oracle.load(source).named_parameters()}
    loss = oracle.policy_loss(run.episodes())
    exact, rounded = (
        oracle.gradients(oracle.load(source, dtype), loss) for dtype in (torch.float32, torch.bfloat16)
    )
    oracle.assert_within_rounding(*map(with_gates_joined, (found, exact, rounded)))


@pytest.mark.parametrize(
    ("name", "projections", "layout"),
    [
        slow("qwen3.5", ["in_proj_qkv", "in_proj_z", "in_proj_a"], ONE),
        slow("qwen3.5", ["in_proj_qkv", "in_proj_b"], TP2),
        slow("qwen3-next", ["in_proj_qkvz", "in_proj_ba"], ONE),
    ],
    ids=str,
)
def test_training_goes_on_from_a_peft_adapter(job, model, shared_ranks, tmp_path, name, projections, layout):
    targets = [*projections, "out_proj", "q_proj", "v_proj"]
    adapted = write_adapter(model(name), tmp_path / "peft", target_modules=targets)
    assert_trains_on(adapted, model(name), job.train(f"model.path={tmp_path / 'peft'}", *flags(layout)))


def test_a_published_folder_is_exported_bit_for_bit(tmp_path):
    """It has stacked experts, a prediction layer, and some float32 tensors among those of bfloat16."""
    source = tiny.write("qwen3.5-vl-moe", tmp_path / "source", dtype=torch.bfloat16)
    exact = tiny.build(*tiny.MODELS["qwen3.5-vl-moe"]).state_dict()
    in_float32 = ("linear_attn.A_log", "linear_attn.norm.weight")
    weights = {
        name: value if name.endswith(in_float32) else value.bfloat16() for name, value in exact.items()
    }
    weights["mtp.layers.0.mlp.experts.0.down_proj.weight"] = torch.ones(32, 12).bfloat16()
    assert any(name.endswith("experts.gate_up_proj") for name in weights)
    save_file(weights, source / "model.safetensors")
    to_checkpoint(AutoBridge.from_pretrained(source), tmp_path / "checkpoint")
    to_hugging_face(AutoBridge.from_pretrained(tmp_path / "checkpoint"), tmp_path / "out")
    assert_same_tensors(tmp_path / "out", source)
