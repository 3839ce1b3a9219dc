"""FSDP's shards and optimizer state leave the device, and come back as they were."""

import shutil
from collections import Counter
from unittest import mock

import pytest
from simulated import Kind, on_device, record
from support import DP2, ONE, Job, assert_same_tensors, flags, slow
from weights.test_transports import assert_current, shared_gpu_job

from archspan.bridge.architecture import Architecture
from archspan.engine.streams import CopyStream
from archspan.workers.worker import Worker
from engine.test_memory import late_copies  # noqa: F401

FSDP = "engine.backend=fsdp"
OFFLOAD = "engine.offload=[parameters, gradients, optimizer]"


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (ONE, ["algorithm.advantage=gae"]),
        slow(ONE, ["model.lora.rank=2", "model.dtype=bfloat16"]),
        slow(DP2, ["algorithm.kl_coef=0.1"]),
    ],
    ids=str,
)
@pytest.mark.usefixtures("late_copies", "shared_ranks")
def test_offload_changes_no_weight_and_no_checkpoint(job, layout, options):
    options = (FSDP, *flags(layout), *options, "trainer.steps=2", "trainer.save_every=1")
    plain, offloaded = job.train(*options, name="plain"), job.train(*options, OFFLOAD)
    assert_same_tensors(offloaded.model, plain.model)
    for later in (offloaded.checkpoint(2), offloaded.model):
        shutil.rmtree(later)
    assert_same_tensors(job.train(*options, OFFLOAD).model, plain.model)


@pytest.mark.slow
@on_device(eager=True)
def test_offload_moves_state_once_a_step_through_pinned_memory(tmp_path, model):
    job, moved, real_start = Job(tmp_path, model), [Counter()], CopyStream.start

    def counted(stream, copies):
        copies = list(copies)
        for target, _ in copies:
            moved[-1]["up" if target.is_cuda else "down"] += target.nbytes
        with record() as ledger:
            real_start(stream, copies)
        assert {entry.kind for entry in ledger.entries} <= {Kind.PINNED_COPY}  # so no sync either

    def start_sampling(worker, real=Worker._prepare_to_sample):
        real(worker)
        for engine in worker.engines.values():
            assert not any(own.to_local().untyped_storage().nbytes() for own in engine.model.parameters())
        moved.append(Counter())

    options = (FSDP, "algorithm.kl_coef=0.1", "trainer.updates_per_step=3", "trainer.steps=2")
    plain = job.train(*options, name="plain")
    with (
        mock.patch.object(CopyStream, "start", counted),
        mock.patch.object(Worker, "_prepare_to_sample", start_sampling),
    ):
        assert_same_tensors(job.train(*options, OFFLOAD).model, plain.model)
    # The actor has its weights and two moments. The reference's weights only ever come up.
    weights = 4 * Architecture(model("llama")).parameters
    first, *_ = (counts for counts in moved[1:] if counts)
    assert first == pytest.approx({"up": 4 * weights, "down": 3 * weights}, rel=0.02)


@pytest.mark.slow
@on_device(eager=True)
def test_fsdp_leaves_a_gpu_that_it_shares_with_a_server(tmp_path, model):
    run, _, held = shared_gpu_job(tmp_path, model, "vllm", [FSDP])
    assert_current(run)
    weights = 4 * Architecture(model("llama")).parameters
    assert len(held) > 4
    for (_, at_weights), (_, at_cache) in zip(held[2::2], held[3::2], strict=True):
        assert 0.9 * weights < at_weights - at_cache < 1.5 * weights  # they alone stay, and then go
