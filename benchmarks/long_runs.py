"""What grows with the data and with the steps, and what sampling ahead gains. All on a tiny random model."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import psutil
import workloads

SHAPE = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}
# Each episode waits for a lognormal time, as for a tool: a median of 0.3 s, and one in 100 over 3 s.
SLOW_AGENT = """
import asyncio, random

async def agent(conversation):
    reply = await conversation.generate(4)
    seed = str([conversation.task["ground_truth"], reply.ids])
    await asyncio.sleep(0.3 * random.Random(seed).lognormvariate(0, 1))
    if conversation.is_open:
        await conversation.generate(4)
"""
WARM_UP_STEPS, TIMED_STEPS = 4, 16


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def train(folder, rows, *overrides, run=None):
    """For each step: when its line was printed, and the process's resident and peak memory in GiB."""
    with (folder / "rows.jsonl").open("w") as file:
        for n in range(rows):
            file.write(
                json.dumps(
                    {
                        "prompt": [{"role": "user", "content": f"What is {n} + {n % 97}?"}],
                        "answer": n + n % 97,
                    }
                )
                + "\n"
            )
    run = run or Path(tempfile.mkdtemp(dir=folder))
    command = [
        sys.executable,
        "-m",
        "archspan",
        "train",
        "quickstart",
        f"model.path={folder / 'model'}",
        "data.val=[]",
    ]
    command += [
        f"data.train={folder / 'rows.jsonl'}",
        f"trainer.output_dir={run}",
        f"reward.function={workloads.__file__}",
    ]
    command += [
        "trainer.prompts_per_step=2",
        "rollout.samples_per_prompt=4",
        "rollout.max_new_tokens=8",
        *overrides,
    ]
    started, seen = time.perf_counter(), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if line.startswith("step"):
                seen.append(
                    (time.perf_counter() - started, psutil.Process(process.pid).memory_info().rss / 2**30)
                )
    peaks = [metrics["perf/peak_memory_gib"] for metrics in read_lines(run / "metrics.jsonl")]
    return [(*own, peak) for own, peak in zip(seen, peaks, strict=True)]


def data(folder):
    for rows in (100, 100_000, 1_000_000):
        [(seconds, _, peak)] = train(folder, rows, "trainer.steps=1")
        print(f"{rows:>9,} prompts: first step done after {seconds:.1f} s, peak {peak:.2f} GiB", flush=True)


def steps(folder):
    seen = train(folder, 1000, "trainer.steps=1500")
    print(
        "resident GiB:",
        ", ".join(f"{seen[step - 1][1]:.3f} at step {step}" for step in (25, 100, 300, 500, 1499)),
    )


def staleness(folder):
    """The first steps fill the pool of groups and the last ones drain it, so neither are timed."""
    (folder / "slow.py").write_text(SLOW_AGENT)
    last = WARM_UP_STEPS + TIMED_STEPS
    for bound in (0, 1, 3):
        run = folder / f"staleness_{bound}"
        options = (
            f"rollout.agent={folder / 'slow.py'}:agent",
            f"rollout.max_staleness={bound}",
            "trainer.prompts_per_step=4",
            f"trainer.steps={last + bound}",
        )
        seen = train(folder, 1000, *options, run=run)
        seconds = seen[last - 1][0] - seen[WARM_UP_STEPS - 1][0]
        timed = read_lines(run / "metrics.jsonl")[WARM_UP_STEPS:last]
        lag = fmean(
            metrics["step"] - 1 - episode["version"]
            for metrics in timed
            for episode in read_lines(run / f"rollouts/step_{metrics['step']:06d}.jsonl")
        )
        weights = [metrics["timing_s/step"] for metrics in timed]
        trainer_idle = fmean([metrics["perf/trainer_idle"] for metrics in timed], weights)
        sampler_idle = fmean([metrics["perf/sampler_idle"] for metrics in timed], weights)
        print(
            f"staleness {bound}: {60 * TIMED_STEPS / seconds:.1f} steps a minute, mean staleness {lag:.2f}, "
            f"trainer idle {trainer_idle:.0%}, sampler idle {sampler_idle:.0%}",
            flush=True,
        )


def main():
    parts = {part.__name__: part for part in (data, steps, staleness)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    names = parser.parse_args().names or parts
    with tempfile.TemporaryDirectory() as scratch:
        workloads.write_random_model(SHAPE, Path(scratch) / "model")
        for name in names:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
