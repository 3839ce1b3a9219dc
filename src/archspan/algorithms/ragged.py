"""A tensor of [episodes, tokens] that does not store its padding.

It holds the episodes' tokens in one row, and for each episode the one value that fills its padding. The operations
in `HANDLERS` keep that form, and give what they would give on the padded tensor. At any other operation it turns
into the padded tensor for good, so that views of it and writes to it mean what they always do.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, Self

import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from archspan.algorithms.segments import Block, Segments

Function = Callable[..., Any]  # of torch's, with whatever arguments a user gave it


class Ragged(Tensor):
    def __new__(cls, segments: Segments, padding: Tensor, *_: object) -> Self:
        return Tensor._make_wrapper_subclass(cls, segments.shape, dtype=padding.dtype, device=padding.device)

    def __init__(self, segments: Segments, padding: Tensor, load: Callable[[], Tensor]) -> None:
        """`padding` is [episodes, 1], and sets the dtype. `load` gives the tokens, in any dtype, when first needed."""
        self.segments, self.padding, self._load = segments, padding, load
        self.padded: Tensor | None = None
        self.may_have_changed = False  # until then, it only reads what `load` gave

    @cached_property
    def stored(self) -> Tensor:
        tokens = self._load()
        if tokens.shape != (self.segments.tokens,):
            raise ValueError(f"The episodes have {self.segments.tokens} tokens, not {list(tokens.shape)}.")
        return tokens

    def read(self, block: Block) -> Tensor:
        """The block's tokens, in one row."""
        if self.padded is not None:
            return self.padded.detach()[block.episodes][self.segments.is_token(block)]
        return self._read_stored(block).to(self.padding.dtype)

    def _read_stored(self, block: Block) -> Tensor:
        return self.stored[block.tokens]

    def pad(self) -> Tensor:
        if self.padded is None:
            padded = self.padding.expand(self.segments.shape).clone()
            for block in self.segments.blocks:
                padded[block.episodes].masked_scatter_(self.segments.is_token(block), self.read(block))
            self.padded, self.may_have_changed = padded, True
        return self.padded

    def make_writable(self) -> None:
        """After this, `read` gives views of storage that nothing else holds."""
        if not self.may_have_changed:
            self.stored = gather(self.segments, self.padding.dtype, self.read)
            self.may_have_changed = True

    @staticmethod
    def holding(segments: Segments, padding: Tensor, tokens: Tensor) -> "Ragged":
        """It takes `tokens` over, and may write to them."""
        ragged = Ragged(segments, padding, lambda: tokens)
        ragged.may_have_changed = True
        return ragged

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in HANDLERS and _is_compact([*args, *kwargs.values()]) and "out" not in kwargs:
            result = HANDLERS[func](func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return _on_padded(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, types: object, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Reached by the few calls that pass `__torch_function__` by, such as `torch.tensor`."""
        return _on_padded(func, args, kwargs or {})


class Repeated(Ragged):
    """`per_episode[:, None] * mask`, which needs no storage, and no mask until it is read."""

    def __new__(cls, segments: Segments, per_episode: Tensor, load_mask: Callable[[], Tensor]) -> Self:
        return super().__new__(cls, segments, per_episode)

    def __init__(self, segments: Segments, per_episode: Tensor, load_mask: Callable[[], Tensor]) -> None:
        super().__init__(segments, per_episode[:, None] * 0, load_mask)
        self.per_episode = per_episode

    def _read_stored(self, block: Block) -> Tensor:
        if self.may_have_changed:
            return super()._read_stored(block)
        return block.repeat(self.per_episode) * super()._read_stored(block)


def gather(segments: Segments, dtype: torch.dtype, compute: Callable[[Block], Tensor]) -> Tensor:
    """All blocks' results in one row."""
    tokens = torch.empty(segments.tokens, dtype=dtype)
    for block in segments.blocks:
        tokens[block.tokens] = compute(block)
    return tokens


def as_ragged(tensor: Tensor, segments: Segments) -> Ragged:
    """So that `read` works on a tensor of `segments.shape`, whichever kind it is."""
    if isinstance(tensor, Ragged) and tensor.segments is segments:
        return tensor
    ragged = Ragged(segments, tensor.new_zeros(len(tensor), 1), lambda: tensor)
    ragged.padded = tensor.pad() if isinstance(tensor, Ragged) else tensor
    ragged.may_have_changed = True
    return ragged


def selects_only_tokens(mask: Tensor) -> bool:
    """Whether `mask` is held without its padding, and is 0 there."""
    if not isinstance(mask, Ragged) or mask.padded is not None:
        return False
    return not mask.padding[mask.segments.padding_lengths > 0].any()


def _on_padded(func: Function, args: tuple, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Ragged, Ragged.pad, (args, kwargs))
    return func(*args, **kwargs)


def _is_compact(operands: list[object]) -> bool:
    """Whether the operands are all unpadded tensors of one batch, or have one value for each episode."""
    ragged = [operand for operand in operands if isinstance(operand, Ragged)]
    if not ragged:  # they are inside a list or a tuple
        return False
    segments = ragged[0].segments
    for operand in operands:
        if isinstance(operand, Ragged):
            if operand.padded is not None or operand.segments is not segments:
                return False
        elif isinstance(operand, Tensor):
            if operand.shape not in ((), (1,), (1, 1), (segments.shape[0], 1)) or operand.requires_grad:
                return False
        elif isinstance(operand, numpy.ndarray):
            return False
    return True


def _call(func: Function, args: tuple, kwargs: dict[str, Any], convert: Callable[[Tensor], Tensor]) -> Any:
    def converted(operand: object) -> object:
        return convert(operand) if isinstance(operand, Tensor) else operand

    return func(*map(converted, args), **{name: converted(value) for name, value in kwargs.items()})


def _at_padding(operand: Tensor) -> Tensor:
    return operand.padding if isinstance(operand, Ragged) else operand


def _at_tokens(block: Block, operand: Tensor) -> Tensor:
    if isinstance(operand, Ragged):
        return operand.read(block)
    if operand.ndim == 0:
        return operand
    if len(operand) == 1:
        return operand.reshape(1).expand(int(block.lengths.sum()))
    return block.repeat(operand[:, 0])


def _metadata(func: Function, *args: Any, **kwargs: Any) -> Any:
    def stand_in(operand: Tensor) -> Tensor:
        return operand.padding.expand(operand.segments.shape) if isinstance(operand, Ragged) else operand

    return _call(func, args, kwargs, stand_in)


def _elementwise(func: Function, *args: Any, **kwargs: Any) -> Any:
    first = next(operand for operand in (*args, *kwargs.values()) if isinstance(operand, Ragged))
    segments = first.segments
    padding = _call(func, args, kwargs, _at_padding)
    if not isinstance(padding, Tensor):  # as from `torch.where(condition)`
        return NotImplemented
    if padding is first.padding:  # a conversion that had nothing to do
        return first
    if not padding.is_cpu or padding.requires_grad:
        return NotImplemented
    tokens = gather(
        segments, padding.dtype, lambda block: _call(func, args, kwargs, partial(_at_tokens, block))
    )
    return Ragged.holding(segments, padding, tokens)


def _conversion(func: Function, source: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The result has the first operand's shape, whatever the others' are."""
    if isinstance(source, Ragged):
        return _elementwise(func, source, *args, **kwargs)
    return _metadata(func, source, *args, **kwargs)


def _in_place(func: Function, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(target, Ragged):
        return NotImplemented
    target.make_writable()
    _call(func, (target, *args), kwargs, _at_padding)
    for block in target.segments.blocks:
        _call(func, (target, *args), kwargs, partial(_at_tokens, block))
    return target


def _is_boolean(index: object) -> bool:
    return isinstance(index, Ragged) and index.dtype == torch.bool


def _select(func: Function, source: Tensor, mask: Any) -> Any:
    if not (isinstance(source, Ragged) and _is_boolean(mask) and selects_only_tokens(mask)):
        return NotImplemented
    blocks = source.segments.blocks
    counts = [int(numpy.count_nonzero(mask.read(block).numpy())) for block in blocks]
    selected = torch.empty(sum(counts), dtype=source.dtype)
    for block, part in zip(blocks, selected.split(counts), strict=True):
        tokens = source.read(block)
        part.copy_(tokens if len(part) == len(tokens) else tokens[mask.read(block)])
    return selected


def _assign(func: Function, target: Tensor, index: Any, value: object) -> Any:
    if not (isinstance(target, Ragged) and _is_boolean(index) and isinstance(value, int | float)):
        return NotImplemented
    target.masked_fill_(index, value)
    return None


def _reduce_rows(source: Ragged, operation: numpy.ufunc) -> Tensor:
    """Over dim 1, padding included."""
    segments = source.segments
    parts = [block.reduce(operation, source.read(block).numpy()) for block in segments.blocks]
    of_tokens = numpy.concatenate(parts)
    of_padding = source.padding[:, 0]
    if operation is numpy.add:
        of_padding = of_padding * segments.padding_lengths
    with numpy.errstate(all="ignore"):  # torch is silent about inf - inf
        of_both = operation(of_tokens, of_padding.numpy())
    return torch.from_numpy(numpy.where(segments.padding_lengths.numpy() > 0, of_both, of_tokens))


def _first_index(source: Ragged, wanted: Tensor) -> Tensor:
    """Where each row first has its `wanted` value: at a token, or else where its padding starts."""
    parts = []
    for block in source.segments.blocks:
        tokens = source.read(block)
        is_wanted = (tokens == block.repeat(wanted)) | tokens.isnan()  # a NaN is both largest and smallest
        positions = numpy.where(is_wanted.numpy(), block.positions(), block.lengths.repeat(block.lengths))
        parts.append(block.reduce(numpy.minimum, positions))
    return torch.from_numpy(numpy.concatenate(parts))


def _reduction(
    func: Function, source: Any = None, dim: Any = None, keepdim: bool = False, **more: Any
) -> Any:
    name = func.__name__
    if more or not isinstance(source, Ragged):
        return NotImplemented
    if isinstance(dim, Tensor):  # `torch.max(a, b)`
        return _elementwise(func, source, dim)
    if dim not in (None, 1, -1) or source.dtype not in REDUCED_DTYPES or (dim is None and keepdim):
        return NotImplemented
    if name == "mean" and not source.is_floating_point():
        return NotImplemented
    rows = _reduce_rows(source, REDUCTIONS[name])
    if name == "mean":
        rows = rows / source.shape[1]
    if dim is None:
        return func(rows)
    shape = (-1, 1) if keepdim else (-1,)
    if name in ("max", "min"):
        values_and_indices = (rows.reshape(shape), _first_index(source, rows).reshape(shape))
        return getattr(torch.return_types, name)(values_and_indices)
    return rows.reshape(shape)


def _functions(names: Iterable[str]) -> list[Function]:
    """Both `torch.name` and `Tensor.name`, where they are functions."""
    found = [getattr(owner, name, None) for name in names for owner in (torch, Tensor)]
    return [function for function in found if callable(function)]


REDUCED_DTYPES = (torch.float64, torch.float32, torch.int64, torch.bool)
REDUCTIONS: dict[str, numpy.ufunc] = {
    "sum": numpy.add,
    "mean": numpy.add,
    "max": numpy.maximum,
    "amax": numpy.maximum,
    "min": numpy.minimum,
    "amin": numpy.minimum,
    "any": numpy.logical_or,
    "all": numpy.logical_and,
}
ELEMENTWISE = [
    *("add", "sub", "mul", "div", "true_divide", "pow", "neg", "abs", "sign", "square", "reciprocal"),
    *("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "relu", "floor", "ceil", "round"),
    *("clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum", "where", "masked_fill", "nan_to_num"),
    *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
    *("clone", "zeros_like", "ones_like", "full_like", "empty_like"),
]
OPERATORS = ["add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor"]
CONVERSIONS = ["to", "type_as", "double", "float", "long", "int", "bool", "cpu"]
METADATA = ["size", "dim", "numel", "is_floating_point", "new_zeros", "new_ones", "new_full", "__len__"]
PROPERTIES = ["shape", "ndim", "dtype", "device", "requires_grad"]

# Each takes torch's function and its arguments, and gives NotImplemented for a case that needs the padding.
HANDLERS: dict[Function, Function] = {
    **dict.fromkeys(_functions(ELEMENTWISE), _elementwise),
    **dict.fromkeys(_functions(f"__{name}__" for name in OPERATORS), _elementwise),
    **dict.fromkeys(_functions(f"__r{name}__" for name in OPERATORS), _elementwise),
    **dict.fromkeys(_functions(["__eq__", "__invert__"]), _elementwise),
    **dict.fromkeys(_functions(f"{name}_" for name in ELEMENTWISE), _in_place),
    **dict.fromkeys(_functions(f"__i{name}__" for name in OPERATORS), _in_place),
    **dict.fromkeys([getattr(Tensor, name) for name in CONVERSIONS], _conversion),
    **dict.fromkeys(_functions(REDUCTIONS), _reduction),
    **dict.fromkeys(_functions(METADATA), _metadata),
    **dict.fromkeys([getattr(Tensor, name).__get__ for name in PROPERTIES], _metadata),
    Tensor.__getitem__: _select,
    Tensor.__setitem__: _assign,
}
