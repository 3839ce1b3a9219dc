"""One contender on one workload, in a process of its own. Writes each step's figures to result.json.

Usage: contenders.py CONTENDER WORKLOAD MODEL FOLDER STEPS
"""

import itertools
import json
import random
import sys
import time
from functools import partial
from pathlib import Path

import workloads


def fast_dtype():
    from archspan.device import resolve_dtype

    return resolve_dtype("auto")


def archspan(workload, model, folder, steps, *overrides):
    import archspan

    config = {
        "model": {"path": model},
        "data": {"train": str(folder / "rows.jsonl"), "shuffle": False, "max_prompt_tokens": 8192},
        "optim": {"lr": workloads.LEARNING_RATE},
        "trainer": {"steps": steps, "prompts_per_step": workload.prompts, "output_dir": str(folder / "run")},
    }
    if workload.images:
        config["data"]["processor_kwargs"] = {"do_image_splitting": False}
    if workload.kind == "sft":
        archspan.sft(config, *overrides)
    elif workload.kind == "dpo":
        archspan.dpo(config, *overrides)
    else:
        config["reward"] = {"function": workloads.__file__, "workers": 1}
        config["rollout"] = {
            "samples_per_prompt": workload.samples,
            "max_new_tokens": workload.new_tokens,
            "min_new_tokens": workload.new_tokens * workload.exact,
        }
        archspan.train(config, *overrides)
    records = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    return [
        {
            "seconds": record["timing_s/step"],
            "tflop": record["perf/tflop"],
            "utilization": record["perf/utilization"],
        }
        | {
            key: value
            for key, value in record.items()
            if key.startswith("timing_s/") and key != "timing_s/step"
        }
        for record in records
    ]


def trl(workload, model, folder, steps):
    import torch
    import transformers
    import trl
    from datasets import Dataset, Image, List

    results = []

    class StepTimer(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            self.started = time.perf_counter()

        def on_step_end(self, *args, **kwargs):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            results.append({"seconds": time.perf_counter() - self.started})

    data = Dataset.from_list(workloads.read_rows(folder))
    options = {"train_dataset": data, "callbacks": [StepTimer()]}
    settings = {
        "output_dir": str(folder / "trl"),
        "use_cpu": not torch.cuda.is_available(),
        "model_init_kwargs": {"dtype": fast_dtype()},
        "bf16": fast_dtype() == torch.bfloat16,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": workload.peer_batch,
        "gradient_accumulation_steps": workload.prompts * workload.samples // workload.peer_batch,
        "learning_rate": workloads.LEARNING_RATE,
        "max_steps": steps,
        "save_strategy": "no",
        "report_to": "none",
    }
    if workload.kind == "sft":  # as prompt and completion, so that its loss is on the assistant's turn too
        options["train_dataset"] = data.map(
            lambda row: {"prompt": row["messages"][:1], "completion": row["messages"][1:]},
            remove_columns="messages",
        )
        trl.SFTTrainer(
            model, trl.SFTConfig(**settings, max_length=None, train_sampling_strategy="sequential"), **options
        ).train()
        return results
    if workload.kind == "dpo":  # both compute the reference's log-probs within the step
        config = trl.DPOConfig(**settings, max_length=None, train_sampling_strategy="sequential")
        trl.DPOTrainer(model, args=config, **options).train()
        return results
    if workload.images:
        options["train_dataset"] = data.cast_column("images", List(Image())).map(
            lambda row: {"prompt": [{"role": "user", "content": row["prompt"][0]["content"][1]["text"]}]},
            features=None,
        )
        options["processing_class"] = transformers.AutoProcessor.from_pretrained(
            model, do_image_splitting=False, padding_side="left"
        )
    config = trl.GRPOConfig(
        **settings,
        num_generations=workload.samples,
        max_completion_length=workload.new_tokens,
        generation_kwargs={"min_new_tokens": workload.new_tokens * workload.exact},
        shuffle_dataset=False,
        beta=0.0,
    )

    def reward(completions, **_):
        return [workloads.compute_score(str(completion[0]["content"])) for completion in completions]

    trl.GRPOTrainer(model, reward, config, **options).train()
    return results


def timed_batches(workload, model, folder, sample):
    """`sample` takes groups, each of prompts as ids with how many tokens to draw, and gives each one's ids."""
    import transformers

    tokenizer, results, rng = transformers.AutoTokenizer.from_pretrained(model), [], random.Random(0)
    chats = [row["prompt"] for row in workloads.read_rows(folder)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    def length():
        return workload.new_tokens if workload.exact else rng.randint(1, workload.new_tokens)

    for first in range(0, len(prompts), workload.prompts):
        started = time.perf_counter()
        groups = [[ids] * workload.samples for ids in prompts[first : first + workload.prompts]]
        for _ in range(workload.turns):
            asked = [[(ids, length()) for ids in group] for group in groups]
            drawn = iter(sample(asked))
            groups = []
            for group in asked:
                responses = [next(drawn) for _ in group]
                assert [len(response) for response in responses] == [count for _, count in group]
                answer = rng.choices(range(1000, 9000), k=workloads.ANSWER_TOKENS)
                groups.append(
                    [ids + response + answer for (ids, _), response in zip(group, responses, strict=True)]
                )
        results.append({"seconds": time.perf_counter() - started})
    return results


def load_sampler(model):
    import transformers

    from archspan.rollout.sampler import Sampler, SamplingModel
    from archspan.workers.hardware import keep_freed_memory

    keep_freed_memory()
    source = transformers.AutoModelForCausalLM.from_pretrained(model)
    engine, tensors = Sampler(SamplingModel(source, None, fast_dtype())), source.state_dict()
    engine.load_weights((name, tensors[name].to(like.dtype)) for name, like in engine.model.wanted().items())
    return engine, source.config


def complete(engine, requests):
    completions = dict(pair for ended in engine.generate(requests) for pair in ended)
    return [completions[index].ids.tolist() for index in range(len(requests))]


def sampler(workload, model, folder, steps):
    from archspan.batch.episode import Prompt
    from archspan.rollout.request import Request, Sampling

    engine, config = load_sampler(model)
    sampling, seeds = Sampling(stop_ids=frozenset([config.eos_token_id])), itertools.count()

    def sample(groups):
        requests = [
            Request(Prompt(ids), sampling, count, count, (next(seeds),), (number,))
            for number, group in enumerate(groups)
            for ids, count in group
        ]
        return complete(engine, requests)

    return timed_batches(workload, model, folder, sample)


def limited(limit, workload, model, folder, steps):
    """Every other id stops a response, so all end within a few tokens whatever the limit."""
    from archspan.batch.episode import Prompt
    from archspan.rollout.request import Request, Sampling

    (engine, config), results = load_sampler(model), []
    sampling = Sampling(stop_ids=frozenset(range(0, config.vocab_size, 2)))
    for step in range(steps):
        engine.drop_cache()  # so that making one is timed
        prompts = [Prompt(range(1000 + 50 * row, 1040 + 50 * row)) for row in range(workload.prompts)]
        requests = [
            Request(prompt, sampling, limit, seed=(step, row, n), group=(row,))
            for row, prompt in enumerate(prompts)
            for n in range(workload.samples)
        ]
        started = time.perf_counter()
        lengths = list(map(len, complete(engine, requests)))
        results.append({"seconds": time.perf_counter() - started, "tokens": sum(lengths)})
        assert max(lengths) < 32
    return results


def generate(workload, model, folder, steps):
    import torch
    import transformers

    from archspan.device import current_device

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=fast_dtype()).to(current_device())
    lengths = {"max_new_tokens": workload.new_tokens, "min_new_tokens": workload.new_tokens}

    def sample(groups):
        ids = torch.tensor([group[0][0] for group in groups], device=loaded.device)
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": workload.samples}
        output = loaded.generate(ids, attention_mask=torch.ones_like(ids), **options, **lengths)
        return output[:, ids.shape[1] :].tolist()

    return timed_batches(workload, model, folder, sample)


def vllm(workload, model, folder, steps):
    """Runs in vLLM's own environment."""
    import vllm

    engine = vllm.LLM(
        model,
        enforce_eager=True,
        enable_prefix_caching=True,
        max_model_len=2048,
        kv_cache_memory_bytes=1 << 30,
        gpu_memory_utilization=0.1,
        distributed_executor_backend="uni",
    )

    def sample(groups):
        asked = [pair for group in groups for pair in group]
        options = [
            vllm.SamplingParams(max_tokens=count, min_tokens=count, logprobs=0, detokenize=False)
            for _, count in asked
        ]
        outputs = engine.generate([{"prompt_token_ids": ids} for ids, _ in asked], options)
        return [list(output.outputs[0].token_ids) for output in outputs]

    return timed_batches(workload, model, folder, sample)


if __name__ == "__main__":
    contender, name, model, folder, steps, *overrides = sys.argv[1:]
    runs = {function.__name__: function for function in (archspan, trl, sampler, generate, vllm)}
    run = (runs | {f"limit-{limit}": partial(limited, limit) for limit in (32, 8000)})[contender]
    results = run(workloads.EVERY[name], model, Path(folder), int(steps), *overrides)
    import torch

    if torch.cuda.is_available():
        results = [step | {"peak_gib": torch.cuda.max_memory_allocated() / 2**30} for step in results]
    (Path(folder) / "result.json").write_text(json.dumps(results))
