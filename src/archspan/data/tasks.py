"""Small generated data sets for the quickstarts, named `builtin:<name>` in a config."""

import io
import random
from collections.abc import Callable, Iterator
from functools import partial

from archspan.types import JsonObject


def sums(split: str) -> Iterator[JsonObject]:
    """Sums of two numbers from 10 to 49. A held-out pair is in the training set in neither order."""
    pairs = [(a, b) for a in range(10, 50) for b in range(a, 50)]
    random.Random(0).shuffle(pairs)
    if split == "train":
        training = pairs[128:]
        chosen = sorted({*training, *((b, a) for a, b in training)})
    else:  # every other one has the larger number first
        chosen = [(a, b) if index % 2 else (b, a) for index, (a, b) in enumerate(pairs[:128])]
    for a, b in chosen:
        question = f"What is {a} + {b}? Reply with just the number."
        yield {"prompt": [{"role": "user", "content": question}], "answer": str(a + b)}


def sum_chats(split: str) -> Iterator[JsonObject]:
    for row in sums(split):
        yield {"messages": [*row["prompt"], {"role": "assistant", "content": row["answer"]}]}


def choices(split: str) -> Iterator[JsonObject]:
    """Say one of two numbers, and stop. A small model's likeliest reply is wrong, so sharpening cannot solve it."""
    pairs = [(a, b) for a in range(10, 100) for b in range(a + 1, 100)]
    rng = random.Random(0)
    rng.shuffle(pairs)
    chosen = pairs[64:1064] if split == "train" else pairs[:64]
    for pair in chosen:
        wanted, other = rng.sample(pair, 2)
        question = f"Say {wanted}, not {other}. Reply with just the number."
        yield {"prompt": [{"role": "user", "content": question}], "answer": str(wanted)}


def shapes(split: str) -> Iterator[JsonObject]:
    """One to five shapes to count. The question is always the same, so only the picture can answer it."""
    from PIL import Image, ImageDraw

    rng = random.Random(split)
    for index in range(1000 if split == "train" else 50):
        count = 1 + index % 5
        picture = Image.new("RGB", (192, 192), "white")
        canvas = ImageDraw.Draw(picture)
        for cell in rng.sample(range(9), count):
            size = rng.randint(32, 48)
            column, row = divmod(cell, 3)
            left = 64 * column + rng.randint(4, 60 - size)
            top = 64 * row + rng.randint(4, 60 - size)
            draw = rng.choice([canvas.ellipse, canvas.rectangle])
            draw((left, top, left + size, top + size), fill=rng.choice(["red", "blue", "green", "orange"]))
        png = io.BytesIO()
        picture.save(png, "PNG")
        yield {
            "prompt": [{"role": "user", "content": "<image>How many shapes are there? Reply with a digit."}],
            "images": [{"bytes": png.getvalue()}],
            "answer": str(count),
        }


TASKS: dict[str, Callable[[], Iterator[JsonObject]]] = {
    f"{task.__name__}/{split}": partial(task, split)
    for task in (sums, sum_chats, choices, shapes)
    for split in ("train", "val")
}
