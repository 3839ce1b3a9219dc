"""What grows with the data and with the steps, and what sampling ahead gains. All on a tiny random model."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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
SLOW_REWARD = (
    "import time\ndef compute_score(solution_str):\n    time.sleep(2)\n    return len(solution_str)\n"
)


def train(folder, rows, *overrides):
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
    run = Path(tempfile.mkdtemp(dir=folder))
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
    peaks = [
        json.loads(line)["perf/peak_memory_gib"] for line in (run / "metrics.jsonl").read_text().splitlines()
    ]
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
    (folder / "slow.py").write_text(SLOW_REWARD)
    for bound in (0, 1):
        options = (
            f"reward.function={folder / 'slow.py'}",
            "reward.workers=16",
            f"rollout.max_staleness={bound}",
        )
        seen = train(folder, 1000, "trainer.steps=12", *options)
        print(f"staleness {bound}: {60 * 10 / (seen[11][0] - seen[1][0]):.1f} steps a minute", flush=True)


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
