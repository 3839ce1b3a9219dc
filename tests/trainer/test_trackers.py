"""A tracker that is slow or broken costs the loop nothing."""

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
