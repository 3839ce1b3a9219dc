"""Findings on the ranks of jobs too large to run, from timelines that the trainer's own code writes."""

import pytest

from archspan.config.layout import Layout
from archspan.trainer import run_folder
from archspan.trainer.run_files import timeline_path, timeline_steps

from .folders import GPUS, healthy, step_timeline, write_run, write_timelines
from .test_findings import diagnose

LAYOUT = Layout(dp=4, tp=2, pp=2)  # replica 1 has ranks 2, 3, 10 and 11
REPLICA = (2, 3, 10, 11)


def diagnosed(tmp_path, **fault):
    """The fault begins at step 40."""
    folder = write_run(tmp_path / "run", healthy(), machine=GPUS)
    write_timelines(
        folder, {step: step_timeline(LAYOUT, step, **fault if step >= 40 else {}) for step in range(1, 61)}
    )
    return [(finding.what, finding.step) for finding in diagnose(folder)]


def each(ranks, factor):
    return dict.fromkeys(ranks, factor)


@pytest.mark.parametrize(
    ("fault", "what"),
    [
        # Its tensor-parallel peer waits for it inside the passes.
        ({"matmul": {3: 1.6}, "passes": each([2, 3], 1.6)}, "A slow device: rank 3"),
        # With FSDP all do.
        ({"matmul": {3: 1.6}, "passes": each(range(16), 1.6)}, "A slow device: rank 3"),
        ({"passes": each([2, 3], 1.6)}, "A slow rank: rank 2, rank 3"),
        ({"passes": each(REPLICA, 2), "work": each(REPLICA, 2)}, "The actor's replicas get unequal work"),
        ({"passes": each(range(8, 16), 2.5)}, "A heavy pipeline stage: the actor's stage 1"),
        ({"sampling": each(range(1, 16), 0.01)}, "GPUs wait for the last samplers to finish"),
    ],
)
def test_what_holds_the_ranks_up_is_told_apart(tmp_path, fault, what):
    assert diagnosed(tmp_path, **fault) == [(what, 40)]


@pytest.mark.parametrize(
    "fault",
    [
        {},
        {"work": each(REPLICA, 0.6)},  # with FSDP, its passes take as long as the others'
        {"passes": each(range(8, 16), 1.3)},  # the head
    ],
)
def test_sound_ranks_are_not_named(tmp_path, fault):
    assert diagnosed(tmp_path, **fault) == []


def test_a_step_of_256_ranks_takes_a_few_kilobytes_and_a_cut_file_is_passed_over(tmp_path):
    folder = write_run(tmp_path / "run", healthy(12), machine=GPUS)
    write_timelines(
        folder, {step: step_timeline(Layout(dp=256), step, matmul={200: 2}) for step in range(1, 13)}
    )
    last = timeline_path(folder, 12)
    assert last.stat().st_size < 8000
    last.write_bytes(last.read_bytes()[:100])
    assert [finding.what for finding in diagnose(folder)] == ["A slow device: rank 200"]


def test_a_long_run_keeps_evenly_spaced_timelines_and_the_latest(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "THIN_EVERY", 32)
    folder = write_run(tmp_path / "run", healthy(12))
    write_timelines(folder, dict.fromkeys(range(1, 259), step_timeline(Layout(), 1)))
    assert timeline_steps(folder) == [*range(16, 241, 16), *range(241, 259)]
