"""What many tests share: ranks, a small run, and the command."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

import archspan
from archspan.batch.handles import Fetcher
from archspan.config.layout import Layout
from archspan.config.schema import ClusterConfig
from archspan.trainer.state import TrainState
from archspan.workers import launcher, rollout_hosts
from archspan.workers.executor import Ranks
from archspan.workers.passes import Pass
from archspan.workers.ray_executor import RayExecutor
from archspan.workers.ray_session import RaySession
from archspan.workers.rollout_hosts import start_actor

ONE = Layout()
TP2, PP2, DP2, CP2 = Layout(tp=2), Layout(pp=2), Layout(dp=2), Layout(cp=2)
EP2 = Layout(dp=2, ep=2)
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
REWARD = """
import zlib

def compute_score(solution_str, ground_truth):
    return 0.1 if ground_truth == "flat" else zlib.crc32(solution_str.encode()) % 100 / 100
"""


def flags(layout):
    return [f"parallel.{name}={size}" for name, size in vars(layout).items()]


def slow(*values):
    """A test's parameters that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_unless(values, quick):
    return [value if value in quick else slow(value) for value in values]


def in_turn(rows, columns):
    """Every pair. `make test` runs each row with one column, and takes the columns in turn."""
    return [
        (row, column) if j == i % len(columns) else slow(row, column)
        for i, row in enumerate(rows)
        for j, column in enumerate(columns)
    ]


class TinyModels:
    """Writes each tiny model on first use. It can be pickled, and so passed to the simulated device's process."""

    def __init__(self, root):
        self.root = root

    def __call__(self, name):
        import tiny

        folder = self.root / name
        if not folder.exists():
            tiny.write(name, folder)
        return folder


def _apply(_, function, *arguments):
    return function(*arguments)


class _BorrowedSession:
    def __init__(self, pool):
        self.pool = pool

    def __getattr__(self, name):
        return getattr(self.pool.session, name)

    def close(self):
        self.pool.take_back()


class RankPool:
    """Keeps a Ray session, the actor's ranks and rollout workers from one job to the next. Other roles' ranks end with their job."""

    def __init__(self):
        self.session = self.devices = self.ranks = None
        self.others, self.idle_workers, self.lent_workers = [], [], []

    @contextmanager
    def lending(self):
        """Every Launcher in this context takes from the pool."""
        with (
            mock.patch.object(launcher, "RaySession", self._lend_session),
            mock.patch.object(launcher, "RayExecutor", self._lend_ranks),
            mock.patch.object(rollout_hosts, "start_actor", self._lend_worker),
        ):
            yield self

    def _lend_session(self, cluster, devices):
        if self.devices != devices:
            self.close()
            self.session, self.devices = RaySession(ClusterConfig(), devices), devices
        return _BorrowedSession(self)

    def _lend_ranks(self, session, layout, timeout_s, name, beside):
        if name:
            self.others.append(RayExecutor(self.session, layout, 120, name, beside))
            return self.others[-1]
        if self.ranks and self.ranks.size != layout.ranks:
            _end(self.ranks)
            self.ranks = None
        self.ranks = self.ranks or RayExecutor(self.session, Layout(dp=layout.ranks), 120)
        return self.ranks

    def _lend_worker(self):
        self.lent_workers.append(self.idle_workers.pop() if self.idle_workers else start_actor())
        return self.lent_workers[-1]

    def take_back(self):
        while self.lent_workers:
            worker = self.lent_workers.pop()
            if worker.close.remote().future().exception(30) is None:
                self.idle_workers.append(worker)
        while self.others:
            _end(self.others.pop())
        if self.ranks is None or self.ranks.broken:
            self.close()

    def run(self, layout, function, *arguments):
        """Call a function on every rank, and give their results."""
        with self.lending(), launcher.Launcher(ClusterConfig(), 120, layout.ranks) as started:
            return Ranks(started.start(layout), object).call(_apply, function, *arguments)

    def close(self):
        if self.session:
            self.session.close()
        self.__init__()


def _end(executor):
    import ray

    for actor in executor.actors:
        ray.kill(actor)
    if executor.reservation:
        ray.util.remove_placement_group(executor.reservation)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tensors(folder):
    return {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}


def assert_same_tensors(first, second, atol=0.0):
    first, second = (side if isinstance(side, dict) else tensors(side) for side in (first, second))
    assert first
    torch.testing.assert_close(first, second, atol=atol, rtol=0)


def steps_finished(monkeypatch):
    """A list that grows as runs in this process finish steps. Their records follow in the background."""
    steps, finish = [], TrainState.finish_step
    monkeypatch.setattr(
        TrainState, "finish_step", lambda state, step: steps.append(step) or finish(state, step)
    )
    return steps


def played(conversation):
    """Its episode's arrays, and what else is known of it."""
    return SimpleNamespace(
        **vars(conversation.episode()),
        turns=conversation.turns,
        finish_reason=conversation.finish_reason,
        response=conversation.response_text(),
        transcript=conversation.transcript(),
    )


def outputs_of(workers, role, handles, head):
    """The head's output for each episode, fetched from where the ranks keep it."""
    workers.forward(role, handles, Pass(head, keep_as="output"))
    return [torch.tensor(Fetcher()(handle).per_token["output"]) for handle in handles]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.005)
    return result


class Run:
    def __init__(self, path):
        self.path, self.model = Path(path), Path(path) / "model"

    @property
    def metrics(self):
        return read_lines(self.path / "metrics.jsonl")

    def column(self, key):
        return [row[key] for row in self.metrics if key in row]

    def episodes(self, step=1):
        return read_lines(self.path / f"rollouts/step_{step:06d}.jsonl")

    def checkpoint(self, step):
        return self.path / f"checkpoints/step_{step:06d}"

    @property
    def steps_logged(self):
        path = self.path / "metrics.jsonl"
        return path.read_text().count("\n") if path.exists() else 0


class Job:
    """A tiny RL config in a folder, to be changed by overrides."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.rows([{"prompt": f"count {n} " + "x" * (n % 5), "answer": str(n)} for n in range(10)])
        self.reward(REWARD)
        self.config = folder / "job.yaml"
        self.values = {
            "model": {"path": str(model("llama")), "dtype": "float32"},
            "data": {"train": str(folder / "rows.jsonl")},
            "reward": {"function": str(folder / "reward.py"), "workers": 1},
            "rollout": {"samples_per_prompt": 3, "max_new_tokens": 7},
            "optim": {"lr": 1e-3},
            "trainer": {"steps": 1, "prompts_per_step": 3},
        }
        self.config.write_text(yaml.dump(self.values))

    def rows(self, rows):
        return write_lines(self.folder / "rows.jsonl", rows)

    def reward(self, source):
        return self.file("reward.py", source)

    def file(self, name, text):
        (self.folder / name).write_text(text)
        return self.folder / name

    def run(self, name="run"):
        return Run(self.folder / name)

    def arguments(self, overrides, name, model):
        chosen = [f"model.path={self.model(model)}"] if model else []
        return [f"trainer.output_dir={self.folder / name}", *chosen, *overrides]

    def train(self, *overrides, name="run", model=None):
        archspan.train(self.config, *self.arguments(overrides, name, model))
        return self.run(name)

    def sft(self, *overrides, name="run", model=None):
        values = {key: value for key, value in self.values.items() if key not in ("reward", "rollout")}
        archspan.sft(values, *self.arguments(overrides, name, model))
        return self.run(name)

    def start(self, *overrides, name="run", model=None, **options):
        return Command("train", self.config, *self.arguments(overrides, name, model), **options)


class Command:
    """`archspan` in a process of its own. Whatever it starts inherits a mark, by which it can be found."""

    def __init__(self, *arguments, env=(), prefix=(), **options):
        self.mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "archspan", *map(str, arguments)],
            env=os.environ | {"TEST_MARK": self.mark} | dict(env),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def finish(self, status=0, seconds=300):
        try:
            output, _ = self.process.communicate(timeout=seconds)
        finally:
            self.process.kill()
        assert self.process.returncode == status, output
        wait_for(lambda: not self.processes(), 20)
        return output

    def processes(self):
        if self.process.poll() is None:
            self.seen = {
                *getattr(self, "seen", ()),
                *psutil.Process(self.process.pid).children(recursive=True),
            }
        marked = (
            p
            for p in psutil.process_iter(["environ"])
            if (p.info["environ"] or {}).get("TEST_MARK") == self.mark
        )
        return [p for p in {*marked, *getattr(self, "seen", ())} if _is_alive(p)]

    def ranks(self):
        return sorted((p for p in self.processes() if p.name().startswith("ray::Rank")), key=lambda p: p.pid)


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
