"""Linear layers that read the same input as one matmul, of which this rank has some rows or some columns."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from archspan.bridge.lora import Lora, factor_name
from archspan.device import to_device
from archspan.ops.packed_weight import PackedWeight, can_pack
from archspan.rollout.sampler.parallel import TensorParallel
from archspan.rollout.sampler.weights import Weights

Rows = range | list[int]


@dataclass(frozen=True)
class Builder:
    """What our layers need to take the place of transformers' own, whose parameters have no memory."""

    weights: Weights
    names: dict[Tensor, str]  # of those parameters
    parallel: TensorParallel
    lora: Lora | None
    # The weights whose adapters are kept apart. Merged in bfloat16, most would round away.
    adapted: Collection[str]

    def rows_of(self, parameter: Tensor, rows: Rows) -> nn.Parameter:
        """This rank's."""
        own = self.weights.new((len(rows), *parameter.shape[1:]), parameter.dtype)
        self.weights.expect(self.names[parameter], parameter, lambda whole: own.copy_(_take(whole, rows)))
        return own


class Part(NamedTuple):
    linear: nn.Linear
    rows: Rows | None = None  # all, if not given


def _slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


def _take(whole: Tensor, rows: Rows) -> Tensor:
    if isinstance(rows, range):
        return whole[_slice(rows)]
    return whole.index_select(0, to_device(torch.tensor(rows), whole.device))


class Projection(nn.Module):
    def __init__(self, builder: Builder, parts: Sequence[Part], columns: range | None = None) -> None:
        """With `columns` each rank's result is a partial sum, and the ranks add theirs up."""
        super().__init__()
        self.parallel = TensorParallel() if columns is None else builder.parallel
        first = parts[0].linear.weight
        self.columns = range(first.shape[1]) if columns is None else columns
        self.sources = [range(linear.out_features) if rows is None else rows for linear, rows in parts]
        self.shape = (sum(map(len, self.sources)), len(self.columns))
        self.packed: PackedWeight | None = None
        self.bias: Tensor | None = None
        self.lora_a: Tensor | None = None
        self.lora_b: Tensor | None = None
        names = [builder.names[linear.weight] for linear, _ in parts]
        if builder.lora and any(name in builder.adapted for name in names):
            self._expect_adapters(builder, builder.lora, parts)
        self._expect_weights(builder, parts)
        if parts[0].linear.bias is not None:
            self._expect_biases(builder, parts)

    def _target(self, index: int) -> slice:
        start = sum(map(len, self.sources[:index]))
        return slice(start, start + len(self.sources[index]))

    def _expect_weights(self, builder: Builder, parts: Sequence[Part]) -> None:
        """A CPU keeps them only in the order in which its matmul reads them."""
        weights, dtype = builder.weights, parts[0].linear.weight.dtype
        is_packed = self.lora_a is None and can_pack(dtype, weights.device)
        if is_packed:
            self.arrived: dict[int, Tensor] = {}
            weights.on_release.append(self._drop_packed)
        else:
            self.weight = weights.new(self.shape, dtype)
        for index, (linear, _) in enumerate(parts):
            loader = self._load_packed if is_packed else self._load_weight
            weights.expect(builder.names[linear.weight], linear.weight, partial(loader, index))

    def _own(self, index: int, weight: Tensor) -> Tensor:
        return _take(weight, self.sources[index])[:, _slice(self.columns)]

    def _load_weight(self, index: int, weight: Tensor) -> None:
        self.weight[self._target(index)] = self._own(index, weight)

    def _load_packed(self, index: int, weight: Tensor) -> None:
        self.arrived[index] = self._own(index, weight).clone()  # the stream may use its buffer again
        if len(self.arrived) == len(self.sources):
            pieces = [self.arrived.pop(index) for index in range(len(self.sources))]
            self.packed = PackedWeight(torch.cat(pieces) if len(pieces) > 1 else pieces[0].contiguous())

    def _drop_packed(self) -> None:
        self.packed, self.arrived = None, {}

    def _expect_biases(self, builder: Builder, parts: Sequence[Part]) -> None:
        bias = builder.weights.new(self.shape[:1], parts[0].linear.bias.dtype)

        def load(index: int, values: Tensor) -> None:
            bias[self._target(index)] = _take(values, self.sources[index])

        for index, (linear, _) in enumerate(parts):
            builder.weights.expect(builder.names[linear.bias], linear.bias, partial(load, index))
        if self.parallel.rank == 0:  # the sum over the ranks must hold it once
            self.bias = bias

    def _expect_adapters(self, builder: Builder, lora: Lora, parts: Sequence[Part]) -> None:
        """Each part has a band of the inner axis, and zeros in the others' bands."""
        weights, dtype = builder.weights, parts[0].linear.weight.dtype
        lora_a = self.lora_a = weights.new((len(parts) * lora.rank, self.shape[1]), dtype)
        lora_b = self.lora_b = weights.new((self.shape[0], len(parts) * lora.rank), dtype)
        self.lora_scale = lora.scale

        def band(index: int) -> slice:
            return slice(index * lora.rank, (index + 1) * lora.rank)

        def load_a(index: int, factor: Tensor) -> None:
            lora_a[band(index)] = factor[:, _slice(self.columns)]

        def load_b(index: int, factor: Tensor) -> None:
            lora_b[self._target(index), band(index)] = _take(factor, self.sources[index])

        for index, (linear, _) in enumerate(parts):
            name, weight = builder.names[linear.weight], linear.weight
            if name in builder.adapted:
                like_a, like_b = (
                    weight.new_empty(lora.rank, weight.shape[1]),
                    weight.new_empty(len(weight), lora.rank),
                )
                weights.expect(factor_name(name, "A"), like_a, partial(load_a, index))
                weights.expect(factor_name(name, "B"), like_b, partial(load_b, index))

    def forward(self, hidden: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual` is added within the matmul, and may be overwritten."""
        if self.parallel.rank > 0:
            residual = None
        if self.packed:
            return self.parallel.sum_(self.packed.linear(hidden, self.bias, residual))
        if self.lora_a is None and residual is None:
            return self.parallel.sum_(functional.linear(hidden, self.weight, self.bias))
        rows = hidden.flatten(0, -2)
        if self.lora_a is None or self.lora_b is None:
            assert residual is not None
            out, residual = residual.flatten(0, -2), None
        else:  # the matmul adds the change before it rounds. Added to a rounded output, a small one would be lost.
            out = functional.linear(functional.linear(rows, self.lora_a) * self.lora_scale, self.lora_b)
        out.addmm_(rows, self.weight.T)
        for addend in (self.bias, residual):
            if addend is not None:
                out += addend
        return self.parallel.sum_(out).unflatten(0, hidden.shape[:-1])


class Head(nn.Module):
    """Each rank computes the logits of its part of the vocabulary, and all get the whole."""

    def __init__(self, builder: Builder, linear: nn.Linear, embedding: Tensor | None) -> None:
        """`embedding` is our own, if the head is tied to it."""
        super().__init__()
        self.parallel, self.vocab_size = builder.parallel, linear.out_features
        self.rows = builder.parallel.share(self.vocab_size)
        self.tied = self.projection = None
        if embedding is not None and linear.bias is None and not can_pack(embedding.dtype, embedding.device):
            self.tied = embedding
        else:
            self.projection = Projection(builder, [Part(linear, self.rows)])

    def forward(self, hidden: Tensor) -> Tensor:
        if self.projection:
            own = self.projection(hidden)
        else:
            assert self.tied is not None
            own = functional.linear(hidden, self.tied[_slice(self.rows)])
        if self.parallel.size == 1:
            return own
        return self.parallel.sum_(functional.pad(own, (self.rows.start, self.vocab_size - self.rows.stop)))
