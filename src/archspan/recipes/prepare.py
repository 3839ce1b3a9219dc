"""Turns the public data sets of the GPU recipes into rows of ours."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from archspan.data.readers import read_rows
from archspan.files import new_folder

Row = dict[str, Any]


def _row(question: str, answer: str) -> Row:
    return {"prompt": [{"role": "user", "content": question}], "answer": answer}


def _gsm8k(row: Row) -> Row:
    question = f'{row["question"]}\nWork it out step by step, and end with "#### " and the final number.'
    return _row(question, row["answer"].rpartition("####")[2].strip())


def _dapo(row: Row) -> Row:
    return {"prompt": row["prompt"], "answer": row["reward_model"]["ground_truth"]}


def _geometry3k(row: Row) -> Row:
    question = f"{row['problem']}\nReason between <think> and </think>, then give the answer in \\boxed{{}}."
    return _row(question, row["answer"]) | {"images": row["images"]}


DATA_SETS: dict[str, tuple[Callable[[Row], Row], str, str]] = {
    "gsm8k": (_gsm8k, "openai/gsm8k:main:train", "openai/gsm8k:main:test"),
    "dapo": (_dapo, "BytedTsinghua-SIA/DAPO-Math-17k:train", "BytedTsinghua-SIA/AIME-2024:train"),
    "geometry3k": (_geometry3k, "hiyouga/geometry3k:train", "hiyouga/geometry3k:test"),
}


def prepare(name: str, folder: Path) -> None:
    """Write train.parquet and val.parquet. Repeated rows, of which DAPO's sets have many, are kept once."""
    convert, *sources = DATA_SETS[name]
    with new_folder(folder) as draft:
        for split, source in zip(("train", "val"), sources, strict=True):
            rows = {repr(row): row for row in (convert(row) for _, row in read_rows(source, "", "train"))}
            pyarrow.parquet.write_table(
                pyarrow.Table.from_pylist(list(rows.values())), draft / f"{split}.parquet"
            )
