"""The reference step: what both trainers are asked to do."""

import random
import zlib

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 8
SAMPLES = 8
PROMPT_TOKENS = 194
NEW_TOKENS = 64
LEARNING_RATE = 1e-6

WORDS = ("river", "stone", "light", "north", "paper", "green", "table", "music", "horse", "water")


def rows(count):
    """Distinct chats of exactly PROMPT_TOKENS tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rng = random.Random(0)
    for _ in range(count):
        message = {"role": "user", "content": "Write a story with these words:"}
        while len(tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]) < (
            PROMPT_TOKENS
        ):
            message["content"] += " " + rng.choice(WORDS)
        yield {"prompt": [message]}


def compute_score(solution_str, **_):
    """Differs between responses, so no episode has a zero advantage and none is skipped."""
    return zlib.crc32(solution_str.encode()) / 2**32
