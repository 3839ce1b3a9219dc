"""What Archspan and its peers are asked to do."""

import json
import random
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_CHECK = (
    Path(__file__).resolve().parents[1] / "src/archspan/gpu_check"
)  # vLLM's environment cannot import it
LEARNING_RATE = 1e-6
ANSWER_TOKENS = 48  # between two turns
WORDS = ("river", "stone", "light", "north", "paper", "green", "table", "music", "horse", "water")

# Random weights of these shapes, with SmolLM2's tokenizer.
SHAPES = {
    "small-moe": {
        "model_type": "qwen3_moe",
        "vocab_size": 49152,
        "hidden_size": 512,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 384,
        "tie_word_embeddings": True,
    },
    "qwen3-1.7b": json.loads((GPU_CHECK / "qwen3_1_7b.json").read_text()),
}


@dataclass(frozen=True)
class Workload:
    kind: str = "rl"  # or "sft", "dpo", "sample" or "limit"
    model: str = SMOLLM
    prompts: int = 8
    samples: int = 8
    prompt_tokens: int = 194
    new_tokens: int = 64
    exact: bool = True  # every response has `new_tokens`; otherwise it ends when the model does
    turns: int = 1
    ragged_prompts: bool = False  # each has any length up to `prompt_tokens`
    images: bool = False
    peer_batch: int = 8  # TRL's micro-batch
    peer_warms_up: bool = True  # not worth its minutes where the ratio is far from any target


SMALL = Workload(prompts=1, samples=4, prompt_tokens=96, new_tokens=32)
WORKLOADS = {
    "reference": Workload(),
    "long-prompt": Workload(
        prompts=1, samples=4, prompt_tokens=1024, new_tokens=8, peer_batch=2, peer_warms_up=False
    ),
    "uneven": Workload(
        prompts=2, prompt_tokens=40, new_tokens=128, exact=False, peer_batch=4, peer_warms_up=False
    ),
    "moe": Workload(model="small-moe", prompts=2, prompt_tokens=128, new_tokens=32),
    "vlm": Workload(
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
        prompts=1,
        samples=4,
        new_tokens=16,
        images=True,
        peer_batch=4,
        peer_warms_up=False,
    ),
    "sft": Workload("sft", prompts=8, samples=1, prompt_tokens=128, new_tokens=128, peer_batch=4),
    "dpo": Workload("dpo", prompts=4, samples=1, prompt_tokens=128, new_tokens=128, peer_batch=4),
    "sampler": Workload("sample"),
    "sampler-ragged": Workload(
        "sample", prompts=12, samples=4, prompt_tokens=400, new_tokens=160, exact=False, ragged_prompts=True
    ),
    "sampler-long": Workload("sample", prompts=2, samples=4, prompt_tokens=700, new_tokens=500),
    "sampler-turns": Workload(
        "sample", prompts=4, samples=4, prompt_tokens=300, new_tokens=30, exact=False, turns=6
    ),
    "sampler-limit": Workload("limit"),
}
GROWTH = {
    "small": SMALL,
    "10x-batch": replace(SMALL, prompts=10),
    "10x-length": replace(SMALL, prompt_tokens=960, new_tokens=320),
}
GPU_WORKLOADS = {
    "gpu-step": Workload(model="qwen3-1.7b", prompt_tokens=512, new_tokens=512),
    "gpu-update": Workload("sft", "qwen3-1.7b", 32, 1, prompt_tokens=64, new_tokens=4032, peer_batch=1),
}
EVERY = WORKLOADS | GROWTH | GPU_WORKLOADS


def compute_score(solution_str, **_):
    """Differs between responses, so no episode has a zero advantage and none is skipped."""
    return zlib.crc32(solution_str.encode()) / 2**32


def write_random_model(shape, folder):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    config = transformers.AutoConfig.for_model(**shape, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def prepare(workload, steps, folder: Path):
    """Write rows.jsonl, and give the model's name or folder."""
    import transformers

    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(SMOLLM), random.Random(0)

    def words(count):
        return "".join(f" {word}" for word in rng.choices(WORDS, k=count))

    opening = "Write a story with these words:" if workload.exact else "Say something about"
    chat = [{"role": "user", "content": opening}]
    fixed = len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
    with (folder / "rows.jsonl").open("w") as file:
        for number in range(workload.prompts * steps):
            count = workload.prompt_tokens - fixed
            if workload.ragged_prompts:
                count = rng.randint(1, count)
            row = {"prompt": [{"role": "user", "content": opening + words(count)}]}
            if workload.kind == "sft":
                length = (
                    workload.new_tokens if workload.model != SMOLLM else rng.randint(8, workload.new_tokens)
                )
                row = {
                    "messages": [*row["prompt"], {"role": "assistant", "content": words(length - 1).strip()}]
                }
            if workload.kind == "dpo":
                for side in ("chosen", "rejected"):
                    response = words(rng.randint(8, workload.new_tokens) - 1).strip()
                    row[side] = [{"role": "assistant", "content": response}]
            if workload.images:
                from PIL import Image

                Image.frombytes("RGB", (256, 256), rng.randbytes(3 * 256**2)).save(folder / f"{number}.png")
                parts = [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]
                row = {
                    "prompt": [{"role": "user", "content": parts}],
                    "images": [str(folder / f"{number}.png")],
                }
            file.write(json.dumps(row) + "\n")
    if workload.model in SHAPES:
        write_random_model(SHAPES[workload.model], folder / "model")
        return str(folder / "model")
    return workload.model


def read_rows(folder):
    return [json.loads(line) for line in (Path(folder) / "rows.jsonl").read_text().splitlines()]
