"""What we write and read is Megatron's format."""

import zipfile
from pathlib import Path

import pytest
import torch
from support import assert_same_tensors, tensors

from archspan.checkpoint import torch_dist
from archspan.distributed import init_distributed
from archspan.errors import RunError


def read_by_megatron(folder):
    from archspan.megatron import compat  # noqa: F401  (it adapts Megatron to a CPU)

    init_distributed()
    from megatron.core import dist_checkpointing

    state = dist_checkpointing.load_plain_tensors(str(folder))
    return {key: value for key, value in state.items() if torch.is_tensor(value)}, state["optimizer_steps"]


def test_megatron_reads_a_runs_checkpoint(job):
    run = job.train("trainer.steps=2", model="qwen3-moe")
    state, steps = read_by_megatron(run.checkpoint(2) / "actor")
    exported = tensors(run.model)
    assert steps == 2
    assert state["decoder.final_layernorm.weight"].equal(exported["model.norm.weight"])
    stack = state["decoder.layers.1.mlp.experts.experts.linear_fc2.weight"]
    for expert, weight in enumerate(stack):
        assert weight.equal(exported[f"model.layers.1.mlp.experts.{expert}.down_proj.weight"])


def test_we_read_what_megatron_wrote_as_megatron_does(tmp_path):
    zipfile.ZipFile(Path(__file__).parents[1] / "fixtures/format_1.zip").extractall(tmp_path)
    folder = tmp_path / "run/checkpoints/step_000002/actor"
    theirs, steps = read_by_megatron(folder)
    ours = {key: torch.empty_like(tensor) for key, tensor in theirs.items()}
    chunks = [torch_dist.Chunk(key, tuple(data.shape), (0,) * data.dim(), data) for key, data in ours.items()]
    assert torch_dist.load(chunks, folder) == {"optimizer_steps": steps}
    assert_same_tensors(ours, theirs)


@pytest.mark.parametrize(
    ("key", "size", "message"), [("b", 4, "no tensor b"), ("a", 5, r"is \[4\], not \[5\]")]
)
def test_another_models_tensor_is_refused(tmp_path, key, size, message):
    entries, _ = torch_dist.write_chunks(
        tmp_path / "a.distcp", [torch_dist.Chunk("a", (4,), (0,), torch.ones(4))], {}
    )
    torch_dist.write_metadata(tmp_path, entries)
    with pytest.raises(RunError, match=message):
        torch_dist.load([torch_dist.Chunk(key, (size,), (0,), torch.ones(size))], tmp_path)
