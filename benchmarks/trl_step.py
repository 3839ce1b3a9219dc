"""The reference step in TRL's GRPOTrainer. Prints the seconds of each step as JSON."""

import argparse
import json
import tempfile
import time

import torch
import workload
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class StepTimer(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *args, **kwargs):
        self.started = time.perf_counter()

    def on_step_end(self, *args, **kwargs):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.started)


def reward(completions, **_):
    return [workload.compute_score(completion[0]["content"]) for completion in completions]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    args = parser.parse_args()
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=not torch.cuda.is_available(),
            model_init_kwargs={"dtype": args.dtype},
            bf16=args.dtype == "bfloat16",
            gradient_checkpointing=False,
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=workload.PROMPTS * workload.SAMPLES // args.micro_batch,
            num_generations=workload.SAMPLES,
            max_completion_length=workload.NEW_TOKENS,
            generation_kwargs={"min_new_tokens": workload.NEW_TOKENS},
            learning_rate=workload.LEARNING_RATE,
            beta=0.0,
            max_steps=args.steps,
            save_strategy="no",
            report_to="none",
        )
        data = Dataset.from_list(list(workload.rows(workload.PROMPTS * args.steps)))
        GRPOTrainer(workload.MODEL, reward, config, train_dataset=data, callbacks=[timer]).train()
    print(json.dumps(timer.seconds))


if __name__ == "__main__":
    main()
