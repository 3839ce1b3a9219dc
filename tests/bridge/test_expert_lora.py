"""Adapters on routed experts, against PEFT's."""

import json
import shutil

import oracle
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import CP2, DP2, EP2, ONE, PP2, assert_same_tensors, flags, slow

from archspan.bridge import AutoBridge
from archspan.bridge.convert import to_hugging_face
from archspan.bridge.lora import Lora
from archspan.bridge.peft_format import read_adapter, save_adapter
from archspan.config.layout import Layout
from archspan.errors import UserError
from archspan.rollout.sampler.layers.gpt_oss import ClampedExperts
from archspan.rollout.sampler.layers.mlp import Experts
from archspan.rollout.sampler.parallel import TensorParallel
from archspan.rollout.sampler.projection import Builder
from archspan.rollout.sampler.weights import Weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
OUTPUT = r"model\.(language_model\.)?layers\.\d+\.self_attn\.o_proj"
FSDP, RECOMPUTE = "engine.backend=fsdp", "engine.recompute=true"


def write_adapter(base, folder, **settings):
    """Both factors are random, so that a first step's gradient reaches both."""
    torch.manual_seed(0)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": OUTPUT, "target_parameters": BOTH} | settings
    config = peft.LoraConfig(init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(oracle.load(base), config)
    adapted.save_pretrained(folder)
    return adapted.eval()


def load_adapter(base, folder):
    return peft.PeftModel.from_pretrained(oracle.load(base), folder)


def assert_same_model(found, expected):
    episode = {"prompt_ids": [5, 9, 14, 7], "response_ids": list(range(10, 30))}
    torch.testing.assert_close(
        oracle.all_logprobs(found, episode), oracle.all_logprobs(expected, episode), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("name", "layout", "overrides"),
    [
        ("qwen3-moe", ONE, []),
        ("mixtral", ONE, [FSDP]),
        slow("qwen3-moe", EP2, [RECOMPUTE]),
        slow("qwen2-moe", Layout(tp=2, etp=2), []),
        slow("mixtral", Layout(dp=2, etp=2), [RECOMPUTE]),
        slow("qwen3-moe", Layout(tp=2, etp=1), []),
        slow("deepseek-v3", Layout(tp=2, ep=2, etp=1), []),
        slow("glm4-moe", PP2, []),
        slow("qwen3-moe", CP2, []),
        slow("qwen3-vl-moe", DP2, []),
        slow("qwen3-moe", DP2, [FSDP, RECOMPUTE]),
        slow("gpt-oss", ONE, []),
        slow("gpt-oss", ONE, [FSDP]),
        slow("gpt-oss-odd", Layout(tp=2, etp=2), []),
        slow("gemma4-moe", ONE, []),
        slow("gemma4-moe", ONE, [FSDP]),
        slow("qwen3.5-moe", ONE, []),
        slow("olmoe", ONE, [FSDP]),
    ],
    ids=str,
)
def test_a_step_from_pefts_adapter_has_pefts_gradients(
    job, model, shared_ranks, tmp_path, name, layout, overrides
):
    adapted = write_adapter(model(name), tmp_path / "peft")
    run = job.train(f"model.path={tmp_path / 'peft'}", *oracle.PLAIN_DESCENT, *flags(layout), *overrides)
    episodes = run.episodes()
    for episode in episodes:
        for recorded in filter(None, (episode["logprobs"], episode["rollout_logprobs"])):
            expected = oracle.logprobs(adapted, episode)
            torch.testing.assert_close(torch.tensor(recorded), expected, atol=1e-4, rtol=0)
    oracle.policy_loss(episodes)(adapted).backward()

    final = load_adapter(model(name), run.path / "adapter")
    after = dict(final.named_parameters())
    factors = {key: factor for key, factor in adapted.named_parameters() if factor.requires_grad}
    assert any(".experts.base_layer.lora_A." in key for key in factors)
    for key, before in factors.items():
        assert before.grad.abs().max() > 1e-5, key
        assert (before - after[key] - before.grad).abs().max() < 1e-6 + 2e-4 * before.grad.abs().max(), key
    norm = torch.nn.utils.get_total_norm([factor.grad for factor in factors.values()])
    assert run.column("actor/grad_norm")[0] == pytest.approx(norm.item(), rel=1e-4)

    assert_same_model(oracle.load(run.model), final)
    to_hugging_face(AutoBridge.from_pretrained(run.checkpoint(1), any_family=True), tmp_path / "merged")
    assert_same_tensors(tmp_path / "merged", run.model, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([FSDP], []),
        (flags(EP2), flags(Layout(tp=2, etp=2))),
        (flags(Layout(dp=2, etp=2)), [*flags(DP2), FSDP]),
    ],
    ids=["fsdp to megatron", "ep to etp", "etp to fsdp"],
)
def test_new_adapters_resume_on_another_layout(job, model, shared_ranks, tmp_path, before, after):
    """The reference is the model with its adapters off."""
    options = ("model.lora.rank=2", "model.lora.targets=[experts, q_proj]", "algorithm.kl_coef=0.1")
    options += ("algorithm.kl_estimator=k2", "optim.lr=0.05", "optim.eps=1e-3")
    whole = job.train(*options, "trainer.steps=3", model="qwen3-moe", name="whole")
    second = job.train(*options, *before, "trainer.steps=2", model="qwen3-moe")
    shutil.copytree(second.path / "adapter", tmp_path / "second")
    run = job.train(*options, *after, "trainer.steps=3", model="qwen3-moe")
    assert_same_tensors(run.path / "adapter", whole.path / "adapter", 1e-4)

    base, before_last = oracle.load(model("qwen3-moe")), load_adapter(model("qwen3-moe"), tmp_path / "second")
    gaps = [oracle.logprobs(before_last, e) - oracle.logprobs(base, e) for e in run.episodes(3)]
    divergence = (torch.cat(gaps).square() / 2).mean().item()
    assert divergence > 1e-5
    assert run.column("actor/kl")[2] == pytest.approx(divergence, rel=1e-3)


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
def test_the_sampler_keeps_adapters_apart_on_each_of_its_ranks(model, tmp_path, name):
    wrapped = write_adapter(model(name), tmp_path).base_model.model.model.layers[1].mlp.experts
    architecture = AutoBridge.from_pretrained(tmp_path, lora=Lora(3, 5, targets=())).architecture
    module = architecture.skeleton.model.layers[1].mlp.experts
    names = {parameter: key for key, parameter in architecture.skeleton.named_parameters()}
    tensors = oracle.load(model(name)).state_dict() | read_adapter(tmp_path).tensors
    hidden = torch.randn(40, architecture.text_config.hidden_size)
    routing, choices = torch.rand(40, len(module.down_proj)).topk(2)

    total = torch.zeros_like(hidden)
    for rank in range(2):
        weights = Weights(hidden.device)
        builder = Builder(weights, names, TensorParallel(rank, 2), architecture.lora, architecture.adapted)
        experts = (ClampedExperts if name == "gpt-oss" else Experts)(builder, module)
        weights.load((key, tensors[key]) for key in weights.wanted)
        total += experts(hidden, choices, routing)
    torch.testing.assert_close(total, wrapped(hidden, choices, routing), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("overrides", [[], slow([FSDP])], ids=str)
def test_a_bfloat16_run_applies_each_adapter_once(job, model, tmp_path, overrides):
    """Its sampler is sent the factors. The errors are set against what the adapter changes."""
    adapted, base = write_adapter(model("qwen3-moe"), tmp_path / "peft"), oracle.load(model("qwen3-moe"))
    episodes = job.train(f"model.path={tmp_path / 'peft'}", "model.dtype=bfloat16", *overrides).episodes()
    episodes = [episode for episode in episodes if episode["logprobs"]]
    expected, without = (torch.cat([oracle.logprobs(own, e) for e in episodes]) for own in (adapted, base))
    for column in ("logprobs", "rollout_logprobs"):
        found = torch.cat([torch.tensor(episode[column]) for episode in episodes])
        assert (found - expected).abs().median() < 0.1 * (without - expected).abs().median(), column


def adapted_shapes(folder, targets):
    return AutoBridge.from_pretrained(folder, lora=Lora(2, targets=targets)).architecture.factor_shapes


def test_experts_get_adapters_only_by_their_own_name(model):
    for targets in (None, ("gate_proj", "up_proj", "down_proj")):
        assert not any(".experts." in name for name in adapted_shapes(model("qwen2-moe"), targets))
    for target, stacks in (("experts", BOTH), ("experts.down_proj", BOTH[1:])):
        names = adapted_shapes(model("qwen2-moe"), (target,))
        assert {name.partition(".mlp.")[2].partition(".lora_")[0] for name in names} == set(stacks)
    with pytest.raises(UserError, match="no experts here"):
        adapted_shapes(model("llama"), ("experts",))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_parameters": BOTH[:1], "target_modules": []},
        {"target_parameters": ["layers.1.mlp.experts.down_proj"]},
        {"use_rslora": True, "rank_pattern": {"down_proj": 2}, "alpha_pattern": {"gate_up_proj": 11}},
        {"target_parameters": None, "target_modules": ["gate_proj", "up_proj", "down_proj"]},
    ],
    ids=["gate_up alone", "one down", "uneven", "older targets"],
)
def test_pefts_variants_merge_as_in_peft(model, tmp_path, settings):
    adapted = write_adapter(model("qwen3-moe"), tmp_path, **settings)
    assert_same_model(merged(model("qwen3-moe"), tmp_path), adapted)


def merged(base, folder):
    architecture = AutoBridge.from_pretrained(folder).architecture
    model = oracle.load(base)
    tensors = model.state_dict()
    for name, parts in architecture.find_parts({name: tuple(t.shape) for name, t in tensors.items()}).items():
        architecture.source_adapter.merge_(parts, tensors[name])
    return model


def write_older_adapter(base, folder, block, projections):
    """As PEFT wrote them when each expert had linear layers."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, weight in load_file(base / "model.safetensors").items():
        if f".{block}.experts." in name and name.split(".")[-2] in projections:
            stem = "base_model.model." + name.removesuffix("weight")
            tensors[f"{stem}lora_A.weight"] = torch.randn(2, weight.shape[1], generator=generator) / 4
            tensors[f"{stem}lora_B.weight"] = torch.randn(len(weight), 2, generator=generator) / 4
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": projections}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))


@pytest.mark.parametrize(
    ("name", "block", "projections"),
    [
        ("qwen3-moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
        ("mixtral", "block_sparse_moe", ["w1", "w2", "w3"]),
    ],
)
def test_an_older_adapter_converts_as_in_peft(model, tmp_path, name, block, projections):
    write_older_adapter(model(name), tmp_path, block, projections)
    assert_same_model(merged(model(name), tmp_path), load_adapter(model(name), tmp_path))


def test_one_stack_alone_is_written_as_peft_names_it(model, tmp_path):
    adapted = write_adapter(
        model("qwen3-moe"), tmp_path / "peft", target_modules=[], target_parameters=BOTH[:1]
    )
    save_adapter(read_adapter(tmp_path / "peft"), tmp_path, str(model("qwen3-moe")), None)
    assert_same_model(load_adapter(model("qwen3-moe"), tmp_path), adapted)


def test_what_cannot_be_right_is_refused(model, tmp_path):
    write_older_adapter(model("qwen3-moe"), tmp_path, "mlp", ["gate_proj"])
    with pytest.raises(UserError, match="gate_proj and up_proj"):
        AutoBridge.from_pretrained(tmp_path)
    write_adapter(model("qwen3-moe"), tmp_path, target_parameters=["mlp.gate.weight"])
    with pytest.raises(UserError, match=r"mlp\.gate\.weight"):
        AutoBridge.from_pretrained(tmp_path)
