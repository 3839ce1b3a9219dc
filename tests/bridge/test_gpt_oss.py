"""GPT-OSS as it is published and served: MXFP4, its stacks, and whole steps."""

import json
import shutil
from unittest import mock

import oracle
import pytest
import tiny
import torch
from engine.test_gpu_jobs import STEP, assert_bfloat16_step
from hypothesis import given
from hypothesis import strategies as st
from simulated import on_device
from support import EP2, ONE, Job, assert_same_tensors, flags, slow, tensors
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from watch import on_the_tuned_path

from archspan.bridge import AutoBridge, Layout, mxfp4
from archspan.bridge.convert import to_checkpoint, to_hugging_face
from archspan.bridge.folder import Safetensors
from archspan.bridge.state_dict_adapter import find_parts
from archspan.errors import UserError
from archspan.verify import verify_model

from .test_bridge import assert_equals_transformers, rewritten, round_trip

QUANTISED = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}
STACK = "model.layers.1.mlp.experts.down_proj"


def random_bytes(shape, low=0, high=256):
    generator = torch.Generator().manual_seed(sum(shape) + low)
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=generator)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A model in MXFP4, and the same one as transformers dequantises it."""
    root = tmp_path_factory.mktemp("mxfp4")
    plain = tiny.write("gpt-oss", root / "plain", dtype=torch.bfloat16, hidden_size=64, intermediate_size=64)
    quantised, exact = tensors(plain), tensors(plain)
    for name in [name for name in exact if name.endswith("_proj")]:
        experts, inputs, outputs = quantised.pop(name).shape
        blocks = random_bytes((experts, outputs, inputs // 32, 16)).roll(len(quantised))
        scales = random_bytes(blocks.shape[:-1], 120, 124)
        quantised |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        exact[name] = convert_moe_packed_tensors(blocks, scales)
    return (
        rewritten(plain, root / "quantised", lambda _: quantised, **QUANTISED),
        rewritten(plain, root / "exact", lambda _: exact),
    )


def test_every_code_at_every_scale_is_transformers_value():
    blocks = torch.arange(256, dtype=torch.uint8).view(16, 16).repeat(1, 255, 1, 1)
    scales = torch.arange(255, dtype=torch.uint8)[None, :, None].repeat(1, 1, 16)
    found, expected = mxfp4.dequantize(blocks, scales), convert_moe_packed_tensors(blocks, scales)
    assert torch.equal(found.view(torch.int16), expected.view(torch.int16))


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 4))
def test_the_parts_of_an_interleaved_stack(experts, hidden, width):
    stack = torch.randn(experts, hidden, 2 * width)
    stored = {"m.experts.gate_up_proj": stack, "m.experts.gate_up_proj_bias": stack[:, 0]}
    parts_of = find_parts({name: tuple(t.shape) for name, t in stored.items()}, {}, hidden, interleaved=True)
    found = {part.name: part.of(stored[name]) for name, parts in parts_of.items() for part in parts}
    assert all(found[part.name].shape == part.shape for parts in parts_of.values() for part in parts)
    for expert in range(experts):
        for first, name in enumerate(("gate_proj", "up_proj")):
            assert torch.equal(found[f"m.experts.{expert}.{name}.weight"], stack[expert, :, first::2].T)
            assert torch.equal(found[f"m.experts.{expert}.{name}.bias"], stack[expert, 0, first::2])


def test_mxfp4_loads_by_expert_and_exports_as_bfloat16(published, tmp_path):
    quantised, exact = published
    with mock.patch.object(mxfp4, "dequantize", side_effect=AssertionError("a whole stack")):
        assert_equals_transformers(quantised, exact)
        round_trip(quantised, tmp_path / "out")
        to_checkpoint(AutoBridge.from_pretrained(quantised), tmp_path / "converted")
    to_hugging_face(AutoBridge.from_pretrained(tmp_path / "converted"), tmp_path / "back")
    for out in (tmp_path / "out", tmp_path / "back"):
        assert_same_tensors(out, exact)
        assert {tensor.dtype for tensor in tensors(out).values()} == {torch.bfloat16}
        config = json.loads((out / "config.json").read_text())
        assert config["dtype"] == "bfloat16" and "quantization_config" not in config


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {n: t for n, t in w.items() if n != f"{STACK}_scales"}, "needs .*down_proj_scales"),
        (lambda w: w | {f"{STACK}_scales": w[f"{STACK}_scales"][1:]}, "needs .*down_proj_scales"),
        (lambda w: {n: t for n, t in w.items() if n != f"{STACK}_blocks"}, "down_proj_scales .* is uint8"),
        (lambda w: w | {f"{STACK}_blocks": w[f"{STACK}_blocks"].flatten(2)}, "but MXFP4 is"),
        (lambda w: w | {STACK: torch.ones(2)}, "both in MXFP4 and"),
    ],
)
def test_damaged_mxfp4(published, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        Safetensors(rewritten(published[0], tmp_path / "damaged", change))


def test_servers_get_transformers_stacks(published):
    quantised, exact = published
    bridge = AutoBridge.from_pretrained(quantised)
    served = bridge.export(bridge.load_model(), bridge.served(torch.bfloat16))
    assert_same_tensors(dict(served.tensors()), exact)


@pytest.mark.parametrize("layout", [slow(ONE), slow(EP2)], ids=str)
def test_verify_reads_mxfp4(published, shared_ranks, layout):
    assert [check for check in verify_model(str(published[0]), layout) if not check.passed] == []


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (ONE, ["engine.recompute=[norm,rope,activation]"]),
        slow(ONE, ["engine.recompute=true"]),
        slow(ONE, ["engine.backend=fsdp"]),
        slow(Layout(tp=2, etp=2), ["rollout.tp=2"]),
    ],
    ids=str,
)
def test_a_step(job, model, shared_ranks, layout, options):
    run = job.train(*oracle.PLAIN_DESCENT, *flags(layout), *options, model="gpt-oss-odd")
    oracle.assert_grpo_step(run, model("gpt-oss-odd"))


@pytest.mark.slow
@on_device
def test_bfloat16_on_the_simulated_device(tmp_path):
    """Compiled, on flash, cuDNN and the grouped matmul."""

    def route_by_bias(weights):
        """A near tie that rounding tips the other way would change a gradient by far more than rounding."""
        for name, tensor in weights.items():
            if name.endswith("router.bias"):
                weights[name] = tensor.new_tensor([9, 0, 9, 9, 9, 9, 0, 9])
        return weights

    sizes = {"head_dim": 64, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    # With two experts in use, the gradient of the router's bias would be one number, and its rounding mere luck.
    sizes |= {"num_local_experts": 8, "num_experts_per_tok": 6}
    plain = tiny.write("gpt-oss", tmp_path / "plain", dtype=torch.bfloat16, swiglu_limit=7.0, **sizes)
    source = rewritten(plain, tmp_path / "source", route_by_bias)
    with on_the_tuned_path() as reports:
        run = Job(tmp_path, lambda _: source).train(*STEP, "engine.max_tokens_per_microbatch=90")
    assert_bfloat16_step(run, source)
    (report,) = reports
    assert all(map(report.ran, ("cudnn_attention_backward", "flash_attention_backward", "grouped_mm")))


@pytest.mark.slow
def test_lora_on_mxfp4_resumes_and_exports(job, published, tmp_path):
    from peft import PeftModel

    quantised, exact = published
    source = shutil.copytree(quantised, tmp_path / "source")
    options = f"model.path={source}", "model.lora.rank=2", "optim.lr=1e-2"
    whole = job.train(*options, "trainer.steps=2", name="whole")
    job.train(*options)
    run = job.train(*options, "trainer.steps=2")
    assert max(run.column("rollout/logprob_gap")) < 1e-4
    assert_same_tensors(run.model, whole.model)

    to_hugging_face(AutoBridge.from_pretrained(run.checkpoint(2)), tmp_path / "merged")
    adapted = PeftModel.from_pretrained(oracle.load(exact), run.checkpoint(2) / "actor/adapter")
    expected = adapted.merge_and_unload().state_dict()
    assert_same_tensors(tmp_path / "merged", expected, 1e-6)
    assert any(not torch.equal(tensor.float(), expected[name]) for name, tensor in tensors(exact).items())
