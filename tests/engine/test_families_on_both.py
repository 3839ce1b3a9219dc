"""What must hold on both engines for models that have unusual tensors, or that gained a family."""

import shutil
from unittest import mock

import pytest
import tiny
import torch
from support import assert_same_tensors, slow_unless, tensors

from archspan.bridge import AutoBridge
from archspan.bridge.convert import to_hugging_face
from archspan.bridge.family import FAMILIES
from archspan.bridge.unbridged import Unbridged
from archspan.errors import UserError
from archspan.recipes import load_rl
from archspan.workers.roles import roles_of

FSDP = "engine.backend=fsdp"


def test_a_run_from_before_its_model_had_a_family_resumes_and_exports(job, tmp_path):
    with mock.patch.dict(FAMILIES):
        del FAMILIES["Gemma3ForCausalLM"]
        whole = job.train(FSDP, "trainer.steps=2", name="whole", model="gemma3")
        job.train(FSDP, model="gemma3")
    with pytest.raises(UserError, match="trained without a family"):
        job.train("trainer.steps=2", model="gemma3")
    resumed = job.train(FSDP, "trainer.steps=2", model="gemma3")
    assert_same_tensors(resumed.model, whole.model)
    to_hugging_face(AutoBridge.from_pretrained(whole.checkpoint(2), any_family=True), tmp_path / "out", None)
    assert_same_tensors(tmp_path / "out", whole.model)

    # A rank can restart after the checkpoints that the run began with have been removed.
    actor = roles_of(load_rl(resumed.path / "config.yaml", ()))["actor"]
    shutil.rmtree(resumed.path / "checkpoints")
    assert isinstance(actor.open().architecture.family, Unbridged)


@pytest.mark.parametrize("backend", slow_unless(["megatron", "fsdp"], ["megatron"]))
def test_the_biases_of_experts_do_not_decay(job, model, backend):
    # With this epsilon, the gradient moves nothing.
    options = ("optim.lr=0.1", "optim.eps=1e30", "optim.weight_decay=1", f"engine.backend={backend}")
    before, after = tensors(model("gpt-oss")), tensors(job.train(*options, model="gpt-oss").model)
    for name, share in (("down_proj", 0.9), ("down_proj_bias", 1), ("gate_up_proj_bias", 1)):
        name = f"model.layers.0.mlp.experts.{name}"
        torch.testing.assert_close(after[name], share * before[name])


@pytest.mark.slow
def test_a_router_under_another_name_is_frozen(job, tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_dense_layers": 1}
    source = tiny.write(
        "Lfm2MoeForCausalLM", tmp_path / "source", layer_types=["full_attention"] * 4, **sizes
    )
    before, after = (
        tensors(source),
        tensors(job.train(FSDP, f"model.path={source}", "model.freeze_router=true").model),
    )
    unchanged = {
        name for name in before if torch.equal(before[name], after[name]) and name.endswith("weight")
    }
    assert unchanged == {f"model.layers.{layer}.feed_forward.gate.weight" for layer in (1, 2, 3)}
