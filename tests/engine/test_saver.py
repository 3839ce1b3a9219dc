"""A GPU's snapshot, on the simulated device."""

import threading
from unittest import mock

import pytest
import torch
from simulated import Kind, on_device, record
from support import ONE

from archspan.batch.episode import Episode, Prompt
from archspan.bridge import AutoBridge
from archspan.checkpoint import reports, torch_dist
from archspan.config.engine import EngineConfig
from archspan.config.schema import OptimConfig
from archspan.engine.memory import Device, MemoryModel, Model, Workload
from archspan.engine.protocol import Head
from archspan.megatron import ranks
from archspan.workers.engines import build_engine


@pytest.fixture
def llama(model):
    return model("llama")


@pytest.mark.parametrize("backend", ["megatron", "fsdp"])
@on_device(eager=True)
def test_a_snapshot_is_pinned_reused_modelled_and_unchanged_by_updates(tmp_path, llama, backend):
    ranks.initialize(ONE)
    bridge = AutoBridge.from_pretrained(llama)
    settings = EngineConfig(backend=backend, max_tokens_per_microbatch=64)
    engine = build_engine(bridge, torch.bfloat16, settings, OptimConfig())
    workload = Workload([Model(bridge.architecture)], ONE, torch.bfloat16, 64)
    (modelled,) = MemoryModel(workload, backend, Device("cuda", 2**30)).stages(settings)
    gate, addresses = threading.Event(), []

    def held_up(*arguments, write=torch_dist.write_chunks):
        assert gate.wait(60)
        return write(*arguments)

    def weights():
        return {name: tensor.cpu() for name, tensor in engine.export_weights()}

    for draft in (tmp_path / "first", tmp_path / "second"):
        draft.mkdir()
        gate.clear()
        saved = weights()
        with mock.patch.object(torch_dist, "write_chunks", held_up):
            with record() as ledger:
                writer = engine.start_save(draft / "actor")
            episode = Episode(Prompt([5, 6, 7]), [8, 9])
            engine.forward_backward([[episode]], Head(), lambda batch: (batch["logprobs"].sum(), {}))
            engine.step(0.1)
            gate.set()
            engine.saver.thread.join()
        assert ledger.where(lambda entry: entry.kind is Kind.PINNED_COPY).nbytes == modelled.host
        assert not ledger.where(lambda entry: entry.kind is Kind.PAGEABLE_COPY).nbytes
        addresses.append([pieces[0].data_ptr() for pieces in engine.saver.pinned.values()])
        assert not weights()["model.norm.weight"].equal(saved["model.norm.weight"])
        reports.merge(draft, [writer])
        engine.load(draft / "actor")
        torch.testing.assert_close(weights(), saved, rtol=0, atol=0)
    assert addresses[0] == addresses[1]
