"""Faults that the real servers do not produce on request, from doubles that we attach to."""

import json

import pytest
from support import read_lines

from archspan.errors import RunError, UserError
from archspan.rollout.servers.fleet import Fleet
from rollout.doubles import Double


@pytest.fixture
def attach(job):
    doubles = []

    def attach(*faults, backend="sglang", options=()):
        """Gives a double for each, and the overrides."""
        for own in faults or [{}]:
            doubles.append(Double(backend, job.model("llama"), options))
            doubles[-1].faults = own
        urls = json.dumps([double.url for double in doubles])
        return doubles, [f"rollout.backend={backend}", f"rollout.servers.urls={urls}"]

    yield attach
    for double in doubles:
        double.die()


def largest_gap(run):
    return max(run.column("rollout/logprob_gap"))


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
@pytest.mark.parametrize("has_plugin", [True, False])
def test_attached_servers_get_a_folder_only_without_the_plug_in(
    job, attach, capfd, monkeypatch, backend, has_plugin
):
    doubles, overrides = attach({}, {}, backend=backend)
    monkeypatch.setattr("archspan.rollout.servers.endpoint.HEALTH_TIMEOUT_S", 1)
    doubles[1].has_plugin = has_plugin
    doubles[0].is_paused = doubles[0].is_updating = True  # as a killed run leaves it
    assert largest_gap(job.train(*overrides, "trainer.steps=2", "optim.lr=0.01")) < 1e-5
    said = " ".join("".join(capfd.readouterr()).split())
    assert (
        "by a collective over gloo" if has_plugin else f"since {doubles[1].url} lacks Archspan's plug-in"
    ) in said
    assert not list(job.run().path.glob(".weights*"))


def test_a_failing_replicas_requests_go_elsewhere(job, attach):
    _, overrides = attach({"/generate": (500, {})}, {})
    assert len(job.train(*overrides).episodes()) == 9


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"/flush_cache": (200, {"success": False, "message": "busy"})}, "flush_cache.*busy"),
        ({"/pause_generation": (403, {})}, "answered 403"),
        ({"/generate": (500, {})}, "max_restarts is used up"),
    ],
)
def test_a_bad_reply_stops_the_run(job, attach, faults, message):
    _, overrides = attach(faults)
    with pytest.raises(RunError, match=message):
        job.train(*overrides, "trainer.max_restarts=1")


def test_a_server_with_too_little_room_for_a_row_is_refused_at_the_start(job, attach):
    _, overrides = attach(options=["--max-total-tokens=20"])
    with pytest.raises(UserError, match=r"takes 14 tokens, and episodes here reach \d+"):
        job.train(*overrides)


@pytest.mark.parametrize(
    ("mode", "setting", "needed"),
    [("raw_logprobs", "temperature=0.7", "processed"), ("processed_logprobs", "top_k=5", "raw")],
)
def test_an_attached_vllm_with_other_log_probs_is_refused(job, attach, mode, setting, needed):
    _, overrides = attach(backend="vllm", options=[f"--logprobs-mode={mode}"])
    with pytest.raises(UserError, match=f"needs --logprobs-mode {needed}_logprobs"):
        job.train(*overrides, f"rollout.{setting}")


def test_a_server_that_keeps_an_old_label(job, attach):
    _, overrides = attach({"/update_weight_version": lambda body: body["new_version"] == "2" and (200, {})})
    with pytest.raises(RunError, match="missed a weight update: it has version 1"):
        job.train(*overrides, "trainer.steps=3")
    assert job.run().checkpoint(2).exists()


def test_a_server_that_was_not_sent_an_update(job, attach, monkeypatch):
    load = Fleet.load_weights
    monkeypatch.setattr(Fleet, "load_weights", lambda fleet, version: version or load(fleet, version))
    with pytest.raises(RunError, match="missed a weight update: it has version 0"):
        job.train(*attach()[1], "trainer.steps=2", "optim.lr=1e-6")


def test_a_server_that_samples_ahead_is_probed(job, attach):
    [double], overrides = attach()
    double.on_bucket = lambda tensors: [
        (name, own * (30 if double.version == "1" else 1)) for name, own in tensors
    ]
    with pytest.raises(RunError, match=r"At step 3 .* log-probs differ"):
        job.train(*overrides, "trainer.steps=4", "rollout.max_staleness=1")
    assert [row["step"] for row in read_lines(job.run().path / "metrics.jsonl")] == [1, 2]


def test_a_server_that_is_not_installed(job):
    with pytest.raises(RunError, match=r"(?s)rollout\.servers\.python.*No module named"):
        job.train("rollout.backend=vllm")
    with pytest.raises(UserError, match="is not a program"):
        job.train("rollout.backend=vllm", "rollout.servers.python=/no/python")
