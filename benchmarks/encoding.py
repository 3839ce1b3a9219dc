"""CPU seconds to read, render and tokenize chats and prompts with SmolLM2's tokenizer.

Usage: encoding.py [ROWS]
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

import workloads
from huggingface_hub import snapshot_download

from archspan.config.schema import DataConfig
from archspan.data.dataset import Dataset
from archspan.data.encoder import Encoder


def seconds(encoder, folder, rows, messages, whole_chats):
    rng, path = random.Random(0), folder / "rows.jsonl"
    with path.open("w") as file:
        for _ in range(rows):
            chat = [
                {
                    "role": ("user", "assistant")[n % 2],
                    "content": " ".join(rng.choices(workloads.WORDS, k=20)),
                }
                for n in range(messages)
            ]
            file.write(json.dumps({"prompt": chat, "answer": "1"}) + "\n")
    started = time.process_time()
    assert len(Dataset([str(path)], "train", encoder, whole_chats)) == rows
    return time.process_time() - started


def main():
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    model = Path(snapshot_download(workloads.SMOLLM, allow_patterns=["*.json", "*.txt"]))
    encoder = Encoder(model, DataConfig(train="unused", max_prompt_tokens=100_000))
    with tempfile.TemporaryDirectory() as scratch:
        for name, count, messages in (
            ("prompts", rows, 1),
            ("chats of 1 turn", rows, 2),
            ("chats of 10 turns", rows // 500, 20),
            ("chats of 100 turns", rows // 5000, 200),
        ):
            spent = seconds(encoder, Path(scratch), count, messages, whole_chats=messages > 1)
            print(f"{count:>7,} {name:<19}{spent:7.2f} s", flush=True)


if __name__ == "__main__":
    main()
