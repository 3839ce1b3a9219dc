"""What a large step costs outside the model: the real loop, on two ranks and two rollout workers."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import workloads

HERE = Path(__file__).parent
PROMPTS, SAMPLES, MEAN_TOKENS = 512, 16, 10_000
TURNS, TOOL_WORDS = 20, 90
SHAPE = {
    "model_type": "qwen3",
    "vocab_size": 49152,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 32768,
}
VARIANTS = {
    "grpo": [],
    "gae_with_kl": [
        "algorithm.advantage=gae",
        "algorithm.lam=0.95",
        "algorithm.kl_coef=0.01",
        "algorithm.kl_in=reward",
    ],
    "agent_20_turns": [f"rollout.agent={__file__}:agent", f"rollout.max_turns={TURNS}"],
    "tenth": [f"trainer.prompts_per_step={PROMPTS // 10}"],
}


async def agent(conversation):
    """A turn has 400 tokens on average, and its answer 100."""
    for _ in range(TURNS):
        reply = await conversation.generate(max_new_tokens=800)
        answer = str(len(reply.content)) + " river" * TOOL_WORDS
        if not conversation.observe([{"role": "user", "content": answer}]):
            return


def cpu_seconds():
    """Of this process, and of it with all that it started, Ray's own included."""
    controller, total = psutil.Process(), 0.0
    for process in (controller, *controller.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return sum(controller.cpu_times()[:2]), total


def run(variant, folder):
    """From the step's start until its records are written. Starting the processes is left out."""
    import archspan
    from archspan.trainer.recorder import Recorder

    using, marks = Recorder.using, []

    @contextmanager
    def timed(recorder, pool):
        marks.append((*cpu_seconds(), time.perf_counter()))
        with using(recorder, pool):
            yield
        marks.append((*cpu_seconds(), time.perf_counter()))

    Recorder.using = timed
    config = {
        "model": {
            "path": str(folder / "model"),
            "dtype": "float32",
            "families": [str(HERE / "no_arithmetic.py")],
        },
        "data": {"train": str(folder / "rows.jsonl")},
        "reward": {"function": workloads.__file__, "workers": 2},
        "rollout": {"samples_per_prompt": SAMPLES, "max_new_tokens": 2 * MEAN_TOKENS, "workers": 2},
        "engine": {"max_tokens_per_microbatch": 32768, "recompute": False},
        "parallel": {"dp": 2},
        "cluster": {"device": "cpu"},
        "trainer": {"steps": 1, "prompts_per_step": PROMPTS, "output_dir": str(folder / variant)},
    }
    archspan.train(config, *VARIANTS[variant])
    metrics = json.loads((folder / variant / "metrics.jsonl").read_text())
    millions = metrics["rollout/episodes"] * metrics["response/length/mean"] / 1e6
    controller, total, seconds = (after - before for before, after in zip(*marks, strict=True))
    return {
        "episodes": metrics["rollout/episodes"],
        "million_tokens": millions,
        "controller_cpu_s_per_million": controller / millions,
        "all_cpu_s_per_million": total / millions,
        "controller_peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "seconds": seconds,
        "phases": {name: value for name, value in metrics.items() if name.startswith("timing_s/")},
    }


def measure(variants=tuple(VARIANTS)):
    """The figures of GRPO, with those of each other variant under its name."""
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        workloads.prepare(workloads.Workload(prompts=PROMPTS), 1, folder)
        workloads.write_random_model(SHAPE, folder / "model")
        for variant in variants:
            subprocess.run([sys.executable, __file__, variant, folder], check=True, stdout=subprocess.DEVNULL)
            figures = results[variant] = json.loads((folder / "result.json").read_text())
            print(
                f"controller   {variant:<15} {figures['million_tokens']:5.1f}M tokens in {figures['seconds']:5.1f} s; "
                f"CPU s a million: {figures['controller_cpu_s_per_million']:.3f} in the controller, "
                f"{figures['all_cpu_s_per_million']:.2f} in all; its peak {figures['controller_peak_gib']:.2f} GiB",
                flush=True,
            )
    return results.pop("grpo", {}) | results


if __name__ == "__main__":
    scratch = Path(sys.argv[2])
    (scratch / "result.json").write_text(json.dumps(run(sys.argv[1], scratch)))
