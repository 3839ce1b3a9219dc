"""Saves in the background: training goes on, and a checkpoint is still whole or absent."""

import errno
import threading
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_same_tensors, wait_for

from archspan.bridge import AutoBridge
from archspan.bridge.convert import to_hugging_face
from archspan.checkpoint import manifest, reports, torch_dist
from archspan.config.schema import TrainerConfig
from archspan.errors import RunError
from archspan.trainer import checkpoints
from archspan.trainer.algorithm import Algorithm
from archspan.trainer.checkpoints import Checkpointer
from archspan.trainer.state import Progress
from archspan.workers.executor import RankLost


@pytest.mark.parametrize(
    "options",
    [
        (),
        ("engine.backend=fsdp",),
        ("engine.optimizer_on=host", "engine.offload=[parameters, gradients, optimizer]"),
    ],
    ids=str,
)
def test_training_goes_on_while_a_write_is_held_up(job, monkeypatch, options):
    at_2 = job.train(*options, "trainer.steps=2", name="at_2")
    run, write_chunks, present = job.run(), torch_dist.write_chunks, []

    def held_up(*arguments):
        wait_for(lambda: run.steps_logged == 3, 30)
        present.append(run.checkpoint(2).exists())
        return write_chunks(*arguments)

    monkeypatch.setattr(torch_dist, "write_chunks", held_up)
    job.train(*options, "trainer.steps=3", "trainer.save_every=2", "trainer.keep_last=2")
    assert present == [False, True]
    to_hugging_face(AutoBridge.from_pretrained(run.checkpoint(2)), job.folder / "exported")
    assert_same_tensors(job.folder / "exported", at_2.model)
    assert load_moment(run.checkpoint(2)).equal(load_moment(at_2.checkpoint(2)))


def load_moment(checkpoint):
    key = "optimizer.state.exp_avg.decoder.final_layernorm.weight"
    metadata = dcp.FileSystemReader(checkpoint / "actor").read_metadata()
    moment = torch.zeros(metadata.state_dict_metadata[key].size)
    dcp.load({key: moment}, checkpoint_id=checkpoint / "actor", no_dist=True)
    assert moment.any()
    return moment


def test_a_slow_save_is_finished_when_the_next_update_stops_the_run(job, monkeypatch):
    write_chunks, update = torch_dist.write_chunks, Algorithm.update
    monkeypatch.setattr(checkpoints, "ABANDONED_S", 0.05)
    monkeypatch.setattr(torch_dist, "write_chunks", lambda *args: time.sleep(2) or write_chunks(*args))
    monkeypatch.setattr(Algorithm, "update", lambda *args: update(*args) if args[-1] == 1 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.train("trainer.steps=3", "trainer.save_every=1")
    assert job.run().checkpoint(1).is_dir()


def test_a_failure_in_the_background_stops_the_run(job, monkeypatch):
    job.train("trainer.keep_last=1")

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch_dist, "write_chunks", full)
    with pytest.raises(RunError, match=r"could not be written.*No space left"):
        job.train("trainer.keep_last=1", "trainer.steps=20", "trainer.save_every=2")
    assert job.run().steps_logged <= 4
    assert [path.name for path in (job.run().path / "checkpoints").iterdir()] == ["step_000001"]


class Ranks:
    """Two worlds, of two ranks for the actor and one for the critic. A writer waits at its gate."""

    def __init__(self):
        self.gates = {name: threading.Event() for name in ("actor_0", "actor_1", "critic_0")}
        self.is_dead = False

    def open(self, *names):
        for name in names or self.gates:
            self.gates[name].set()

    def start_save(self, draft):
        for name in self.gates:
            reports.start_writer(draft, name, lambda name=name: self.write(draft, name))
        return list(self.gates)

    def write(self, draft, name):
        self.gates[name].wait()
        role, rank = name[:-2], int(name[-1])
        (draft / role).mkdir(exist_ok=True)
        chunk = torch_dist.Chunk("weight", (4 if role == "actor" else 2,), (2 * rank,), torch.ones(2) + rank)
        file = torch_dist.data_file(rank)
        entries, record = torch_dist.write_chunks(draft / role / file, [chunk], None if rank else {})
        return reports.Report(role, entries, {file: record})

    def ping(self):
        if self.is_dead:
            raise RankLost("Rank 1 died.")


@pytest.fixture
def ranks():
    ranks = Ranks()
    yield ranks
    ranks.open()


@pytest.fixture
def checkpointer(tmp_path, monkeypatch):
    """It has saved step 1, and keeps one checkpoint."""
    monkeypatch.setattr(checkpoints, "PING_S", 0.01)
    monkeypatch.setattr(checkpoints, "ABANDONED_S", 0.3)
    folder = SimpleNamespace(path=tmp_path, state={"damaged": [], "identity": {}})
    checkpointer = Checkpointer(folder, TrainerConfig(keep_last=1))
    (ranks := Ranks()).open()
    checkpointer.start(Progress(step=1), ranks)
    checkpointer.wait(ranks)
    return checkpointer


def listed(checkpointer):
    return [path.name for path in checkpointer.root.iterdir()]


def test_a_save_is_committed_without_the_loop_and_after_its_records(checkpointer, ranks, monkeypatch):
    read, checksum = [], manifest.checksum
    monkeypatch.setattr(manifest, "checksum", lambda path: read.append(path.suffix) or checksum(path))
    progress, records = Progress(step=2, position=6), Future()
    checkpointer.start(progress, ranks, records)
    progress.position = 9
    ranks.open()
    wait_for(lambda: list(checkpointer.root.glob(".step_000002*/archspan.json")))
    checkpointer.check()
    assert checkpointer.saved_step == 1 and not checkpointer.path(2).exists()
    records.set_result(None)
    wait_for(lambda: listed(checkpointer) == ["step_000002"])
    assert checkpointer.saved_step == 2 and ".distcp" not in read
    assert manifest.check(checkpointer.path(2))["progress"]["position"] == 6
    torch_dist.load(
        [chunk := torch_dist.Chunk("weight", (4,), (1,), torch.zeros(2))], checkpointer.path(2) / "actor"
    )
    assert chunk.data.tolist() == [1, 2]


def test_records_that_fail_drop_the_save(checkpointer, ranks):
    (records := Future()).set_exception(RunError("no records"))
    ranks.open()
    checkpointer.start(Progress(step=2), ranks, records)
    with pytest.raises(RunError, match="no records"):
        checkpointer.wait(ranks)
    assert listed(checkpointer) == ["step_000001"]


def test_a_rank_that_dies_in_a_write_is_noticed(checkpointer, ranks):
    checkpointer.start(Progress(step=2), ranks)
    ranks.open("actor_0", "critic_0")
    ranks.is_dead = True
    with pytest.raises(RankLost, match="died"):
        checkpointer.wait(ranks)
    checkpointer.abandon()
    assert listed(checkpointer) == ["step_000001"] and checkpointer.saved_step == 1


def test_a_write_that_hangs_counts_as_a_lost_rank(checkpointer, ranks):
    checkpointer.config = TrainerConfig(keep_last=1, worker_timeout_s=0.3)
    ranks.open("actor_0", "critic_0")

    def start_save(draft):
        writers = Ranks.start_save(ranks, draft)
        wait_for(lambda: reports.unfinished(draft, writers) == ["actor_1"])
        return writers

    ranks.start_save = start_save
    checkpointer.start(Progress(step=2), ranks)
    with pytest.raises(RankLost, match="still lacks actor_1"):
        checkpointer.start(Progress(step=3), ranks)
    assert listed(checkpointer) == ["step_000001"]


def test_an_abandoned_save_that_can_finish_does(checkpointer, ranks, monkeypatch):
    monkeypatch.setattr(checkpoints, "ABANDONED_S", 30)
    checkpointer.start(Progress(step=2), ranks)
    threading.Timer(0.05, ranks.open).start()
    checkpointer.abandon()
    assert listed(checkpointer) == ["step_000002"] and checkpointer.saved_step == 2


def test_a_save_that_lacks_part_of_a_tensor_is_refused(checkpointer, ranks):
    del ranks.gates["actor_1"]
    ranks.open()
    checkpointer.start(Progress(step=2), ranks)
    with pytest.raises(RunError, match="wrote 2 elements of weight, which has 4"):
        checkpointer.wait(ranks)
    assert listed(checkpointer) == ["step_000001"]
