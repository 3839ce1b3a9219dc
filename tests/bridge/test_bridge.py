"""Checkpoints as they are published, the converters, and whether `verify` catches mistakes."""

import io
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from published import DEEPSEEK_V3, QWEN3_30B_A3B, write_config
from safetensors.torch import save_file
from support import EP2, ONE, PP2, SMOLLM, TP2, Command, assert_same_tensors, flags, tensors

from archspan.bridge import AutoBridge, Episode, GateUp, Layout, Prompt, checkpoint, families
from archspan.bridge.architecture import Architecture
from archspan.bridge.convert import to_checkpoint, to_hugging_face
from archspan.bridge.family import FAMILIES
from archspan.bridge.folder import locate
from archspan.bridge.layout import megatron_settings
from archspan.bridge.shards import flat_boxes
from archspan.engine.model_memory import rank_memory
from archspan.errors import RunError, UserError
from archspan.modeling.rope import Rope
from archspan.verify import verify_model

EPISODE = {"prompt_ids": list(range(7, 37)), "response_ids": list(range(40, 50))}


def logits(folder):
    (chunk,) = AutoBridge.from_pretrained(folder).load_model()
    with torch.no_grad():
        return chunk(chunk.pack([Episode(Prompt(EPISODE["prompt_ids"]), EPISODE["response_ids"])]))[
            "logits"
        ].cpu()


def assert_equals_transformers(folder, reference=None):
    expected = oracle.all_logprobs(oracle.load(reference or folder), EPISODE)
    torch.testing.assert_close(logits(folder).log_softmax(-1), expected, atol=1e-4, rtol=0)


def round_trip(source, out, layout=ONE, dtype=torch.float32):
    bridge = AutoBridge.from_pretrained(source)
    bridge.save_pretrained(bridge.load_model(layout, dtype), out, bucket_bytes=20_000)


def rewritten(source, folder, change=lambda weights: weights, **config):
    shutil.copytree(source, folder)
    save_file(
        {name: t.contiguous() for name, t in change(tensors(source)).items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    values = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(
        json.dumps({key: value for key, value in values.items() if value != "absent"})
    )
    return folder


@pytest.mark.parametrize("layout", [ONE, TP2, PP2], ids=str)
@pytest.mark.parametrize("name", ["llama-tied", "llama-odd-heads", "deepseek-v3", "qwen2.5-vl"])
def test_a_saved_folder_is_the_source_bit_for_bit(tmp_path, shared_ranks, name, layout):
    source = tiny.write(name, tmp_path / "source", dtype=torch.bfloat16)
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 9]}')
    shared_ranks.run(layout, round_trip, source, tmp_path / "out", layout, torch.bfloat16)
    assert_same_tensors(tmp_path / "out", source)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    for path in source.iterdir():
        assert (
            path.suffix == ".safetensors" or path.read_bytes() == (tmp_path / "out" / path.name).read_bytes()
        )
    torch.testing.assert_close(oracle.load(tmp_path / "out").state_dict(), oracle.load(source).state_dict())


@pytest.mark.parametrize("name", ["qwen2", "mixtral", "glm4-moe", "qwen3-vl-moe", "idefics3", "reward-model"])
def test_convert_then_export(model, tmp_path, name):
    to_checkpoint(AutoBridge.from_pretrained(model(name)), tmp_path / "checkpoint")
    to_hugging_face(
        AutoBridge.from_pretrained(tmp_path / "checkpoint"), tmp_path / "out", bucket_bytes=30_000
    )
    assert_same_tensors(tmp_path / "out", model(name))
    assert {p.name for p in model(name).glob("*.j*")} <= {p.name for p in (tmp_path / "out").iterdir()}


@pytest.mark.parametrize("layout", [TP2, EP2], ids=str)
def test_training_from_a_converted_checkpoint_and_exporting_its_own(
    job, model, shared_ranks, tmp_path, layout
):
    to_checkpoint(AutoBridge.from_pretrained(model("qwen3-moe")), tmp_path / "checkpoint")
    run = job.train(f"model.path={tmp_path / 'checkpoint'}", *flags(layout), *oracle.PLAIN_DESCENT)
    oracle.assert_grpo_step(run, model("qwen3-moe"))
    to_hugging_face(AutoBridge.from_pretrained(run.checkpoint(1)), tmp_path / "out")
    assert_same_tensors(tmp_path / "out", run.model)


def test_no_folder_is_overwritten_or_left_half_written(model, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already has content" in Command("convert", model("llama"), tmp_path).finish(2)
    bridge = AutoBridge.from_pretrained(model("llama"))
    monkeypatch.setattr(bridge, "save_hf_files", lambda draft: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        to_checkpoint(bridge, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("scaling", [tiny.LLAMA3, tiny.YARN], ids=["llama3", "yarn"])
@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_the_old_spelling_of_rope_scaling(tmp_path, scaling, key):
    new = tiny.write("llama", tmp_path / "new", **scaling)
    values = dict(scaling["rope_parameters"])
    old = {"rope_theta": values.pop("rope_theta"), "rope_scaling": {key: values.pop("rope_type")} | values}
    assert_equals_transformers(rewritten(new, tmp_path / "old", rope_parameters="absent", **old), new)


@pytest.mark.parametrize("width", [16, 32], ids=["square gate_up", "square down"])
@pytest.mark.parametrize("storage", ["one by one", "stacked", "transposed"])
def test_however_experts_are_stored(tmp_path, storage, width):
    source = tiny.write("qwen3-moe", tmp_path / "source", moe_intermediate_size=width)
    stacked = oracle.load(source).state_dict()
    forms = {"stacked": stacked, "transposed": {n: t.mT if t.dim() == 3 else t for n, t in stacked.items()}}
    folder = rewritten(source, tmp_path / "stored", lambda weights: forms.get(storage, weights))
    assert any(t.dim() == 3 for t in tensors(folder).values()) == (storage != "one by one")
    assert_equals_transformers(folder, source)
    round_trip(folder, tmp_path / "out")
    assert_same_tensors(tmp_path / "out", folder)


def test_old_and_new_prefixes_of_a_vision_model(model, tmp_path):
    new = oracle.load(model("qwen2.5-vl")).state_dict()
    old = {
        n.replace("model.language_model.", "model.").replace("model.visual.", "visual."): t
        for n, t in new.items()
    }
    for name, weights in (("old", old), ("new", new)):
        folder = rewritten(model("qwen2.5-vl"), tmp_path / name, lambda _, weights=weights: weights)
        assert_equals_transformers(folder, model("qwen2.5-vl"))


def test_block_scaled_fp8(model, tmp_path):
    quantised, exact = tensors(model("deepseek-v3")), {}
    for name, weight in tensors(model("deepseek-v3")).items():
        if "_proj" in name:
            scales = 2.0 ** -torch.randint(1, 5, [-(-size // 8) for size in weight.shape])
            spread = torch.kron(scales, torch.ones(8, 8))[: len(weight), : weight.shape[1]]
            quantised |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            exact[name] = quantised[name].float() * spread
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 8]}}
    folder = rewritten(model("deepseek-v3"), tmp_path / "fp8", lambda _: quantised, **config)
    reference = rewritten(model("deepseek-v3"), tmp_path / "exact", lambda weights: weights | exact)
    assert_equals_transformers(folder, reference)
    round_trip(folder, tmp_path / "out")
    assert_equals_transformers(tmp_path / "out", reference)

    del quantised["model.layers.1.self_attn.o_proj.weight_scale_inv"]
    with pytest.raises(UserError, match=r"layers\.1\.self_attn\.o_proj"):
        AutoBridge.from_pretrained(rewritten(folder, tmp_path / "lacking", lambda _: quantised))


def test_a_prediction_layer_is_carried_through_training_and_export(job, model, tmp_path):
    extra = {"model.layers.4.eh_proj.weight": torch.randn(32, 64).bfloat16()}
    source = rewritten(
        model("deepseek-v3"), tmp_path / "source", lambda w: w | extra, num_nextn_predict_layers=1
    )
    run, names = job.train(f"model.path={source}"), tensors(source).keys()
    shutil.rmtree(source)
    to_hugging_face(AutoBridge.from_pretrained(run.checkpoint(1)), tmp_path / "out")
    for folder in (run.model, tmp_path / "out"):
        assert tensors(folder).keys() == names
        assert_same_tensors({name: tensors(folder)[name] for name in extra}, extra)


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (
            lambda w: w | {"model.layers.0.extra.weight": torch.ones(2)},
            {},
            "no place for: model.layers.0.extra",
        ),
        (lambda w: {n: t for n, t in w.items() if n != "model.norm.weight"}, {}, "lacks.*model.norm.weight"),
        (lambda w: w, {"intermediate_size": 48}, r"the config makes it \[.*48"),
        (lambda w: w, {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (lambda w: w, {"tie_word_embeddings": True}, "differs"),
        (lambda w: w, {"architectures": ["MadeUpForCausalLM"]}, "MadeUpForCausalLM has no family"),
        (lambda w: w, {"vision_config": {}}, "vision config"),
        (
            lambda w: w,
            {"architectures": ["LlavaForConditionalGeneration"], "vision_config": {}},
            "vision-language model Llava",
        ),
        (lambda w: w, {"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_unknown_means_error(model, tmp_path, change, config, message):
    with pytest.raises(UserError, match=message):
        AutoBridge.from_pretrained(rewritten(model("llama"), tmp_path / "source", change, **config))


def test_tensors_pickle_but_a_checkpoints_metadata_runs_no_code(model, tmp_path):
    class Call:
        def __init__(self, function, *arguments):
            self.call = function, arguments

        def __reduce__(self):
            return self.call

    to_checkpoint(AutoBridge.from_pretrained(model("llama")), tmp_path / "checkpoint")
    assert pickle.loads(pickle.dumps(torch.ones(2))).tolist() == [1, 1]
    torch.save(Call(os.mkdir, str(tmp_path / "ran")), inner := io.BytesIO())
    (tmp_path / "checkpoint/.metadata").write_bytes(
        pickle.dumps(Call(torch.storage._load_from_bytes, inner.getvalue()))
    )
    with pytest.raises((RunError, pickle.UnpicklingError), match=r"disallowed|metadata is None"):
        checkpoint.load([], tmp_path / "checkpoint")
    assert not (tmp_path / "ran").exists()


def test_pickles_are_not_read(model, tmp_path):
    folder = shutil.copytree(model("llama"), tmp_path / "source")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled"):
        AutoBridge.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "sizes", "remedy"),
    [
        ("qwen3-moe", {"dp": 3, "ep": 3}, "ep can be 1, 2, 4"),
        ("llama", {"pp": 5}, "4 or less"),
        ("llama", {"dp": 2, "ep": 2}, "no experts"),
        ("deepseek-v3", {"tp": 5}, "tp can be 1, 2, 3, 4, 6, 12"),
    ],
)
def test_an_impossible_layout_says_which_would_work(model, name, sizes, remedy):
    with pytest.raises(UserError, match=remedy):
        megatron_settings(Architecture(model(name)).blueprint, Layout(**sizes), torch.float32)


def test_settings_reach_megatron(model):
    bridge = AutoBridge.from_pretrained(model("llama"))
    assert bridge.megatron_config(deterministic_mode=True).deterministic_mode
    with pytest.raises(UserError, match="Did you mean deterministic_mode"):
        bridge.megatron_config(determinstic_mode=True)


class Swapped(families.llama.Llama):
    layer = tuple(
        GateUp(m.megatron, *m.hugging_face[::-1]) if isinstance(m, GateUp) else m
        for m in families.llama.Llama.layer
    )


class WrongBase(families.llama.Llama):
    def rope(self):
        config = type(self.config)(**self.config.to_dict() | tiny.rope("default"))
        config.rope_parameters["rope_theta"] = 10_000.0
        return Rope(type(self.language_model.rotary_emb)(config))


class Forgetful(families.llama.Llama):
    layer = families.llama.Llama.layer[:-1]


@pytest.mark.parametrize(("family", "where"), [(Swapped, "layer 0, MLP"), (WrongBase, "layer 0, attention")])
def test_verify_locates_a_planted_mistake(model, monkeypatch, family, where):
    monkeypatch.setitem(FAMILIES, "LlamaForCausalLM", family)
    checks = {check.name: check for check in verify_model(str(model("llama-tied")), ONE)}
    assert checks["round trip"].passed  # the mistake is made in both directions
    assert not checks["logits"].passed and not checks["gradients"].passed
    assert where in checks["logits"].where


def test_verify_names_a_dropped_tensor(model, monkeypatch):
    monkeypatch.setitem(FAMILIES, "LlamaForCausalLM", Forgetful)
    with pytest.raises(UserError, match=r"no mapping for model\.layers\.0\.mlp\.down_proj"):
        verify_model(str(model("llama")), ONE)


@pytest.mark.slow
def test_verify_finds_a_later_layer_across_ranks_in_a_users_family(model, tmp_path):
    family = tmp_path / "family.py"
    family.write_text(
        "from archspan.bridge import families, register\n"
        "@register('Qwen2ForCausalLM')\n"
        "class WithoutWindows(families.llama.Llama): pass\n"
    )
    output = Command("verify", model("qwen2"), "--pp", 2, "--family", family, "--json").finish(1)
    assert json.loads(output)["checks"][1]["where"] == "first differs in layer 2, attention"


@pytest.mark.parametrize(
    ("file", "architecture", "name"),
    [
        ("seed_oss.py", "SeedOssForCausalLM", "SeedOssForCausalLM"),
        ("hybrid.py", "Qwen3_5ForCausalLM", "qwen3.5"),
    ],
)
def test_the_example_families_of_the_docs(job, tmp_path, monkeypatch, file, architecture, name):
    text = (Path(__file__).parents[2] / "docs/bridge.md").read_text()
    family = job.file(file, text.split(f"```python\n# {file}\n")[1].split("```")[0])
    monkeypatch.setitem(FAMILIES, architecture, None)
    source = tiny.write(name, tmp_path / "source", head_dim=16)
    oracle.assert_grpo_step(
        job.train(f"model.path={source}", f"model.families=[{family}]", *oracle.PLAIN_DESCENT), source
    )


def test_a_field_that_the_family_never_reads_is_refused_by_name(model, monkeypatch):
    monkeypatch.setitem(FAMILIES, "GraniteForCausalLM", families.llama.Llama)
    with pytest.raises(
        UserError, match=r"embedding_multiplier=2\.0.*logits_scaling=3\.0.*engine\.backend=fsdp"
    ):
        AutoBridge.from_pretrained(model("granite"))


@pytest.mark.slow
def test_the_library_under_torchrun(model, tmp_path):
    text = (Path(__file__).parents[2] / "docs/bridge.md").read_text()
    script = text.split("```python\n# example.py\n")[1].split("```")[0].replace(SMOLLM, str(model("llama")))
    (tmp_path / "example.py").write_text(script)
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node=2", "example.py"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=200, capture_output=True)
    assert_same_tensors(tmp_path / "exported", model("llama"))


@pytest.mark.parametrize("layout", [Layout(tp=2, ep=2)], ids=str)
@pytest.mark.parametrize(
    ("config", "billions"), [(QWEN3_30B_A3B, 30.5), (DEEPSEEK_V3, 671.0)], ids=["qwen3", "deepseek"]
)
@pytest.mark.slow
def test_published_configs(tmp_path, shared_ranks, config, billions, layout):
    folder = write_config(config, tmp_path)
    summary = json.loads(Command("inspect", folder, "--json").finish())
    assert (round(summary["parameters"] / 1e9, 1), summary["forward"]) == (billions, "text")
    assert summary["megatron_config"]["moe_router_topk"] == 8
    assert all(check.passed for check in verify_model(str(folder), layout, shrink=True))


@pytest.mark.parametrize("name", ["qwen2", "llama-longrope", "glm4-moe", *tiny.VISION])
def test_any_family_shrinks(model, name):
    assert all(check.passed for check in verify_model(str(model(name)), ONE, shrink=True))


def test_the_real_smollm2():
    assert_equals_transformers(locate(SMOLLM))


def measured_memory(folder, backend, layout):
    from archspan.config.engine import EngineConfig
    from archspan.config.schema import OptimConfig
    from archspan.engine.protocol import Head
    from archspan.megatron import ranks
    from archspan.workers.engines import build_engine

    def size(group):
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in group}.values())

    ranks.initialize(layout)
    engine = build_engine(
        AutoBridge.from_pretrained(folder), torch.bfloat16, EngineConfig(backend=backend), OptimConfig()
    )
    if backend == "fsdp":
        engine.forward_backward([[]], Head(), lambda batch: None)
        state = (t for own in engine.optimizer.state.values() for t in own.values())
        return size(engine.local.values()), size(own.grad for own in engine.trained.values()), size(state)
    parameters = [parameter for chunk in engine.chunks for parameter in chunk.parameters()]
    return size(parameters), size(p.main_grad for p in parameters), size(engine.optimizer.tensors())


@pytest.mark.parametrize(
    ("layout", "backend"),
    [(ONE, "megatron"), (TP2, "megatron"), (PP2, "megatron"), (EP2, "megatron"), (Layout(dp=2), "fsdp")],
    ids=str,
)
def test_the_memory_estimate_is_within_five_percent(tmp_path, shared_ranks, layout, backend):
    sizes = {
        "hidden_size": 128,
        "head_dim": 32,
        "moe_intermediate_size": 64,
        "num_hidden_layers": 3,
        "vocab_size": 2000,
        "tie_word_embeddings": True,
    }
    folder = tiny.write("qwen3-moe", tmp_path, **sizes)
    estimated = rank_memory(Architecture(folder), layout, backend, torch.bfloat16, lambda key: False)
    for own, measured in zip(
        estimated, shared_ranks.run(layout, measured_memory, folder, backend, layout), strict=True
    ):
        assert own == pytest.approx(measured, rel=0.05)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.data())
def test_flat_boxes_cover_their_range_in_order(shape, data):
    numbers = torch.arange(torch.Size(shape).numel()).view(shape)
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, numbers.numel())] * 2)))
    boxes = list(flat_boxes(tuple(shape), start, stop))
    assert [n for box, _ in boxes for n in box.of(numbers).flatten().tolist()] == list(range(start, stop))
    assert all(box.of(numbers).flatten()[0] == first for box, first in boxes)
