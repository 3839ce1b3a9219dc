"""Functions that must see all of a batch's tokens at once. One rank runs them, not the controller."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from archspan.algorithms.stored import fetch_responses, in_one_row
from archspan.batch.handles import Columns, Handle, Ref, add_column
from archspan.workers.group import Workers
from archspan.workers.roles import ACTOR
from archspan.workers.worker import Worker

type OfBatch[T] = Callable[[Mapping[str, Tensor]], T]


def compute_number(
    workers: Workers, handles: Sequence[Handle], reads: Sequence[str], function: OfBatch[float]
) -> float:
    sent = [handle.with_columns(reads) for handle in handles]
    return workers.groups.workers[ACTOR].call_first(_number, sent, reads, function)


def compute_column(
    workers: Workers, handles: Sequence[Handle], reads: Sequence[str], function: OfBatch[Tensor], name: str
) -> None:
    sent = [handle.with_columns(reads) for handle in handles]
    add_column(handles, name, workers.groups.workers[ACTOR].call_first(_column, sent, reads, function, name))


def _number(worker: Worker, handles: list[Handle], reads: Sequence[str], function: OfBatch[float]) -> float:
    return function(in_one_row(fetch_responses(handles), reads))


def _column(
    worker: Worker, handles: list[Handle], reads: Sequence[str], function: OfBatch[Tensor], name: str
) -> Ref[Columns]:
    return worker.put({name: function(in_one_row(fetch_responses(handles), reads)).numpy()})
