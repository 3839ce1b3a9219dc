"""Times each feature through the command line and from Python, small and large, on a tiny random model.

So it shows what surrounds the model's arithmetic. Python's calls share one process, whose imports are not counted.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import workloads
import yaml
from long_runs import SHAPE

import archspan
from archspan.cli.output import print_table
from archspan.quiet import silence_libraries


class Size(NamedTuple):
    rows: int
    prompts: int  # a step
    samples: int
    tokens: int
    gpus: int  # to plan for


SIZES = {"small": Size(100, 2, 4, 8, 1), "large": Size(20_000, 32, 8, 64, 256)}
FUNCTIONS = {
    "train": archspan.train,
    "sft": archspan.sft,
    "dpo": archspan.dpo,
    "reward-model": archspan.reward_model,
    "eval": archspan.evaluate,
    "rescore": archspan.rescore,
    "replay": archspan.replay,
}
AGENT = """
import ssl
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

TLS = ssl.create_default_context()

async def agent(conversation):
    http = DefaultAsyncHttpxClient(verify=TLS)
    async with AsyncOpenAI(base_url=conversation.base_url, api_key=conversation.api_key, http_client=http) as client:
        messages = conversation.messages
        for _ in range(2):
            reply = await client.chat.completions.create(model="policy", messages=messages, max_tokens={tokens})
            messages += [reply.choices[0].message.to_dict(), {{"role": "user", "content": "Go on."}}]
"""


def write_inputs(folder, model, size):
    def write_rows(name, count, make):
        rows = (make(f"What is {n} + {n % 97}?", str(n + n % 97)) for n in range(count))
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(folder / name)

    def said(role, text):
        return [{"role": role, "content": text}]

    def task(question, answer):
        return {"prompt": said("user", question), "answer": answer}

    def chat(question, answer):
        return {"messages": said("user", question) + said("assistant", answer + " so" * size.tokens)}

    def pair(question, answer):
        return {
            "prompt": question,
            "chosen": f" {answer}" + " so" * size.tokens,
            "rejected": " no" * size.tokens,
        }

    common = {"model": {"path": str(model)}, "trainer": {"steps": 2, "prompts_per_step": size.prompts}}
    configs = {
        "rl": {
            "data": {
                "train": write_rows("tasks.jsonl", size.rows, task),
                "val": write_rows("val.jsonl", 4 * size.prompts, task),
            },
            "reward": {"function": workloads.__file__, "workers": 1},
            "rollout": {"samples_per_prompt": size.samples, "max_new_tokens": size.tokens},
        },
        "sft": {"data": {"train": write_rows("chats.jsonl", size.rows, chat)}},
        "pairs": {"data": {"train": write_rows("pairs.jsonl", size.rows, pair)}},
    }
    for name, config in configs.items():
        (folder / f"{name}.yaml").write_text(yaml.dump(common | config))
    (folder / "agent.py").write_text(AGENT.format(tokens=size.tokens // 2))


def features(folder, model, size, interface):
    """Each is a command with its arguments. Those after `train` may read its run."""
    rl, pairs, run = folder / "rl.yaml", folder / "pairs.yaml", folder / interface / "train"

    def job(name, command, config, *overrides):
        return {name: (command, config, f"trainer.output_dir={folder / interface / name}", *overrides)}

    verl = [
        f"data.train_files={folder / 'tasks.jsonl'}",
        f"data.val_files={folder / 'val.jsonl'}",
        f"data.train_batch_size={size.prompts}",
        f"data.max_response_length={size.tokens}",
        f"actor_rollout_ref.model.path={model}",
        f"actor_rollout_ref.rollout.n={size.samples}",
        f"actor_rollout_ref.actor.ppo_mini_batch_size={size.prompts}",
        f"custom_reward_function.path={workloads.__file__}",
        f"trainer.default_local_dir={folder / interface / 'verl'}",
        "model_engine=megatron",
        "algorithm.adv_estimator=grpo",
        "trainer.n_gpus_per_node=1",
        "trainer.total_training_steps=2",
    ]
    agent = f"rollout.agent={folder / 'agent.py'}:agent", f"rollout.max_new_tokens={size.tokens + 32}"
    return {
        **job("train", "train", rl, "trainer.keep_steps=[2]"),
        **job("fsdp", "train", rl, "engine.backend=fsdp"),
        **job("lora", "train", rl, "model.lora.rank=8"),
        **job("agent", "train", rl, *agent),
        **job("distillation", "train", rl, f"teacher.path={model}", "teacher.top_k=32"),
        **job("sft", "sft", folder / "sft.yaml"),
        **job("dpo", "dpo", pairs),
        **job("reward-model", "reward-model", pairs),
        "verl": ("verl", *verl),
        "eval": ("eval", run),
        "rescore": ("rescore", run),
        "replay": ("replay", run),
        "report": ("report", run),
        "export": ("export", run / "checkpoints/step_000002", folder / interface / "exported"),
        "preview": ("preview", rl),
        "dry run": ("train", rl, "--dry-run"),
        "plan": ("plan", rl, "--gpus", size.gpus),
    }


def by_command(*arguments):
    subprocess.run(
        [sys.executable, "-m", "archspan", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )
    return True


def by_python(command, *arguments):
    """False for a command that has no function."""
    if command == "plan":
        archspan.plan(arguments[0], gpus=arguments[-1])
    elif command in FUNCTIONS and "--dry-run" not in arguments:
        with contextlib.redirect_stdout(io.StringIO()):
            FUNCTIONS[command](*map(str, arguments))
    else:
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FEATURE", help="by default all; `train` always runs")
    names = parser.parse_args().names
    silence_libraries()
    seconds: dict[str, list[str]] = {}
    columns = []
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model"
        workloads.write_random_model(SHAPE, model)
        for label, size in SIZES.items():
            folder = Path(scratch) / label
            folder.mkdir()
            write_inputs(folder, model, size)
            if not columns:
                by_python(*features(folder, model, size, "warm-up")["train"])
            for interface, call in (("command", by_command), ("Python", by_python)):
                columns.append(f"{label}, {interface}")
                for name, arguments in features(folder, model, size, interface).items():
                    if name in ("train", *names) or not names:
                        started = time.perf_counter()
                        took = f"{time.perf_counter() - started:.1f}" if call(*arguments) else ""
                        seconds.setdefault(name, []).append(took)
                        print(f"{columns[-1]}: {name} {took}", file=sys.stderr)
    print_table([("seconds", *columns), *((name, *row) for name, row in seconds.items())])


if __name__ == "__main__":
    main()
