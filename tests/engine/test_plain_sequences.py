"""Whole jobs on FSDP with models that cannot be packed, against transformers."""

import json

import miniatures
import oracle
import peft
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from simulated import on_device
from support import DP2, ONE, Job, assert_same_tensors, flags, slow, tensors
from trainer.test_vision import PICTURES, pictured  # noqa: F401

from archspan.batch.episode import Branch, Episode, Prompt
from archspan.batch.plain import rows_of
from archspan.bridge import AutoBridge
from archspan.bridge.convert import to_hugging_face, to_peft
from archspan.config.engine import EngineConfig
from archspan.config.schema import OptimConfig
from archspan.distributed import init_distributed
from archspan.engine.fsdp import FsdpEngine
from archspan.engine.fsdp import model as fsdp_model
from archspan.errors import UserError
from archspan.rollout.own_cache import engine as own_cache

FSDP = "engine.backend=fsdp"
HYBRID = "NemotronHForCausalLM"
OFFLOAD = "engine.offload=[parameters, gradients, optimizer]"


def write(architecture, folder, **changes):
    miniatures.build(architecture, **changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@st.composite
def branching_episodes(draw):
    """Every token has an id of its own."""
    prompt, response = draw(st.integers(1, 5)), draw(st.integers(1, 9))
    starts = sorted(draw(st.sets(st.integers(0, response - 1))))
    branches = [Branch(start, draw(st.integers(-1, prompt + start - 1))) for start in starts]
    mask = [draw(st.booleans()) and Branch(index, -1) not in branches for index in range(response)]
    return Episode(Prompt(range(prompt)), range(prompt, prompt + response), mask, branches=branches)


@given(branching_episodes())
def test_each_trained_token_is_scored_once_after_its_ancestors(episode):
    parents = {len(episode.prompt.ids) + branch.start: branch.parent for branch in episode.branches}

    def ancestors(token):
        parent = parents.get(token, token - 1)
        return [*ancestors(parent), parent] if parent >= 0 else []

    scored = []
    for row in rows_of(episode):
        for source, target, output in zip(row.sources, row.targets, row.outputs, strict=True):
            assert target == episode.response_ids[output]
            assert row.ids[: source + 1].tolist() == ancestors(target)
            scored.append(output)
    assert sorted(scored) == episode.response_mask.nonzero()[0].tolist()


@pytest.mark.parametrize(
    ("architecture", "layout", "overrides"),
    [
        (HYBRID, ONE, ["engine.recompute=true"]),
        # The budget gives the ranks different numbers of forwards.
        slow(HYBRID, DP2, ["engine.max_tokens_per_microbatch=70", "engine.recompute=1"]),
        slow("JambaForCausalLM", DP2, []),
        slow("RecurrentGemmaForCausalLM", DP2, [OFFLOAD]),
    ],
    ids=str,
)
def test_a_step(job, shared_ranks, caplog, monkeypatch, architecture, layout, overrides):
    monkeypatch.setattr(own_cache, "ROUND_TOKENS", 3)
    source = write(architecture, job.folder / "source")
    run = job.train(FSDP, f"model.path={source}", *flags(layout), *overrides, *oracle.PLAIN_DESCENT)
    oracle.assert_grpo_step(run, source)
    assert tensors(run.model).keys() == tensors(source).keys()
    assert caplog.text.count("runs as plain sequences") == 1


@pytest.mark.slow
def test_ppo_in_bfloat16_resumes_and_exports(job):
    source = write(HYBRID, job.folder / "source")
    options = (FSDP, f"model.path={source}", "model.dtype=bfloat16", "algorithm.advantage=gae")
    options += ("algorithm.kl_coef=0.1",)
    job.train(*options, OFFLOAD)
    resumed = job.train(*options, OFFLOAD, "trainer.steps=2")
    unbroken = job.train(*options, "trainer.steps=2", name="unbroken")
    assert_same_tensors(resumed.model, unbroken.model)
    assert resumed.column("critic/value") == unbroken.column("critic/value")
    assert resumed.column("critic/value")[1] != 0
    to_hugging_face(AutoBridge.from_pretrained(resumed.checkpoint(2), any_family=True), job.folder / "out")
    assert_same_tensors(job.folder / "out", resumed.model)


@pytest.mark.slow
@on_device(eager=True)
def test_a_step_on_a_gpu(tmp_path, model):
    job, source = Job(tmp_path, model), write("Lfm2ForCausalLM", tmp_path / "source")
    run = job.train(FSDP, f"model.path={source}", OFFLOAD, *oracle.PLAIN_DESCENT)
    oracle.assert_grpo_step(run, source)


@pytest.mark.slow
def test_lora_equals_peft(job):
    source = write("Lfm2ForCausalLM", job.folder / "source")
    options = (FSDP, f"model.path={source}", "model.lora.rank=3", "optim.lr=0.03")
    run = job.train(*options, "trainer.steps=2", "trainer.save_every=1")
    to_peft(AutoBridge.from_pretrained(run.checkpoint(1), any_family=True), job.folder / "adapter")
    adapted = peft.PeftModel.from_pretrained(oracle.load(source), job.folder / "adapter", is_trainable=True)
    for episode in run.episodes(2):
        own = oracle.logprobs(adapted, episode)
        torch.testing.assert_close(torch.tensor(episode["rollout_logprobs"]), own, atol=1e-4, rtol=0)
    gradients = oracle.gradients(adapted, oracle.policy_loss(run.episodes(2)))
    norm = torch.nn.utils.get_total_norm(gradients.values())
    assert run.column("actor/grad_norm")[1] == pytest.approx(norm.item(), rel=1e-4)


def mode_of(folder, dtype=torch.bfloat16):
    init_distributed()
    bridge = AutoBridge.from_pretrained(folder, any_family=True)
    return FsdpEngine(bridge, dtype, EngineConfig(), OptimConfig()).model.mode


def change_logits(monkeypatch, change):
    forward = transformers.Olmo2ForCausalLM.forward

    def changed(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = change(output.logits)
        return output

    monkeypatch.setattr(transformers.Olmo2ForCausalLM, "forward", changed)


@pytest.mark.slow
def test_a_head_that_we_do_not_know_is_the_models_own(job, model, monkeypatch):
    """Even where bfloat16 would hide the difference."""
    assert mode_of(model("olmo2")).is_packed
    change_logits(monkeypatch, lambda logits: 1.003 * logits)
    mode = mode_of(model("olmo2"))
    assert not mode.is_packed and not mode.fused_head and mode.padded
    oracle.assert_grpo_step(job.train(FSDP, *oracle.PLAIN_DESCENT, model="olmo2"), model("olmo2"))


def test_a_difference_in_the_gradient_alone_is_found(model, monkeypatch):
    change_logits(monkeypatch, lambda logits: 0.99 * logits + 0.01 * logits.detach())
    assert "gradient" in mode_of(model("olmo2")).why_not_packed


def test_sequences_that_affect_each_other_run_one_at_a_time(model, monkeypatch):
    change_logits(monkeypatch, lambda logits: logits * len(logits))
    assert not mode_of(model("olmo2")).padded


def test_a_forward_that_changes_the_weights_is_refused(model, monkeypatch):
    forward = transformers.Olmo2Model.forward

    def halving(self, *args, **kwargs):
        with torch.no_grad():
            self.layers[0].mlp.up_proj.weight.div_(2)
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(transformers.Olmo2Model, "forward", halving)
    with pytest.raises(UserError, match="changes its own weights"):
        mode_of(model("olmo2"))


def test_a_long_window_that_packing_misses_is_found(tmp_path, monkeypatch):
    source = tiny.write("gemma2", tmp_path, sliding_window=4096, max_position_embeddings=8192)
    assert mode_of(source).is_packed
    settings_of = fsdp_model.settings_of
    monkeypatch.setattr(fsdp_model, "settings_of", lambda *args: (settings_of(*args)[0], None))
    mode = mode_of(source)
    assert not mode.is_packed and mode.attention == "eager"  # which alone caps its scores


def test_a_config_that_its_family_refuses_trains_as_it_is(job):
    source = tiny.write("llama", job.folder / "source", hidden_act="relu2")
    run = job.train(FSDP, f"model.path={source}", *oracle.PLAIN_DESCENT)
    oracle.assert_grpo_step(run, source)
    assert json.loads((run.model / "config.json").read_text())["hidden_act"] == "relu2"


CLIP = tiny.IDEFICS_TOWER | {"model_type": "clip_vision_model"}
SQUARE = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
TILES = [[16, 32], [32, 16]]
LLAVA = {"image_token_index": 5, "text_config": {"model_type": "llama"}, "vision_config": CLIP}
MARKS = {
    "patch_size": 4,
    "vision_feature_select_strategy": "default",
    "num_additional_image_tokens": 1,
    "image_token": "<|image_pad|>",
    "chat_template": tiny.TEMPLATE,
}


def write_image_text(name, folder):
    if name == "Llava":
        values = LLAVA
        processor = transformers.LlavaProcessor(
            transformers.CLIPImageProcessor(**SQUARE), tiny.tokenizer(), **MARKS
        )
    elif name == "LlavaNext":
        values = LLAVA | {"image_grid_pinpoints": TILES}
        images = transformers.LlavaNextImageProcessor(**SQUARE, image_grid_pinpoints=TILES)
        processor = transformers.LlavaNextProcessor(images, tiny.tokenizer(), **MARKS)
    else:
        tower = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
        values = tiny.GRID | {"text_config": tiny.THREE_AXES, "vision_config": tower}
        images = transformers.Qwen2VLImageProcessor(
            size={"shortest_edge": 64, "longest_edge": 1024}, patch_size=4
        )
        videos = transformers.Qwen2VLVideoProcessor()
        processor = transformers.Qwen2VLProcessor(
            images, tiny.tokenizer(), videos, chat_template=tiny.TEMPLATE
        )
    tiny.build(f"{name}ForConditionalGeneration", values).save_pretrained(folder)
    processor.save_pretrained(folder)
    return processor


@pytest.mark.parametrize(
    ("name", "layout"), [("Llava", ONE), slow("LlavaNext", ONE), slow("Qwen2VL", DP2)], ids=str
)
def test_an_image_text_model_without_a_family(pictured, shared_ranks, name, layout):  # noqa: F811
    source = pictured.folder / "source"
    processor = write_image_text(name, source)
    options = (FSDP, f"model.path={source}", "trainer.prompts_per_step=5", *flags(layout))
    run = pictured.train(*options, *oracle.PLAIN_DESCENT)

    def inputs(episode):
        own = [Image.open(pictured.folder / file) for file in PICTURES[episode["row"]]]
        return dict(processor.image_processor(own, return_tensors="pt")) if own else {}

    oracle.assert_grpo_step(run, source, inputs=inputs)
    before, after = tensors(source), tensors(run.model)
    assert any(not torch.equal(before[key], after[key]) for key in before if "patch_embed" in key)
