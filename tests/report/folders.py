"""Run folders written by hand, as a run would write them."""

import json
import random
from contextlib import closing

import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from archspan.rollout.busy import Interval, duration
from archspan.rollout.worker import WorkerTimes
from archspan.trainer.run_folder import RunFolder
from archspan.trainer.timeline import RolloutTimes, timeline
from archspan.workers.group import RankStep
from archspan.workers.stopwatch import RankTimes

TOKENIZER = Tokenizer(
    models.BPE({char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
)
TOKENIZER.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
TOKENIZER.decoder = decoders.ByteLevel()
CPU = {"device": "cpu, 24 GiB", "layout": "one rank"}
GPUS = {"device": "NVIDIA H100, 80 GiB", "layout": "dp=8"}


def episode(*turns, row=0, **fields):
    """The turns are the model's and a tool's by turns."""
    parts = [TOKENIZER.encode(turn).ids for turn in turns]
    ids = [token for part in parts for token in part]
    return {
        "row": row,
        "group": row,
        "data_source": "sums",
        "prompt": f"question {row}",
        "response_ids": ids,
        "response_mask": [1 - index % 2 for index, part in enumerate(parts) for _ in part],
        "response": "".join(turns),
        "rollout_logprobs": [-1.25] * len(ids),
        "logprobs": [-1.5] * len(ids),
        "finish_reason": "stop",
        "reward": 1.0,
        "advantage": 0.5,
    } | fields


def healthy(steps=60, seed=0):
    """A noisy run whose reward goes from 0.2 to 0.7."""
    rng, rows = random.Random(seed), [{"step": 0, "val/reward/mean": 0.2, "val/count": 256}]
    for step in range(1, steps + 1):
        reward = 0.2 + 0.5 * step / steps
        usual = {
            "reward/equal_groups": 0.3,
            "response/cut_off": 0.1,
            "response/length/mean": 100,
            "rollout/entropy": 1.0,
            "rollout/logprob_gap": 0.02,
            "actor/grad_norm": 1.0,
            "perf/tflop": 10,
            "perf/trainer_idle": 0.3,
            "perf/sampler_idle": 0.3,
            "timing_s/sample": 3,
            "timing_s/reward": 0.5,
            "timing_s/update": 5,
        }
        row = {"step": step} | {key: value * rng.uniform(0.8, 1.2) for key, value in usual.items()}
        row |= {"reward/mean": rng.gauss(reward, 0.05), "reward/min": 0, "reward/max": 1, "timing_s/step": 12}
        if step % 10 == 0:
            row |= {"val/reward/mean": rng.gauss(reward, 0.015), "val/count": 256}
        rows.append(row)
    return rows


def write_run(folder, metrics, rollouts=None, validation=None, config=None, machine=CPU):
    folder.mkdir()
    _write_lines(folder / "metrics.jsonl", metrics)
    (folder / "config.yaml").write_text(yaml.safe_dump(config or {}))
    (folder / "run.json").write_text(json.dumps({"format": 1, "memory": {"inputs": machine}}))
    TOKENIZER.save(str(folder / "tokenizer.json"))
    for kind, steps in {"rollouts": rollouts, "validation": validation}.items():
        for step, episodes in (steps or {}).items():
            (folder / kind).mkdir(exist_ok=True)
            _write_lines(folder / kind / f"step_{step:06d}.jsonl", episodes)
    return folder


def step_timeline(layout, seed, servers=0, **factors):
    """Of 12 s. Each of `passes`, `work`, `matmul` and `sampling` has a factor for some ranks' time or arithmetic."""
    rng, ranks = random.Random(seed), []
    passes, work, matmul, sampling = (
        factors.get(name, {}) for name in ("passes", "work", "matmul", "sampling")
    )
    for rank in range(layout.ranks):
        length = 0.3 * passes.get(rank, 1) * rng.uniform(0.9, 1.1)
        busy = {
            "sample": [] if servers else [Interval(0, 5 * sampling.get(rank, 1) * rng.uniform(0.8, 1))],
            "update": [Interval(6, 11)],
            "passes": [Interval(start, start + length) for start in range(6, 10)],
            "sync": [Interval(11, 11 + rng.uniform(0.8, 1))],
        }
        place = (rank, rank * layout.pp // layout.ranks, layout.dp_index(rank))
        flops = 1e14 * work.get(rank, 1) * rng.uniform(0.95, 1.05)
        rate = 7e14 / matmul.get(rank, 1) * rng.uniform(0.95, 1.05)
        ranks.append(RankStep("actor", *place, RankTimes(busy, duration(busy["passes"])), flops, rate))
    urls = [f"server-{index}" for index in range(servers)]
    # The first server samples ahead, during the update, and the others get nothing.
    worker = WorkerTimes({"reward": [Interval(4, 6)]}, {own: [Interval(-3, 9)] for own in urls[:1]})
    edges = {"sample": (0, 5), "reward": (5, 6), "update": (6, 11), "sync": (11, 12)}
    phases = {phase: [Interval(*own)] for phase, own in edges.items()}
    return timeline(12, phases, ranks, RolloutTimes([worker], urls))


def write_timelines(folder, timelines):
    with closing(RunFolder(folder)) as run_folder:
        for step, own in timelines.items():
            run_folder.add_timeline(step, own)


def _write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
