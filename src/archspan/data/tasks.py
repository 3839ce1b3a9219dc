"""Small generated data sets for the quickstarts, named `builtin:<name>` in a config."""

import io
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

Row = dict[str, Any]


def sums(split: str) -> Iterator[Row]:
    """Sums of two numbers from 10 to 49. A held-out pair is in the training set in neither order."""
    pairs = [(a, b) for a in range(10, 50) for b in range(a, 50)]
    random.Random(0).shuffle(pairs)
    held_out = [pair[:: 1 if index % 2 else -1] for index, pair in enumerate(pairs[:128])]
    training = sorted({ordered for pair in pairs[128:] for ordered in (pair, pair[::-1])})
    for a, b in training if split == "train" else held_out:
        question = f"What is {a} + {b}? Reply with just the number."
        yield {"prompt": [{"role": "user", "content": question}], "answer": str(a + b)}


def sum_chats(split: str) -> Iterator[Row]:
    for row in sums(split):
        yield {"messages": [*row["prompt"], {"role": "assistant", "content": row["answer"]}]}


def choices(split: str) -> Iterator[Row]:
    """Say one of two numbers, and stop. A small model's likeliest reply is wrong, so sharpening cannot solve it."""
    pairs = [(a, b) for a in range(10, 100) for b in range(a + 1, 100)]
    rng = random.Random(0)
    rng.shuffle(pairs)
    for pair in pairs[64:1064] if split == "train" else pairs[:64]:
        wanted, other = rng.sample(pair, 2)
        question = f"Say {wanted}, not {other}. Reply with just the number."
        yield {"prompt": [{"role": "user", "content": question}], "answer": str(wanted)}


def shapes(split: str) -> Iterator[Row]:
    """One to five shapes to count. The question is always the same, so only the picture can answer it."""
    from PIL import Image, ImageDraw

    rng = random.Random(split)
    for index in range(1000 if split == "train" else 50):
        count = 1 + index % 5
        picture = Image.new("RGB", (192, 192), "white")
        canvas = ImageDraw.Draw(picture)
        for cell in rng.sample(range(9), count):
            size = rng.randint(32, 48)
            left, top = (64 * place + rng.randint(4, 60 - size) for place in divmod(cell, 3))
            draw = rng.choice([canvas.ellipse, canvas.rectangle])
            draw((left, top, left + size, top + size), fill=rng.choice(["red", "blue", "green", "orange"]))
        png = io.BytesIO()
        picture.save(png, "PNG")
        yield {
            "prompt": [{"role": "user", "content": "<image>How many shapes are there? Reply with a digit."}],
            "images": [{"bytes": png.getvalue()}],
            "answer": str(count),
        }


TASKS: dict[str, Callable[[], Iterator[Row]]] = {
    f"{task.__name__}/{split}": partial(task, split)
    for task in (sums, sum_chats, choices, shapes)
    for split in ("train", "val")
}
