"""A pass over stored episodes: what the controller asks for, and how a rank keeps the tokens out of its answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import numpy

from archspan.algorithms.distillation import top_columns
from archspan.algorithms.estimation import Advantages, estimate
from archspan.algorithms.measures import Measure, Numbers
from archspan.algorithms.stored import ScoredBatch
from archspan.batch.episode import Episode
from archspan.batch.handles import Columns, Fetcher, Handle, Put, Ref, add_column
from archspan.config.algorithm import AlgorithmConfig
from archspan.engine.microbatch import TOP_K_OUTPUTS
from archspan.engine.protocol import Head, Microbatches, Result
from archspan.workers.flops import FlopCounter

Share = list[list[Handle]]  # one data-parallel replica's micro-batches


@dataclass(frozen=True)
class Pass:
    head: Head
    reads: tuple[str, ...] = ()  # which of the handles' added columns the loss or the measure needs
    keep_as: str | None = None  # the head's output becomes this column
    measure: Measure | None = None
    top_ids_below: int = 0  # a teacher's top k are kept too, without ids that the policy has no logit for


@dataclass
class PassResult:
    """Of a rank, or put together from all."""

    numbers: list[Numbers] = field(default_factory=list)  # what the measure gave for each episode
    columns: Ref[Columns] | None = None
    column_names: tuple[str, ...] = ()
    sums: dict[str, float] = field(default_factory=dict)
    grad_norm: float = 0.0
    forward_flops: float = 0.0

    def add_columns_to(self, handles: Sequence[Handle]) -> None:
        """Those of the episodes that the rank computed, in its order."""
        if self.columns:
            for name in self.column_names:
                add_column(handles, name, self.columns)


def fetch_share(share: Share) -> list[list[Episode]]:
    fetch = Fetcher()
    return [[fetch(handle) for handle in microbatch] for microbatch in share]


def reduce_result(
    result: Result, microbatches: Microbatches, request: Pass, count_flops: FlopCounter, put: Put
) -> PassResult:
    reduced = PassResult(sums=result.sums, grad_norm=result.grad_norm)
    if not result.outputs:  # another rank answers for this replica
        return reduced
    reduced.forward_flops = sum(map(count_flops, microbatches))
    outputs = [output[request.head.output].flatten().numpy() for output in result.outputs]
    if request.measure:
        pairs = zip(chain.from_iterable(microbatches), outputs, strict=True)
        reduced.numbers = [request.measure(episode, output) for episode, output in pairs]
    if request.keep_as:
        columns = {request.keep_as: numpy.concatenate(outputs)}
        if request.head.top_k:
            ids, logprobs = (
                numpy.concatenate([own[name].numpy() for own in result.outputs]) for name in TOP_K_OUTPUTS
            )
            columns |= top_columns(ids, logprobs, request.top_ids_below)
        reduced.columns, reduced.column_names = put(columns), tuple(columns)
    return reduced


class StoredAdvantages(NamedTuple):
    summary: Advantages  # without what has a value for each token
    columns: dict[str, Ref[Columns]]  # that, by name


def estimate_advantages(batch: ScoredBatch, config: AlgorithmConfig, put: Put) -> StoredAdvantages:
    advantages = estimate(batch.rollouts(), config)
    flat = {"advantages": advantages.per_token, "value_targets": advantages.value_targets}
    stored = {name: put({name: tensor.numpy()}) for name, tensor in flat.items() if tensor is not None}
    return StoredAdvantages(replace(advantages, per_token=None, value_targets=None), stored)
