"""Turns an element-wise definition into a fast form with torch.compile: one compilation for all lengths."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, update_wrapper
from math import prod
from typing import Any

import torch
from torch import Tensor

from archspan.ops import forms, recompute
from archspan.ops.compiled import Compiled, Outputs

# A CPU compiles for a large tensor, or for rows as wide as a real model's. A toy is done before it would pay.
CPU_MIN_ELEMENTS = 1 << 17
CPU_MIN_WIDTH = 512
PROBE_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 23}
PROBE_SIZES = (203, 37, 5, 41, 7, 11)  # of the further axes that vary, in the order of their first use


@dataclass(frozen=True)
class Form:
    forward: Callable[..., Outputs]  # of the arguments
    backward: Callable[..., Outputs]  # of the arguments, then the outputs' gradients


class Fused:
    """A definition that is called like the function itself, with positional arguments.

    Only its inputs are saved for the backward pass, which is derived from the same definition.
    """

    def __init__(
        self,
        definition: Callable[..., Any],
        varying: Mapping[str, int | str],
        differentiable: Sequence[str],
        part: str | None,
        probe: Callable[[list[Tensor]], object] | None,
    ) -> None:
        update_wrapper(self, definition)
        names = list(inspect.signature(definition).parameters)
        self.definition = definition
        self.part = part
        self.adjust_probe = probe
        self.varying = [_labelled_axes(varying.get(name, 0)) for name in names]
        self.differentiable = [names.index(name) for name in differentiable]
        self.plain = Form(self._forward, self._backward)

    def __call__(self, *arguments: Any) -> Any:
        form = self._form(arguments)
        needs_grad = torch.is_grad_enabled() and any(
            arguments[index].requires_grad for index in self._with_gradients(arguments)
        )
        if needs_grad:
            outputs = _SavesInputs.apply(self, form, *arguments)
            recompute.offer(self.part, outputs, form.forward, arguments)
        else:
            outputs = form.forward(*arguments)
        return outputs[0] if len(outputs) == 1 else outputs

    def _with_gradients(self, arguments: Sequence[Any]) -> list[int]:
        return [index for index in self.differentiable if arguments[index] is not None]

    def _forward(self, *arguments: Any) -> Outputs:
        outputs = self.definition(*arguments)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def _backward(self, *arguments_and_grads: Any) -> Outputs:
        arguments = arguments_and_grads[: len(self.varying)]
        grads = arguments_and_grads[len(self.varying) :]
        indices = self._with_gradients(arguments)

        def forward(*leaves: Tensor) -> Outputs:
            merged = list(arguments)
            for index, leaf in zip(indices, leaves, strict=True):
                merged[index] = leaf
            return self._forward(*merged)

        differentiated = [arguments[index] for index in indices]
        vjp = torch.func.vjp(forward, *differentiated)[1]
        return vjp(grads)

    def _form(self, arguments: Sequence[Any]) -> Form:
        first = arguments[0]
        if (
            first.is_cpu
            and first.numel() < CPU_MIN_ELEMENTS
            and prod(self._fixed_sizes(first)) < CPU_MIN_WIDTH
        ):
            return self.plain
        signature = list(arguments)
        has_short_axis = False
        for index, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                shape = list(argument.shape)
                for axis in self.varying[index]:
                    if shape[axis] < 2:
                        has_short_axis = True
                    shape[axis] = -1
                signature[index] = (argument.dtype, *shape)
        form = forms.choose(
            self.definition.__name__,
            tuple(signature),
            first.device,
            lambda: {"torch.compile": self._compile()},
            partial(self._check, arguments),
            self.plain,
        )
        return self.plain if has_short_axis else form  # torch would compile again for a length of 0 or 1

    def _fixed_sizes(self, first: Tensor) -> list[int]:
        return [size for axis, size in enumerate(first.shape) if axis not in self.varying[0]]

    def _compile(self) -> Form:
        name = self.definition.__name__
        return Form(
            Compiled(self._forward, name, self.varying),
            Compiled(self._backward, f"{name}_backward", self.varying),
        )

    def _check(self, arguments: Sequence[Any], form: Form) -> None:
        probe = self._probe(arguments)
        exact = [_copy(argument, torch.float32) for argument in probe]
        found, expected = form.forward(*probe), self._forward(*exact)
        if self.differentiable:
            grads = [forms.random_tensors([out.shape], out.dtype, out.device, 1)[0] for out in found]
            found += form.backward(*probe, *grads)
            expected += self._backward(*exact, *(grad.float() for grad in grads))
        if not found:  # it works in place, on its first argument
            found, expected = (probe[0],), (exact[0],)
        is_rounded = any(tensor.dtype == torch.bfloat16 for tensor in (*found, arguments[0]))
        forms.require_close(found, expected, torch.bfloat16 if is_rounded else torch.float32)

    def _probe(self, arguments: Sequence[Any]) -> list[Any]:
        """Random arguments of the same kind. Integers can index any varying axis, and the first's last."""
        first = arguments[0]
        labels = list(dict.fromkeys(label for axes in self.varying for label in axes.values()))
        sizes = dict(zip(labels[1:], PROBE_SIZES, strict=False))
        if labels:
            row_elements = prod(self._fixed_sizes(first)) * max(sizes.values(), default=1)
            rows = PROBE_ELEMENTS[first.device.type] // row_elements
            sizes[labels[0]] = min(max(rows, 32), 2048) + 3  # so that it fills no kernel's blocks
        probe = list(arguments)
        for index, (argument, axes) in enumerate(zip(arguments, self.varying, strict=True)):
            if not isinstance(argument, Tensor):
                continue
            shape = [sizes[axes[axis]] if axis in axes else size for axis, size in enumerate(argument.shape)]
            if argument.is_floating_point():
                probe[index] = forms.random_tensors([shape], argument.dtype, first.device, index)[0]
            else:
                limit = min(len(probe[0]), probe[0].shape[-1], *sizes.values())
                values = torch.randint(limit, shape, generator=torch.Generator().manual_seed(index))
                probe[index] = values.to(first.device, argument.dtype)
        if self.adjust_probe:
            self.adjust_probe(probe)
        return probe


def fused(
    varying: Mapping[str, int | str],
    differentiable: Sequence[str] = (),
    part: str | None = None,
    probe: Callable[[list[Tensor]], object] | None = None,
) -> Callable[[Callable[..., Any]], Fused]:
    """`varying` says how many leading axes of an argument change from call to call, as tokens do.
    Where more than rows and columns vary, it gives each leading axis a letter, or a dot if it is fixed.

    `part` is the name under which the outputs can be recomputed. `probe` makes random arguments valid.
    """
    return lambda definition: Fused(definition, varying, differentiable, part, probe)


def _labelled_axes(axes: int | str) -> dict[int, str]:
    labels = "rc"[:axes] if isinstance(axes, int) else axes  # rows, then columns
    return {axis: label for axis, label in enumerate(labels) if label != "."}


def _copy(argument: object, dtype: torch.dtype) -> Any:
    if isinstance(argument, Tensor) and argument.is_floating_point():
        return argument.to(dtype, copy=True)
    return argument


class _SavesInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Fused, form: Form, *arguments: Any) -> Outputs:
        ctx.form, ctx.with_gradients = form, operation._with_gradients(arguments)
        ctx.constants = [None if isinstance(argument, Tensor) else argument for argument in arguments]
        ctx.save_for_backward(*(argument if isinstance(argument, Tensor) else None for argument in arguments))
        return form.forward(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        arguments = [
            constant if tensor is None else tensor
            for tensor, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)
        ]
        by_index = dict(zip(ctx.with_gradients, ctx.form.backward(*arguments, *grads), strict=True))
        return None, None, *(by_index.get(index) for index in range(len(arguments)))
