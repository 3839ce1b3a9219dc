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

CONFIG = SimpleNamespace(trainer=SimpleNamespace(trackers=["tensorboard"]))


@pytest.fixture
def slow(monkeypatch):
    """A tracker that takes no step until `gate` opens, and notes the threads that call it."""
    slow = SimpleNamespace(gate=threading.Event(), busy=threading.Event(), steps=[], threads=[])

    def log(metrics, step):
        slow.busy.set()
        slow.gate.wait()
        slow.threads.append(threading.get_ident())
        if step == 1:
            raise ConnectionError("an outage")
        slow.steps.append(step)

    def start(config, run_id, first_step, stack):
        slow.threads.append(threading.get_ident())
        stack.callback(lambda: slow.threads.append(threading.get_ident()))
        return log

    monkeypatch.setitem(trackers.TRACKERS, "tensorboard", start)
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
    assert len(slow.threads) == 6 and len(set(slow.threads)) == 1  # started, fed and closed by one thread
    printed = capsys.readouterr().out
    assert printed.count("steps behind") == 1 and "did not take step 1: an outage" in printed


def test_a_stuck_tracker_does_not_hold_up_the_exit(slow, monkeypatch, capsys):
    monkeypatch.setattr(trackers, "FLUSH_S", 0.05)
    with ExitStack() as stack:
        trackers.Trackers(CONFIG, "id", 0, stack).log({"step": 0})
    assert "did not finish" in capsys.readouterr().out


def test_a_tracker_that_cannot_start_is_refused(monkeypatch):
    monkeypatch.setitem(trackers.TRACKERS, "tensorboard", lambda *_: 1 / 0)
    with ExitStack() as stack, pytest.raises(UserError, match="did not start: division"):
        trackers.Trackers(CONFIG, "id", 0, stack)


def test_a_tracker_that_starts_late_gets_every_step(monkeypatch):
    answers, steps = threading.Event(), []

    def start(*_):
        assert answers.wait(10), "the run waited for it"
        return lambda metrics, step: steps.append(step)

    monkeypatch.setitem(trackers.TRACKERS, "tensorboard", start)
    monkeypatch.setattr(trackers, "START_S", 0)
    with ExitStack() as stack:
        trackers.Trackers(CONFIG, "id", 0, stack).log({"step": 1})
        answers.set()
    assert steps == [1]


def test_a_resumed_run_outlasts_an_outage_at_its_start(monkeypatch, capsys):
    is_back, logged = threading.Event(), threading.Event()
    has_failed = threading.Event()

    def start(*_):
        if not is_back.is_set():
            has_failed.set()
            raise ConnectionError("an outage")
        return lambda metrics, step: logged.set()

    monkeypatch.setitem(trackers.TRACKERS, "tensorboard", start)
    monkeypatch.setattr(trackers, "RETRY_S", 0.01)
    with ExitStack() as stack:
        trackers.Trackers(CONFIG, "id", 5, stack).log({"step": 5})
        assert has_failed.wait(10)
        is_back.set()
        assert logged.wait(10)
    assert capsys.readouterr().out.count("an outage") == 1


ENDS_IN_AN_OUTAGE = """
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from archspan.trainer import trackers

trackers.START_S = trackers.FLUSH_S = 0
config = SimpleNamespace(trainer=SimpleNamespace(trackers=sys.argv[1:], output_dir=".", project="p"))
config.model_dump = lambda mode: {}
with ExitStack() as stack:
    trackers.Trackers(config, "id", 0, stack).log({"step": 1})
    input()
"""


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_server_that_never_answers_does_not_hold_up_the_process(name, tmp_path):
    pytest.importorskip(name)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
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
