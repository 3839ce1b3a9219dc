"""A function under torch.compile, for any length of the axes that vary, at little cost for each call."""

import threading
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

GPU_LENGTH = 8192  # Inductor chooses its blocks and splits for the length that it is told to expect
OPTIONS = {"triton.mix_order_reduction": False}  # it holds for some lengths only

Outputs = tuple[Tensor, ...]


def kind_of(arguments: Sequence[object]) -> list[object]:
    return [(value.shape, value.dtype) if isinstance(value, Tensor) else value for value in arguments]


@dataclass(frozen=True)
class _Shortcut:
    """How a call reached Inductor's code. Another with arguments of the same kind would pass the same guards."""

    kind: list[object]
    graph: Callable[..., Sequence[Tensor]]
    inputs: Sequence[tuple[int | None, object]]  # each is the argument at an index, or else a length
    outputs: list[int]  # the function's, among the graph's

    def __call__(self, arguments: Sequence[object]) -> Outputs:
        results = self.graph(
            *[length if index is None else arguments[index] for index, length in self.inputs]
        )
        return tuple([results[index] for index in self.outputs])


class Compiled:
    """Every layer makes the same call, and Dynamo's checks can take longer than its kernels do.

    So a call like the last one goes straight to Inductor's code.
    """

    def __init__(
        self, function: Callable[..., Outputs], name: str, varying: Sequence[Mapping[int, str]]
    ) -> None:
        def region(*arguments: object) -> Outputs:
            return function(*arguments)

        self.varying = varying
        self.shortcut: _Shortcut | None = None
        self.last = threading.local()
        # torch keeps a few compilations for each code object, so each signature gets one of its own.
        code = region.__code__.replace(co_name=name)
        self.region = types.FunctionType(code, region.__globals__, name, None, region.__closure__)
        self.compiled: Callable[..., Outputs] | None = None

    def _watching_backend(
        self, module: torch.fx.GraphModule, examples: list[Tensor]
    ) -> Callable[..., object]:
        graph = torch._inductor.compile(module, [*examples], dict(OPTIONS))

        def watched(*inputs: object) -> object:
            results = graph(*inputs)
            self.last.call = graph, inputs, results
            return results

        return watched

    def __call__(self, *arguments: object) -> Outputs:
        prepared = [
            value.detach().contiguous() if isinstance(value, Tensor) else value for value in arguments
        ]
        shortcut = self.shortcut
        with torch.no_grad():
            if shortcut and shortcut.kind == kind_of(prepared):
                return shortcut(prepared)
            return self._through_dynamo(prepared)

    def _through_dynamo(self, arguments: list[object]) -> Outputs:
        for index, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                # After the arguments come the outputs' gradients, whose rows vary.
                axes = self.varying[index] if index < len(self.varying) else {0: "r"}
                for axis, label in axes.items():
                    hint = GPU_LENGTH if label == "r" and argument.is_cuda else None
                    torch._dynamo.mark_dynamic(argument, axis, hint_override=hint)
        if self.compiled is None:
            self.compiled = torch.compile(
                self.region, fullgraph=True, dynamic=False, backend=self._watching_backend
            )
        outputs = self.compiled(*arguments)
        if call := vars(self.last).pop("call", None):
            self.shortcut = _shortcut(arguments, outputs, *call)
        return outputs


def _shortcut(
    arguments: list[object],
    outputs: Outputs,
    graph: Callable[..., Sequence[Tensor]],
    inputs: Sequence[object],
    results: Sequence[Tensor],
) -> _Shortcut | None:
    """None unless the graph took only the arguments and their lengths, and gave all the outputs."""
    places = {id(value): index for index, value in enumerate(arguments) if isinstance(value, Tensor)}
    result_places = {id(result): index for index, result in enumerate(results)}
    if not all(id(value) in places or isinstance(value, int) for value in inputs):
        return None
    if not all(id(output) in result_places for output in outputs):
        return None
    sources = [(None, value) if isinstance(value, int) else (places[id(value)], None) for value in inputs]
    return _Shortcut(kind_of(arguments), graph, sources, [result_places[id(output)] for output in outputs])
