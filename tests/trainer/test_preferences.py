"""DPO and reward models against TRL's trainers, on the same rows."""

import oracle
import pytest
import torch
import transformers
from PIL import Image
from support import CP2, DP2, ONE, PP2, TP2, assert_same_tensors, flags, slow, tensors

import archspan
from archspan import api
from archspan.config.preferences import PairDataConfig
from archspan.data.encoder import Encoder
from archspan.data.pairs import PairDataset
from archspan.errors import UserError


def says(role, content):
    return [{"role": role, "content": content}]


PAIRS = [("The sky is", " blue", " green today"), ("1 + 1 =", " 2, of course", " 3"), ("Say a:", " a", " ab")]
PLAIN = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in PAIRS]
CHATS = [
    {
        "prompt": says("user", prompt),
        "chosen": says("assistant", chosen),
        "rejected": says("assistant", other),
    }
    for prompt, chosen, other in PAIRS
]


def implicit(rows):
    return [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]


FORMS = {"chats": CHATS, "plain": PLAIN, "implicit chats": implicit(CHATS), "implicit plain": implicit(PLAIN)}
FSDP, SMALL_BATCHES = "engine.backend=fsdp", "engine.max_tokens_per_microbatch=8"


def train(command, job, rows, *overrides, name="run", model=None):
    values = {key: value for key, value in job.values.items() if key not in ("reward", "rollout")}
    job.rows(rows)
    command(values, *job.arguments(overrides, name, model))
    return job.run(name)


def trl_step(kind, model, folder, rows, scratch, reference=None, **settings):
    """Its loss on all the rows and its metrics. The gradient is left in `model`."""
    import trl
    from datasets import Dataset

    config = getattr(trl, f"{kind}Config")(
        str(scratch), use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", **settings
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        **({"ref_model": reference} if reference else {}),
    )
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return loss.item(), {name: values[0] for name, values in trainer._metrics["train"].items()}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Not the policy, so that the margins are not 0."""
    import tiny

    folder = tmp_path_factory.mktemp("reference") / "model"
    tiny.write("llama", folder, seed=1)
    return folder


def assert_dpo_step(job, reference, rows, *overrides, **settings):
    settings = {"beta": 0.05} | settings
    options = [f"dpo.{key}={value}" for key, value in settings.items()]
    options += [f"reference.path={reference}", f"data.val={job.rows(rows)}", *oracle.PLAIN_DESCENT]
    run = train(archspan.dpo, job, rows, *options, *overrides)
    source = job.model("llama")
    theirs = oracle.load(source)
    loss, metrics = trl_step("DPO", theirs, source, rows, job.folder, oracle.load(reference), **settings)
    expected = {
        "loss": loss,
        "accuracy": metrics["rewards/accuracies"],
        "margin": metrics["rewards/margins"],
        "chosen_reward": metrics["rewards/chosen"],
        "rejected_reward": metrics["rewards/rejected"],
    }
    for name, value in expected.items():
        for key in (f"actor/{name}", f"val/{name}"):
            assert run.column(key)[0] == pytest.approx(value, rel=1e-5, abs=1e-5), key
    oracle.assert_descended(run, theirs)


@pytest.mark.parametrize(
    ("form", "overrides", "settings"),
    [
        ("chats", [], {}),
        slow("plain", [FSDP], {"loss_type": "ipo", "beta": 2.0}),
        slow("implicit chats", [SMALL_BATCHES], {"loss_type": "robust", "label_smoothing": 0.2}),
        slow("implicit plain", [], {"loss_type": "hinge"}),
        slow("chats", [], {"loss_type": "sigmoid_norm", "beta": 1.0}),
        slow("plain", [], {"loss_type": "apo_zero"}),
    ],
)
def test_dpo_equals_trl(job, reference, form, overrides, settings):
    assert_dpo_step(job, reference, FORMS[form], *overrides, **settings)


def assert_reward_model_step(job, rows, *overrides):
    options = ("reward_model.center_coef=0.1", f"data.val={job.rows(rows)}", *oracle.PLAIN_DESCENT)
    run = train(archspan.reward_model, job, rows, *options, *overrides, model="reward-model")
    source = job.model("reward-model")
    theirs = oracle.load(source)
    loss, metrics = trl_step("Reward", theirs, source, rows, job.folder, center_rewards_coefficient=0.1)
    for name, value in {"loss": loss, "accuracy": metrics["accuracy"], "margin": metrics["margin"]}.items():
        for key in (f"actor/{name}", f"val/{name}"):
            assert run.column(key)[0] == pytest.approx(value, rel=1e-5, abs=1e-5), key
    oracle.assert_descended(run, theirs)


NOTHING_SHARED = [*implicit(PLAIN)[:2], {"chosen": "good", "rejected": "bad"}]


@pytest.mark.parametrize(
    ("rows", "overrides"),
    [
        ([row | {"margin": 0.5 * index} for index, row in enumerate(CHATS)], []),
        slow(PLAIN, [FSDP]),
        slow(implicit(CHATS), [SMALL_BATCHES]),
        slow(NOTHING_SHARED, []),
    ],
)
def test_a_reward_model_equals_trl(job, rows, overrides):
    assert_reward_model_step(job, rows, *overrides)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP2, PP2, CP2, DP2], ids=str)
@pytest.mark.parametrize("command", ["dpo", "reward-model"])
def test_every_layout_equals_trl(job, reference, shared_ranks, layout, command):
    if command == "dpo":
        assert_dpo_step(job, reference, CHATS, *flags(layout), SMALL_BATCHES)
    else:
        assert_reward_model_step(job, CHATS, *flags(layout))


@pytest.mark.slow
def test_lora_is_its_own_reference_and_resumes_exactly(job):
    """The second step's gradient is TRL's from the first step's adapters."""
    import peft

    source = job.model("llama")
    options = ("model.lora.rank=2", "dpo.beta=0.02", *oracle.PLAIN_DESCENT)
    first = train(archspan.dpo, job, CHATS, *options)
    theirs = peft.PeftModel.from_pretrained(oracle.load(source), first.path / "adapter", is_trainable=True)
    loss, _ = trl_step("DPO", theirs, source, CHATS, job.folder, oracle.load(source), beta=0.02)
    run = train(archspan.dpo, job, CHATS, *options, "trainer.steps=2")
    assert run.column("actor/loss") == pytest.approx([0.693147, loss], abs=1e-5)
    assert abs(loss - 0.693147) > 1e-3
    unbroken = train(archspan.dpo, job, CHATS, *options, "trainer.steps=2", name="unbroken")
    assert_same_tensors(run.model, unbroken.model)
    # With this eps, Adam's second update is its corrected first moment, and B's first gradient is B's value.
    after = tensors(run.path / "adapter")
    for name, factor in theirs.named_parameters():
        if factor.requires_grad:
            earlier = -factor if ".lora_B." in name else 0
            moved = factor - after[name.replace(".default", "")]
            torch.testing.assert_close(
                moved, (0.09 * earlier + 0.1 * factor.grad) / 0.19, atol=1e-6, rtol=2e-4
            )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "overrides", "layout"),
    [("chats", ["model.lora.rank=2"], ONE), ("plain", [FSDP], ONE), ("plain", [], PP2)],
    ids=str,
)
def test_a_language_model_becomes_a_reward_model(job, shared_ranks, form, overrides, layout):
    rows = FORMS[form]
    options = (f"data.val={job.rows(rows)}", *overrides, *flags(layout))
    train(archspan.reward_model, job, rows, *options, name="scorer")
    run = train(archspan.reward_model, job, rows, *options, "trainer.steps=3", name="scorer")
    assert run.column("val/loss")[-1] < run.column("val/loss")[0]
    assert not (run.path / "adapter").exists()
    heads = [tensors(run.model)["score.weight"]]
    scorer, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
        run.model, output_loading_info=True
    )
    assert not any(loading.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)

    def score(prompt, response):
        chat = says("user", prompt) + says("assistant", response)
        if form == "plain":
            assert (
                tokenizer.apply_chat_template(chat, tokenize=False) == prompt + response + tokenizer.eos_token
            )
        return scorer(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()

    chosen = sum(score(prompt, response) for prompt, response, _ in PAIRS) / len(PAIRS)
    assert run.column("val/chosen_reward")[-1] == pytest.approx(chosen, abs=1e-4)
    if layout != ONE:
        return
    still = train(archspan.reward_model, job, rows, *options, "optim.lr=0", name="still")
    assert not torch.equal(tensors(still.model)["score.weight"], *heads)
    job.rows([{"prompt": "Hello"}])
    for path in (run.model, run.checkpoint(3)):
        for episode in job.train("reward.function=null", f"reward.model={path}", name=path.name).episodes():
            assert episode["reward"] == pytest.approx(score("Hello", episode["response"]), abs=1e-4)


@pytest.mark.slow
def test_dpo_with_an_image(job):
    picture = Image.effect_mandelbrot((24, 16), (-2, -1, 1, 1), 40).convert("RGB")
    picture.save(job.folder / "a.png")
    row = CHATS[0] | {"prompt": says("user", [{"type": "image"}, {"type": "text", "text": "What?"}])}
    options = ("trainer.prompts_per_step=1", *oracle.PLAIN_DESCENT)
    run = train(archspan.dpo, job, [row | {"images": ["a.png"]}], *options, model="qwen3-vl")
    theirs = oracle.load(job.model("qwen3-vl"))
    processor = transformers.AutoProcessor.from_pretrained(job.model("qwen3-vl"))

    def encode(chat, **options):
        return processor(
            text=processor.apply_chat_template(chat, **options), images=[picture], return_tensors="pt"
        )

    start = encode(row["prompt"], add_generation_prompt=True)["input_ids"].shape[1]
    sums = []
    for side in ("chosen", "rejected"):
        inputs = encode(row["prompt"] + row[side])
        logprobs = theirs(**inputs).logits[0, start - 1 : -1].log_softmax(-1)
        sums.append(logprobs.gather(1, inputs["input_ids"][0, start:, None]).sum())
    margin = 0.1 * (sums[0] - sums[1])
    (-torch.nn.functional.logsigmoid(margin - margin.detach())).backward()
    oracle.assert_descended(run, theirs)


def read(job, rows, **settings):
    config = PairDataConfig(train=[str(job.rows(rows))], **settings)
    return PairDataset(config.train, "train", Encoder(job.model("llama"), config), whole_chats=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rejected": None}, "rejected is empty"),
        ({"chosen": 3}, "chosen must be a string or a list"),
        ({"chosen": "text"}, "Give both alike"),
        ({"chosen": says("user", "x")}, "chosen has no assistant message"),
        ({"prompt": None}, "it has no prompt"),
        ({"margin": "wide"}, "margin must be a number"),
        ({"chosen": says("assistant", "x" * 99)}, "longer than data.max_prompt_tokens"),
    ],
)
def test_a_bad_pair_names_its_row(job, change, message):
    with pytest.raises(UserError, match=rf"row 1.*{message}"):
        read(job, [CHATS[0], CHATS[1] | change], max_prompt_tokens=90, overlong="error")


def test_a_prompt_beside_whole_chats_counts_once(job):
    whole = implicit(CHATS)[0]
    rows = [
        CHATS[0],
        whole,
        whole | {"prompt": PAIRS[0][0]},
        whole | {"prompt": CHATS[0]["prompt"]},
        PLAIN[0],
    ]
    data = read(job, rows, string_prompts="chat")
    pairs = [data.chat(index) for index in range(len(rows))]
    assert len({(pair.prompt.content_hash, pair.response_ids.tobytes()) for pair in pairs}) == 1


@pytest.mark.slow
def test_preview_and_dry_run_know_pairs(job, capsys):
    values = {"model": job.values["model"], "data": {"train": str(job.rows(PLAIN))}}
    api.preview(values, rows=1)
    printed = capsys.readouterr().out
    assert "The sky is⟦ blue<|im_end|>⟧" in printed and "The sky is⟦ green today<|im_end|>⟧" in printed
    api.preview(values, rows=1, command="reward-model")
    assert "The sky is blue⟦<|im_end|>⟧" in capsys.readouterr().out
    for command in ("dpo", "reward-model"):
        api.dry_run(values, command=command)
        assert "one update on 8 pairs" in capsys.readouterr().out
