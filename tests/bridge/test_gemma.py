"""Gemma 3 and Gemma 4 in whole steps, with images from their own processors."""

import json

import oracle
import peft
import pytest
import tiny
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from support import CP2, EP2, ONE, PP2, TP2, assert_same_tensors, flags, slow, tensors

from archspan.bridge import AutoBridge
from archspan.bridge.architecture import Architecture
from archspan.bridge.convert import to_peft
from archspan.bridge.layout import chunk_layers
from archspan.config.layout import Layout
from archspan.errors import UserError
from archspan.verify import verify_model
from archspan.verify.miniature import write_miniature

PICTURES = [["a.png"], [], ["b.png", "a.png"]]
CHEAP_PARTS = "engine.recompute=[norm, rope, activation]"


@pytest.fixture
def pictured(job):
    for name, size in (("a", (24, 16)), ("b", (16, 32))):
        Image.effect_mandelbrot(size, (-2, -1, 1, 1), 40).convert("RGB").save(job.folder / f"{name}.png")
    job.rows([{"prompt": "see " + "<image> " * len(own), "images": own, "answer": "x"} for own in PICTURES])
    return job


def image_inputs(job, source):
    processor = transformers.AutoProcessor.from_pretrained(source)

    def inputs(episode):
        own = [Image.open(job.folder / name) for name in PICTURES[episode["row"]]]
        if not own:
            return {}
        output = processor.image_processor(own, return_tensors="pt")
        return {name: output[name] for name in ("pixel_values", "image_position_ids") if name in output}

    return inputs


@pytest.mark.parametrize(
    ("name", "layout", "overrides"),
    [
        ("gemma3-vision", ONE, [CHEAP_PARTS]),
        ("gemma4-small", ONE, ["engine.recompute=true"]),
        slow("gemma4-small", ONE, ["engine.recompute=3"]),
        slow("gemma4-moe", ONE, [CHEAP_PARTS]),
        slow("gemma3-vision", CP2, []),
        slow("gemma3-vision", TP2, ["rollout.tp=2"]),
        slow("gemma4-moe", EP2, ["engine.recompute=true"]),
        slow("gemma4-moe", TP2, ["rollout.tp=2"]),
        slow("gemma4-small", TP2, ["rollout.tp=2", "engine.recompute=true"]),
        slow("gemma4-small", CP2, ["engine.recompute=true"]),
        slow("gemma4-small", PP2, ["engine.recompute=true"]),
        slow("gemma3-vision", ONE, ["engine.backend=fsdp"]),
        slow("gemma4-moe", ONE, ["engine.backend=fsdp"]),
        slow("gemma4-small", ONE, ["engine.backend=fsdp", "engine.recompute=true"]),
    ],
    ids=str,
)
def test_a_step_with_images(pictured, model, shared_ranks, name, layout, overrides):
    run = pictured.train(*flags(layout), *overrides, *oracle.PLAIN_DESCENT, model=name)
    oracle.assert_grpo_step(run, model(name), inputs=image_inputs(pictured, model(name)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3-vision", "gemma4-moe", "gemma4-small"])
def test_bfloat16_is_as_close_as_transformers_own(pictured, tmp_path, name):
    source = tiny.write(name, tmp_path / "source", dtype=torch.bfloat16)
    run = pictured.train(f"model.path={source}", "model.dtype=bfloat16")
    inputs, episodes = image_inputs(pictured, source), run.episodes()
    exact, rounded = (
        {"all": torch.cat([oracle.logprobs(model, episode, **inputs(episode)) for episode in episodes])}
        for model in (oracle.load(source), oracle.load(source, torch.bfloat16))
    )
    for column in ("logprobs", "rollout_logprobs"):
        found = torch.tensor([value for episode in episodes for value in episode[column]])
        oracle.assert_within_rounding({"all": found}, exact, rounded)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [("gemma3", ONE), ("gemma4-moe", ONE), ("gemma4-small", ONE), ("gemma4-shared-keys", TP2)],
    ids=str,
)
def test_lora_equals_peft(job, model, shared_ranks, tmp_path, name, layout):
    options = ("model.lora.rank=2", "optim.lr=0.02", "engine.recompute=true", *flags(layout))
    job.train(*options, model=name)
    run = job.train(*options, "trainer.steps=2", model=name)
    to_peft(AutoBridge.from_pretrained(run.checkpoint(1)), tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(
        oracle.load(model(name)), tmp_path / "adapter", is_trainable=True
    )
    episodes = run.episodes(2)
    for episode in episodes:
        expected = oracle.logprobs(adapted, episode)
        torch.testing.assert_close(torch.tensor(episode["rollout_logprobs"]), expected, atol=1e-4, rtol=0)
    oracle.policy_loss(episodes)(adapted).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in adapted.parameters() if p.requires_grad])
    assert run.column("actor/grad_norm")[1] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.slow
def test_tensors_that_training_does_not_use_come_out_as_they_went_in(job, tmp_path):
    source = tiny.write("gemma4-small", tmp_path / "source")
    stored = tensors(source) | {"model.language_model.layers.6.self_attn.k_proj.weight": torch.randn(8, 32)}
    save_file(stored, tmp_path / "all.safetensors", {"format": "pt"})
    (tmp_path / "all.safetensors").replace(source / "model.safetensors")
    after = tensors(job.train(f"model.path={source}", "optim.weight_decay=10").model)
    ends = ("layers.6.self_attn.k_proj.weight", "layer_scalar", "_min", "_max")
    unused = {name: tensor for name, tensor in stored.items() if "audio" in name or name.endswith(ends)}
    assert after.keys() == stored.keys() and any("audio_tower" in name for name in unused)
    assert_same_tensors(unused, {name: after[name] for name in unused})


def test_gemma_3_is_served_under_its_published_names(model):
    bridge = AutoBridge.from_pretrained(model("gemma3-vision"))
    served = bridge.served(torch.float32)
    assert {
        "language_model.model.layers.0.self_attn.q_proj.weight",
        "vision_tower.vision_model.embeddings.patch_embedding.weight",
        "multi_modal_projector.mm_input_projection_weight",
    } <= served.keys()
    parts_of = bridge.architecture.find_parts({name: stored.shape for name, stored in served.items()})
    assert {part.name for (part,) in parts_of.values()} == bridge.architecture.shapes.keys()


def test_layers_that_share_stay_on_one_stage(model):
    shared, small = (Architecture(model(name)).blueprint for name in ("gemma4-shared-keys", "gemma4-small"))
    assert chunk_layers(shared, PP2) == [range(2), range(2, 7)]
    assert chunk_layers(small, PP2) == [range(7), range(7, 7)]
    with pytest.raises(UserError, match=r"Lower pp\*vpp to 2"):
        chunk_layers(small, Layout(pp=3))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma4-shared-keys", {"use_bidirectional_attention": "all"}),
        ("gemma4-shared-keys", tiny.gemma.EXPERTS),
    ],
    ids=str,
)
def test_a_field_that_is_not_implemented_is_refused_by_name(model, tmp_path, name, changes):
    config = json.loads((model(name) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(UserError, match=next(iter(changes))):
        Architecture(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Gemma3ForCausalLM", {}),
        ("Gemma3ForConditionalGeneration", {}),
        ("Gemma4ForCausalLM", {"num_kv_shared_layers": 12, "use_double_wide_mlp": True}),
        (
            "Gemma4ForConditionalGeneration",
            {"vision_config": {"use_clipped_linears": True}, "audio_config": {}},
        ),
    ],
    ids=str,
)
def test_a_miniature_of_transformers_defaults(tmp_path, name, values):
    getattr(transformers, name).config_class(architectures=[name], **values).save_pretrained(tmp_path)
    miniature = write_miniature(Architecture(tmp_path), ONE, tmp_path / "miniature")
    assert [check.passed for check in verify_model(str(miniature), ONE)] == [True] * 4
