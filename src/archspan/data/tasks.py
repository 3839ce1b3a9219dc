"""Small generated data sets for the quickstarts, named `builtin:<name>` in a config."""

import io
import random
from collections.abc import Callable, Iterator
from functools import partial

from archspan.types import JsonObject

GOODS = """
anchor apple apron axe bag ball balloon banana banjo barrel basket battery bed bell belt bench bicycle blanket
blender boat book boot bottle bowl box bracelet brick broom brush bucket button cabinet cable cake calendar
camera candle canoe carpet carrot chain chair cheese clock coat comb compass computer cookie couch crayon
curtain cushion desk doll door dress drill drum envelope eraser fan fence flag flute folder fork fridge glove
guitar hammer hammock harp hat helmet hook hose jacket jar kettle key keyboard kite knife ladder lamp lantern
laptop lemon lock magnet map mask mattress melon microscope mirror mop mug nail napkin necklace needle
notebook onion orange oven paddle pan peach pear pen pencil phone piano pie pillow pipe pizza plate poster pot
printer pump pumpkin purse puzzle radio rake razor ribbon ring rope rug ruler saddle sandwich scarf shelf
shirt shoe shovel sink skirt sled soap sock sofa sponge spoon stamp stool stove suitcase sweater table teapot
telescope tent ticket tire toaster tomato towel tractor tray trumpet umbrella vase violin wagon wallet watch
wheel whistle window wrench
""".split()  # noqa: SIM905 (as a list, it would take a line a word)
PRICES = dict(zip(GOODS, random.Random(0).sample(range(100, 1000), len(GOODS)), strict=True)) | {"cup": 512}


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


def sum_pairs(split: str) -> Iterator[JsonObject]:
    """The bare number is preferred to a sentence."""
    for row in sums(split):
        chosen, rejected = row["answer"], f"The answer is {row['answer']}."
        yield {
            "prompt": row["prompt"],
            "chosen": [{"role": "assistant", "content": chosen}],
            "rejected": [{"role": "assistant", "content": rejected}],
        }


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


def prices(split: str) -> Iterator[JsonObject]:
    """Ask for a price, which is random and is in no prompt. A held-out item is in no training row."""
    opening = [
        {"role": "system", "content": "You work in a shop."},
        {"role": "user", "content": "What does the cup cost?"},
        {"role": "assistant", "content": "lookup(cup)"},
        {"role": "user", "content": "Result: 512"},
        {"role": "assistant", "content": "The cup costs 512."},
        {"role": "user", "content": "What does the cup cost?"},
        {"role": "assistant", "content": "The cup costs 512."},
    ]
    items = random.Random(1).sample(GOODS, len(GOODS))
    for item in items[64:] if split == "train" else items[:64]:
        question = {"role": "user", "content": f"What does the {item} cost?"}
        yield {"prompt": [*opening, question], "answer": str(PRICES[item])}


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
    for task in (sums, sum_chats, sum_pairs, choices, prices, shapes)
    for split in ("train", "val")
}
