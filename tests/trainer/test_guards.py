"""Each guard fires on the fault that it is there for."""

import dataclasses
import math
import subprocess
import sys

import pytest
from support import steps_finished

from archspan.errors import RunError
from archspan.rollout.sampler import Sampler
from archspan.trainer.collector import Collector
from archspan.workers.group import Workers


def shift_logprobs(monkeypatch, shift, after):
    """The sampler goes wrong once `after` steps are finished."""
    step, finished = Sampler.step, steps_finished(monkeypatch)

    def shifted(sampler):
        added = shift if len(finished) >= after else 0
        return [(n, dataclasses.replace(c, logprobs=c.logprobs + added)) for n, c in step(sampler)]

    monkeypatch.setattr(Sampler, "step", shifted)


@pytest.mark.parametrize(("staleness", "shift"), [(1, -8), (2, -8), (1, math.nan), (0, math.nan)])
def test_the_log_prob_guard_holds_after_the_first_step(job, monkeypatch, staleness, shift):
    shift_logprobs(monkeypatch, shift, after=2)
    with pytest.raises(RunError, match=r"(?s)At step 3 .* log-probs differ.*archspan verify"):
        job.train("trainer.steps=5", "trainer.save_every=1", f"rollout.max_staleness={staleness}")
    assert job.run().checkpoint(2).exists() and not job.run().checkpoint(3).exists()


def test_lag_is_not_taken_for_a_fault(job):
    options = ("rollout.max_staleness=1", "trainer.max_logprob_gap=1e-3", "rollout.max_new_tokens=24")
    run = job.train("trainer.steps=3", "optim.lr=0.05", "rollout.temperature=0.7", *options)
    assert run.column("rollout/logprob_gap")[-1] > 0.1
    assert len(run.column("timing_s/probe")) == 2


@pytest.mark.parametrize(
    ("owner", "method", "staleness"),
    [
        (Collector, "load_weights", 0),
        (Workers, "refresh_sampler", 1),
        (Sampler, "load_weights", 0),
    ],
)
def test_a_sampler_that_missed_a_tiny_update(job, monkeypatch, owner, method, staleness):
    load, finished = getattr(owner, method), steps_finished(monkeypatch)

    def skipping(*args, **kwargs):
        if finished != [1]:
            load(*args, **kwargs)

    monkeypatch.setattr(owner, method, skipping)
    with pytest.raises(
        RunError, match="missed a weight update: it has version 1, and the trainer has version 2"
    ):
        job.train("trainer.steps=4", "optim.lr=1e-6", f"rollout.max_staleness={staleness}")
    assert job.run().column("step") == [1, 2] and job.run().checkpoint(2).exists()


LIBRARY_USE = """
import logging, warnings
import archspan.bridge
from archspan.megatron import ranks

ranks.initialize(archspan.bridge.Layout())
for name in ("megatron.core", "torch.utils.cpp_extension"):
    warnings.warn_explicit(f"warned by {name}", UserWarning, "file.py", 1, module=name)
    logging.getLogger(name).warning(f"logged by {name}")
"""


def test_the_bridge_as_a_library_hides_no_warning():
    shown = subprocess.run(
        [sys.executable, "-c", LIBRARY_USE], capture_output=True, text=True, check=True
    ).stderr
    for name in ("megatron.core", "torch.utils.cpp_extension"):
        assert f"warned by {name}" in shown and f"logged by {name}" in shown
