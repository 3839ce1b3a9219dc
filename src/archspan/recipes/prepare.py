"""Turns the public data sets of the GPU recipes into rows of ours."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pyarrow
import pyarrow.parquet

from archspan.data.readers import read_rows
from archspan.files import new_folder
from archspan.types import JsonObject

Row = JsonObject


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


class DataSet(NamedTuple):
    convert: Callable[[Row], Row]
    train: str
    val: str


DATA_SETS = {
    "gsm8k": DataSet(_gsm8k, "openai/gsm8k:main:train", "openai/gsm8k:main:test"),
    "dapo": DataSet(_dapo, "BytedTsinghua-SIA/DAPO-Math-17k:train", "BytedTsinghua-SIA/AIME-2024:train"),
    "geometry3k": DataSet(_geometry3k, "hiyouga/geometry3k:train", "hiyouga/geometry3k:test"),
}


def prepare(name: str, folder: Path) -> None:
    """Write train.parquet and val.parquet. Repeated rows, of which DAPO's sets have many, are kept once."""
    data_set = DATA_SETS[name]
    with new_folder(folder) as draft:
        for split, source in (("train", data_set.train), ("val", data_set.val)):
            converted = (data_set.convert(row) for _, row in read_rows(source, "", "train"))
            distinct = {repr(row): row for row in converted}
            table = pyarrow.Table.from_pylist(list(distinct.values()))
            pyarrow.parquet.write_table(table, draft / f"{split}.parquet")
