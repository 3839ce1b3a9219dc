"""The model that is loaded or exported is the one meant: templates, stop ids, adapters, limits and pickles."""

import io
import json
import os
import pickle
import shutil

import oracle
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import PP2, TP2, flags, tensors
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex

from archspan.bridge import AutoBridge
from archspan.bridge.convert import to_checkpoint, to_hugging_face
from archspan.checkpoint import manifest
from archspan.errors import RunError, UserError

CHAT = [{"role": "user", "content": "hi"}]
LORA = ("model.lora.rank=2", "model.lora.alpha=8", "optim.lr=0.02")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def prompt_of(templater, **options):
    return templater.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True, **options)


# Templates and stop ids


def test_every_export_has_the_runs_template_arguments_and_stop_ids(job, model, tmp_path):
    source = shutil.copytree(model("llama"), tmp_path / "source")
    edit_json(source / "generation_config.json", eos_token_id=4)  # and the tokenizer's is 2
    edit_json(source / "tokenizer_config.json", chat_template="old")
    template = job.file("new.jinja", "\n{{ mood.word }}{{ 'A' if think else 'B' }}" + tiny.TEMPLATE)
    arguments = """data.template_kwargs={mood: {word: "it's é %}"}, think: false}"""
    run = job.train(f"model.path={source}", f"data.chat_template={template}", arguments, *LORA)
    to_hugging_face(AutoBridge.from_pretrained(run.checkpoint(1)), tmp_path / "exported")
    later = [
        job.train(f"model.path={path}", name=path.name + "_on")
        for path in (run.checkpoint(1), run.path / "adapter")
    ]
    expected = "\nit's é %}B" + prompt_of(tiny.tokenizer())
    for folder in (run.model, tmp_path / "exported", *(other.model for other in later)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert prompt_of(tokenizer) == expected
        assert prompt_of(tokenizer, think=True) == expected.replace("}B", "}A")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert loaded.generation_config.eos_token_id == [4, 2]
    for other in later:
        assert other.episodes()[0]["prompt_ids"] == run.episodes()[0]["prompt_ids"]


def test_a_processor_and_its_tokenizer_get_the_template(job, model, tmp_path):
    source = shutil.copytree(model("qwen2.5-vl"), tmp_path / "source")
    (source / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    (source / "generation_config.json").unlink()
    template = job.file("new.jinja", "New" + tiny.TEMPLATE)
    run = job.train(f"model.path={source}", f"data.chat_template={template}")
    for loader in (transformers.AutoProcessor, transformers.AutoTokenizer):
        assert loader.from_pretrained(run.model).chat_template == template.read_text()


# Adapters


def write_adapter(base, folder, **settings):
    torch.manual_seed(0)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj", "down_proj"]} | settings
    adapted = peft.get_peft_model(oracle.load(base), peft.LoraConfig(init_lora_weights=False, **settings))
    adapted.save_pretrained(folder)
    return adapted.eval()


def assert_sampled_and_scored_by(model, run):
    for episode in run.episodes():
        expected = oracle.logprobs(model, episode)
        for recorded in filter(None, (episode["logprobs"], episode["rollout_logprobs"])):
            torch.testing.assert_close(torch.tensor(recorded), expected, atol=1e-4, rtol=0)


def assert_trains_on(adapted, base, run):
    """It starts as `adapted`, and ends elsewhere, with an export and an adapter that agree."""
    assert_sampled_and_scored_by(adapted, run)
    final = peft.PeftModel.from_pretrained(oracle.load(base), run.path / "adapter")
    exported = transformers.AutoModelForCausalLM.from_pretrained(run.model)
    start, end, merged = (oracle.all_logprobs(m, run.episodes()[0]) for m in (adapted, final, exported))
    torch.testing.assert_close(merged, end, atol=1e-4, rtol=0)
    assert (end - start).abs().max() > 1e-3


UNEVEN = {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"down_proj": 11}}


@pytest.mark.parametrize(
    ("settings", "overrides"),
    [
        ({}, []),
        (UNEVEN | {"layers_to_transform": [1, 2]}, []),
        ({}, ["model.lora.rank=4", "model.lora.targets=[k_proj]"]),
        (UNEVEN, ["engine.backend=fsdp", "model.lora.rank=3"]),
    ],
    ids=["as it is", "uneven", "widened", "fsdp"],
)
def test_training_goes_on_from_a_peft_adapter(job, model, tmp_path, settings, overrides):
    adapted = write_adapter(model("llama"), tmp_path / "peft", **settings)
    run = job.train(f"model.path={tmp_path / 'peft'}", *overrides)
    assert_trains_on(adapted, model("llama"), run)
    saved = json.loads((run.path / "adapter/adapter_config.json").read_text())
    assert saved["base_model_name_or_path"] == str(model("llama"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP2, PP2], ids=str)
def test_an_adapter_is_sharded(job, model, shared_ranks, tmp_path, layout):
    adapted = write_adapter(model("llama"), tmp_path / "peft", layers_to_transform=[0], **UNEVEN)
    assert_trains_on(adapted, model("llama"), job.train(f"model.path={tmp_path / 'peft'}", *flags(layout)))


def test_an_adapter_beside_the_weights_is_in_every_role(job, model, tmp_path):
    source = shutil.copytree(model("llama"), tmp_path / "source")
    adapted = write_adapter(model("llama"), source)
    options = ("algorithm.kl_coef=0.1", "algorithm.advantage=gae")
    run = job.train(f"model.path={source}", *options)
    assert_trains_on(adapted, model("llama"), run)
    adapted.merge_and_unload().save_pretrained(merged := tmp_path / "merged")
    tiny.tokenizer().save_pretrained(merged)
    plain = job.train(f"model.path={merged}", *options, name="plain")
    compared = [key for key in plain.metrics[-1] if key.startswith("critic/") or "kl" in key]
    assert "critic/grad_norm" in compared
    for key in compared:
        assert run.column(key) == pytest.approx(plain.column(key), rel=1e-3, abs=1e-5), key


def test_our_adapters_train_on(job, model, tmp_path):
    first = job.train(*LORA)
    adapted = peft.PeftModel.from_pretrained(oracle.load(model("llama")), first.path / "adapter")
    to_checkpoint(AutoBridge.from_pretrained(first.path / "adapter"), tmp_path / "converted")
    for path in (first.path / "adapter", first.checkpoint(1), tmp_path / "converted"):
        assert_trains_on(adapted, model("llama"), job.train(f"model.path={path}", name=path.name + "_on"))


def test_a_resume_from_another_adapter_is_refused(job, model, tmp_path):
    write_adapter(model("llama"), tmp_path / "peft")
    job.train(f"model.path={tmp_path / 'peft'}")
    write_adapter(model("llama"), tmp_path / "peft", target_modules=["k_proj"])
    with pytest.raises(UserError, match=r"another model\.path"):
        job.train(f"model.path={tmp_path / 'peft'}", "trainer.steps=2")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "changes", "overrides", "message"),
    [
        ({"use_dora": True}, {}, [], "use_dora"),
        ({"modules_to_save": ["lm_head"]}, {}, [], "modules_to_save"),
        ({"bias": "all"}, {}, [], "bias=all"),
        ({"target_modules": ["embed_tokens"]}, {}, [], "embed_tokens"),
        ({"target_modules": ["lm_head"]}, {}, [], "lm_head"),
        ({}, {"init_lora_weights": "pissa"}, [], "pissa"),
        ({}, {"peft_type": "IA3"}, [], "IA3"),
        ({}, {"a_later_option": 1}, [], "a_later_option"),
        ({}, {"base_model_name_or_path": "/no/such/model"}, [], "base_model_name_or_path"),
        ({}, {}, ["model.lora.rank=2"], "has rank 3"),
    ],
)
def test_an_adapter_that_we_cannot_honour_is_refused(job, model, settings, changes, overrides, message):
    write_adapter(model("llama"), folder := job.folder / "peft", **settings)
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(UserError) as refusal:
        job.train(f"model.path={folder}", *overrides)
    assert message in str(refusal.value).replace(str(folder), "")


def share_kept(found, change):
    return ((found * change).sum() / change.square().sum()).item()


def test_bfloat16_lora_keeps_its_change(job, tmp_path, monkeypatch):
    """In the export, and in each layer of the sampler, although it is far below bfloat16's resolution."""
    from archspan.rollout.sampler import Sampler

    samplers, load = [], Sampler.load_weights

    def load_weights(self, stream):
        samplers.append(self)
        return load(self, stream)

    monkeypatch.setattr(Sampler, "load_weights", load_weights)
    base = tiny.write("llama", tmp_path / "base", dtype=torch.bfloat16)
    options = ("model.dtype=bfloat16", "model.lora.rank=16", "optim.lr=1e-5", "trainer.steps=2")
    run = job.train(f"model.path={base}", *options, "trainer.save_every=1", "trainer.keep_last=2")
    name = "model.layers.1.mlp.up_proj"
    weight = tensors(base)[f"{name}.weight"].float()

    def change_at(step):
        factors = tensors(run.checkpoint(step) / "actor/adapter")
        a, b = (factors[f"base_model.model.{name}.lora_{letter}.weight"] for letter in "AB")
        return b @ a

    to_hugging_face(AutoBridge.from_pretrained(run.checkpoint(2)), tmp_path / "exported")
    for folder in (run.model, tmp_path / "exported"):
        merged = transformers.AutoModelForCausalLM.from_pretrained(folder).get_submodule(name).weight
        assert (merged - weight - change_at(2)).norm() < 0.01 * change_at(2).norm()

    torch.manual_seed(0)
    inputs, gate_up = (
        torch.randn(100_000, 32).bfloat16(),
        samplers[-1].model.model.model.layers[1].mlp.gate_up,
    )

    def layer(rows):
        return gate_up(rows).chunk(2, dim=1)[1]

    unchanged = (inputs.float() @ weight.T).bfloat16() + gate_up.bias.chunk(2)[1]
    moved = layer(inputs).float() - unchanged.float()
    kept = [share_kept(moved, inputs.float() @ change_at(step).T) for step in (1, 2)]
    assert any(0.9 < share < 1.1 for share in kept), kept  # by whether it was sent the last step's


# Embeddings


def test_a_tied_head_that_differs_in_a_few_rows_is_refused(tmp_path):
    folder = tiny.write("llama-tied", tmp_path / "source", vocab_size=2048)
    stored = load_file(folder / "model.safetensors")
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
    stored["lm_head.weight"][-3:] += 1
    save_file(stored, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"lm_head\.weight differs"):
        AutoBridge.from_pretrained(folder)


@pytest.mark.parametrize("overrides", [[], ["rollout.top_k=2"]], ids=["all", "top-k"])
def test_ids_without_a_token_are_never_drawn(job, tmp_path, overrides):
    source = tiny.write("llama", tmp_path / "source", vocab_size=400)
    run = job.train(f"model.path={source}", *overrides)
    assert max(token for episode in run.episodes() for token in episode["response_ids"]) < tiny.VOCABULARY
    assert_sampled_and_scored_by(oracle.load(source), run)


# Positions


@pytest.mark.parametrize("key", ["model.path", "critic.path", "reward.model"])
def test_episodes_longer_than_a_models_positions_are_refused(job, tmp_path, key):
    kind = "reward-model" if key == "reward.model" else "mistral"
    short = tiny.write(kind, tmp_path / "short", max_position_embeddings=40)
    with pytest.raises(UserError, match=r"short\) has 40 positions.*rollout\.max_new_tokens to \d+ "):
        job.train(f"{key}={short}", "algorithm.advantage=gae", "rollout.max_new_tokens=20")


def test_chats_longer_than_the_models_positions_are_refused(job, tmp_path):
    short = tiny.write("mistral", tmp_path / "short", max_position_embeddings=40)
    job.rows([{"messages": [*CHAT, {"role": "assistant", "content": "y" * 40}]}])
    with pytest.raises(UserError, match=r"data\.max_prompt_tokens to 40"):
        job.sft(f"model.path={short}")


@pytest.mark.parametrize(
    ("scaling", "limit"),
    [
        (tiny.rope("yarn", factor=4.0, original_max_position_embeddings=40), 160),
        (tiny.rope("yarn", factor=4.0, original_max_position_embeddings=10), 40),
        (tiny.rope("linear", factor=2.0), 80),
        (tiny.LLAMA3, 40),
    ],
)
def test_a_rope_scaling_extends_the_positions(job, tmp_path, scaling, limit):
    scaled = tiny.write("llama", tmp_path / "scaled", max_position_embeddings=40, **scaling)
    with pytest.raises(UserError, match=f"has {limit} positions"):
        job.train(f"model.path={scaled}", "rollout.max_new_tokens=200")


# Pickles


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def plant(checkpoint, where, marker):
    """Replace one of the checkpoint's pickles with one that makes the folder `marker`, and seal it again."""
    role = checkpoint / "actor"
    metadata = pickle.loads((role / ".metadata").read_bytes())
    if where == "metadata":
        metadata.planner_data = MakesAFolder(marker)
    else:
        prefix = "common_state" if where == "common values" else "decoder.final_layernorm"
        index = next(index for index in metadata.storage_data if index.fqn.startswith(prefix))
        torch.save(MakesAFolder(marker), payload := io.BytesIO())
        (role / "planted.distcp").write_bytes(payload.getvalue())
        entry = type(metadata.storage_data[index])("planted.distcp", 0, len(payload.getvalue()))
        if where == "an object for a tensor":
            metadata.state_dict_metadata[index.fqn], index = BytesStorageMetadata(), MetadataIndex(index.fqn)
        metadata.storage_data[index] = entry
    (role / ".metadata").write_bytes(pickle.dumps(metadata))
    contents = manifest.read_manifest(checkpoint)
    (checkpoint / manifest.MANIFEST).unlink()
    manifest.seal(checkpoint, progress=contents["progress"], identity=contents["identity"])


@pytest.mark.parametrize("where", ["metadata", "common values", "a tensor", "an object for a tensor"])
def test_a_checkpoint_runs_no_code(job, tmp_path, where):
    checkpoint = job.train().checkpoint(1)
    plant(checkpoint, where, tmp_path / "ran")
    for use in (
        lambda: to_hugging_face(AutoBridge.from_pretrained(checkpoint), tmp_path / "exported"),
        lambda: job.train(f"model.path={checkpoint}", name="second"),
        lambda: job.train("trainer.steps=2"),
    ):
        with pytest.raises(RunError, match="could not be loaded"):
            use()
        assert not (tmp_path / "ran").exists()
