"""A tracker that is slow or broken costs the loop nothing."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from archspan.errors import UserError
from archspan.trainer import trackers
from archspan.trainer.tracker_process import TrackerError, TrackerLost


def config_of(name, folder="."):
    trainer = SimpleNamespace(trackers=[name], output_dir=folder, project="p")
    return SimpleNamespace(trainer=trainer, model_dump=lambda mode: {})


CONFIG = config_of("tensorboard")


@pytest.fixture
def process(monkeypatch):
    """Stands in for every tracker's process. A test replaces what it is about."""
    process = SimpleNamespace(start=lambda setup: None, close=lambda: None, end=lambda: None)
    monkeypatch.setattr(trackers, "TrackerProcess", lambda: process)
    return process


@pytest.fixture
def slow(process):
    """A tracker that takes no step until `gate` opens."""
    slow = SimpleNamespace(gate=threading.Event(), busy=threading.Event(), steps=[])

    def log(metrics, step):
        slow.busy.set()
        slow.gate.wait()
        if step == 1:
            raise TrackerError("an outage")
        slow.steps.append(step)

    process.log, process.end = log, slow.gate.set
    yield slow
    slow.gate.set()


def test_a_slow_tracker_has_a_bounded_backlog_that_is_flushed(slow, monkeypatch, capsys):
    monkeypatch.setattr(trackers, "BACKLOG", 3)
    with ExitStack() as stack:
        tracked = trackers.Trackers(CONFIG, "id", 0, stack)
        for step in range(10):
            tracked.log({"step": step})
            assert slow.busy.wait(10)
        slow.gate.set()
    assert slow.steps == [0, 2, 3]
    printed = capsys.readouterr().out
    assert printed.count("steps behind") == 1 and "did not take step 1: an outage" in printed


def test_a_stuck_tracker_does_not_hold_up_the_exit(slow, monkeypatch, capsys):
    monkeypatch.setattr(trackers, "FLUSH_S", 0.05)
    with ExitStack() as stack:
        trackers.Trackers(CONFIG, "id", 0, stack).log({"step": 0})
    assert "did not finish" in capsys.readouterr().out
    assert slow.gate.is_set()  # its process was ended


def test_a_tracker_that_cannot_start_is_refused(monkeypatch, tmp_path):
    pytest.importorskip("wandb")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "sideways")
    monkeypatch.setattr(trackers, "START_S", 120)
    with ExitStack() as stack, pytest.raises(UserError, match=r"(?s)wandb did not start: .*sideways"):
        trackers.Trackers(config_of("wandb", tmp_path), "id", 0, stack)


def test_a_tracker_that_starts_late_gets_every_step(process, monkeypatch):
    answers, steps = threading.Event(), []
    process.start = lambda setup: steps.append(answers.wait(10))
    process.log = lambda metrics, step: steps.append(step)
    monkeypatch.setattr(trackers, "START_S", 0)
    with ExitStack() as stack:
        trackers.Trackers(CONFIG, "id", 0, stack).log({"step": 2})
        answers.set()
    assert steps == [True, 2]


def test_a_resumed_run_outlasts_an_outage_at_its_start(process, monkeypatch, capsys):
    is_back, logged = threading.Event(), threading.Event()
    has_failed = threading.Event()

    def start(setup):
        if not is_back.is_set():
            has_failed.set()
            raise TrackerError("an outage")

    process.start, process.log = start, lambda metrics, step: logged.set()
    monkeypatch.setattr(trackers, "RETRY_S", 0.01)
    with ExitStack() as stack:
        trackers.Trackers(CONFIG, "id", 5, stack).log({"step": 5})
        assert has_failed.wait(10)
        is_back.set()
        assert logged.wait(10)
    assert capsys.readouterr().out.count("an outage") == 1


def test_a_tracker_whose_process_dies_starts_again_and_keeps_its_earlier_steps(process, monkeypatch):
    first_steps, logged = [], threading.Event()

    def log(metrics, step):
        if step == 6:
            raise TrackerLost("its process died")
        if step == 7:
            logged.set()

    process.start, process.log = lambda setup: first_steps.append(setup.first_step), log
    monkeypatch.setattr(trackers, "RETRY_S", 0)
    with ExitStack() as stack:
        tracked = trackers.Trackers(CONFIG, "id", 5, stack)
        for step in (5, 6, 7):
            tracked.log({"step": step})
        assert logged.wait(10)
    assert first_steps == [5, 7]


ENDS_IN_AN_OUTAGE = """
import sys, threading
from contextlib import ExitStack
from types import SimpleNamespace
from archspan.trainer import trackers

trackers.START_S = trackers.FLUSH_S = 0
config = SimpleNamespace(trainer=SimpleNamespace(trackers=sys.argv[1:], output_dir=".", project="p"))
config.model_dump = lambda mode: {}
with ExitStack() as stack:
    trackers.Trackers(config, "id", 0, stack).log({"step": 1})
    input()
# A thread that is left can abort the interpreter as it exits, though only now and then.
assert threading.active_count() == 1 and sys.argv[1] not in sys.modules
"""


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_server_that_never_answers_does_not_hold_up_the_process(name, tmp_path):
    pytest.importorskip(name)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(300)
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        env = {
            "HOME": str(tmp_path),
            "WANDB_BASE_URL": url,
            "WANDB_API_KEY": "a" * 40,
            "MLFLOW_TRACKING_URI": url,
        }
        command = [sys.executable, "-c", ENDS_IN_AN_OUTAGE, name]
        with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=tmp_path, env=os.environ | env) as process:
            try:
                with server.accept()[0]:
                    process.communicate(b"\n", timeout=60)
            finally:
                process.kill()
    assert process.returncode == 0
