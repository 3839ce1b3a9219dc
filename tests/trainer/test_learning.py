"""Real models learn, and transformers sees the same gain. Run with -rP for the figures."""

import io
import random

import pytest
import torch
import transformers
from PIL import Image
from report.test_findings import diagnose
from support import SMOLLM, SMOLVLM, Run

import archspan
from archspan.data.tasks import choices, shapes, sums
from archspan.device import resolve_dtype
from archspan.rewards.builtin import last_number

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-4.0-350m"


def gain(run):
    first, *_, last = run.column("val/reward/mean")
    print(
        f"\n{run.path.name}: {first:.3f} to {last:.3f} in {run.column('step')[-1]} steps, {sum(run.column('timing_s/step')):.0f} s"
    )
    return last - first


def accuracy(model, tokenizer, inputs, answers, **options):
    torch.manual_seed(0)
    responses = model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]
    stopped = torch.isin(responses, torch.tensor(model.generation_config.eos_token_id)).any(1)
    texts = tokenizer.batch_decode(responses, skip_special_tokens=True)
    return sum(
        last_number(text, answer) * bool(ok) for text, answer, ok in zip(texts, answers, stopped, strict=True)
    ) / len(answers)


def text_accuracy(folder, task, **options):
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(folder), list(task("val"))
    inputs = tokenizer.apply_chat_template(
        [row["prompt"] for row in rows], add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=resolve_dtype("auto"))
    return accuracy(model, tokenizer, inputs, [row["answer"] for row in rows], **options)


def shapes_accuracy(folder, shuffled):
    processor, rows = transformers.AutoProcessor.from_pretrained(folder), list(shapes("val"))
    pictures = [[Image.open(io.BytesIO(row["images"][0]["bytes"]))] for row in rows]
    if shuffled:
        random.Random(0).shuffle(pictures)
    parts = [
        {"type": "image"},
        {"type": "text", "text": rows[0]["prompt"][0]["content"].removeprefix("<image>")},
    ]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    inputs = processor(
        text=[text] * len(rows), images=pictures, do_image_splitting=False, return_tensors="pt"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=resolve_dtype("auto"))
    return accuracy(
        model, processor.tokenizer, inputs, [row["answer"] for row in rows], max_new_tokens=6, do_sample=False
    )


def test_quickstart(tmp_path):
    folder = archspan.train("quickstart", f"trainer.output_dir={tmp_path / 'grpo'}")
    assert gain(Run(folder.parent)) >= 0.35
    assert not diagnose(folder.parent)
    before, after = (
        text_accuracy(own, sums, max_new_tokens=16, do_sample=True, top_k=0) for own in (SMOLLM, folder)
    )
    print(f"in transformers: {before:.3f} to {after:.3f}")
    assert after - before >= 0.35


def test_granite_learns_without_a_family(tmp_path):
    options = (f"model.path={GRANITE}", "engine.backend=fsdp", "trainer.steps=12", "trainer.save_every=0")
    folder = archspan.train("quickstart", *options, f"trainer.output_dir={tmp_path / 'granite'}")
    assert gain(Run(folder.parent)) >= 0.25
    before, after = (
        text_accuracy(own, sums, max_new_tokens=16, do_sample=True, top_k=0) for own in (GRANITE, folder)
    )
    print(f"in transformers: {before:.3f} to {after:.3f}")
    assert after - before >= 0.25


def test_greedy_accuracy_rises_where_sharpening_cannot_help(tmp_path):
    folder = archspan.train(
        "quickstart",
        "data.train=builtin:choices/train",
        "data.val=builtin:choices/val",
        "rollout.max_new_tokens=3",
        "rollout.samples_per_prompt=16",
        "rollout.val_temperature=0",
        "optim.lr=2e-5",
        "trainer.steps=12",
        f"trainer.output_dir={tmp_path / 'choices'}",
    )
    run = Run(folder.parent)
    assert gain(run) >= 0.35 and run.column("val/reward/mean")[0] < 0.3
    before, after = (
        text_accuracy(own, choices, max_new_tokens=3, do_sample=False) for own in (SMOLLM, folder)
    )
    print(f"greedy, in transformers: {before:.3f} to {after:.3f}")
    assert before < 0.3 and after - before >= 0.35


VARIANTS = {
    "ppo": ["algorithm.advantage=gae", "critic.optim.lr=3e-5"],
    "rloo": ["algorithm.advantage=rloo"],
    "gspo": [
        "algorithm.loss=gspo",
        "algorithm.aggregation=seq-mean-token-mean",
        "algorithm.clip_low=3e-4",
        "algorithm.clip_high=4e-4",
        "trainer.updates_per_step=2",
    ],
    "dapo": [
        "algorithm.clip_high=0.28",
        "algorithm.dual_clip=10",
        "algorithm.dynamic_sampling=score",
        "algorithm.overlong_buffer=3",
        "trainer.updates_per_step=2",
    ],
    "lora": ["model.lora.rank=16", "optim.lr=5e-4"],
    "stale": ["rollout.max_staleness=1"],
    "fsdp": ["engine.backend=fsdp"],
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_of_the_quickstart(tmp_path, name):
    steps = {"dapo": 12, "lora": 16}.get(name, 22)
    options = (
        f"trainer.output_dir={tmp_path / name}",
        f"trainer.steps={steps}",
        "trainer.val_every=99",
        "trainer.save_every=0",
    )
    assert gain(Run(archspan.train("quickstart", *options, *VARIANTS[name]).parent)) >= 0.25


def test_sft_lowers_held_out_loss(tmp_path):
    losses = Run(archspan.sft("quickstart-sft", f"trainer.output_dir={tmp_path}").parent).column("val/loss")
    print(f"\nsft: {losses}")
    assert losses[-1] < losses[0] / 2


def test_the_vision_quickstart_learns_from_the_pictures(tmp_path):
    folder = archspan.train("quickstart-vision", f"trainer.output_dir={tmp_path / 'vision'}")
    assert gain(Run(folder.parent)) >= 0.2
    before, after, shuffled = (
        shapes_accuracy(*case) for case in ((SMOLVLM, False), (folder, False), (folder, True))
    )
    print(f"in transformers: {before:.2f} to {after:.2f}; {shuffled:.2f} with shuffled pictures")
    assert after - before >= 0.2 and shuffled <= max(before, 0.3)
