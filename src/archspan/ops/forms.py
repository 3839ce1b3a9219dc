"""Chooses among an operation's fast forms, by comparing each with the operation's definition.

A wrong backward kernel shows in no log-prob. So no fast form is used until it has passed this check on the
device, number format and sizes that it is asked for.
"""

import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

# Of the definition's norm, and twice this of its largest value. Rounding gives about a fifth of it.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.02}
DEFINITION = "its plain definition"


class Mismatch(Exception):
    """A fast form's result is not the definition's."""


@dataclass(frozen=True)
class Choice:
    operation: str
    form: str
    failures: tuple[str, ...]  # a line for each faster form that gave way


_chosen: dict[tuple[str, torch.device, Hashable], object] = {}  # by operation, device and signature
choices: list[Choice] = []
_reported: set[str] = set()
_warned: set[str] = set()
_logger = logging.getLogger(__name__)


def choose[Form](
    operation: str,
    signature: Hashable,
    device: torch.device,
    fast_forms: Callable[[], Mapping[str, Form]],
    check: Callable[[Form], None],
    fallback: Form,
    fallback_name: str = DEFINITION,
) -> Form:
    """The first of `fast_forms` for which `check` does not raise. The answer is kept for each signature."""
    key = (operation, device, signature)
    if key not in _chosen:
        forms = fast_forms()
        names = [*forms, fallback_name]
        failures: list[str] = []
        for name, form in forms.items():
            try:
                _run_apart(partial(check, form), device)
                break
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                failures.append(_failure(operation, name, names[len(failures) + 1], error))
        name = names[len(failures)]
        _chosen[key] = forms.get(name, fallback)
        choices.append(Choice(operation, name, tuple(failures)))
        warn(failures)
    return _chosen[key]  # type: ignore[return-value]


def _failure(operation: str, form: str, successor: str, error: Exception) -> str:
    reason = f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]
    return f"{operation}: {form} gives way to {successor} ({reason})."


def give_way(operation: str, form: str, successor: str, error: Exception) -> None:
    """For a form that its user has checked itself."""
    line = _failure(operation, form, successor, error)
    choices.append(Choice(operation, successor, (line,)))
    warn([line])


def forget(operation: str | None = None) -> None:
    """Check an operation's forms, or all operations', again at their next use."""
    for key in list(_chosen):
        chosen_for, _, _ = key
        if operation is None or operation == chosen_for:
            del _chosen[key]
    choices[:] = [choice for choice in choices if operation not in (None, choice.operation)]
    if operation is None:
        _reported.clear()
        _warned.clear()


def new_failures() -> list[str]:
    """The lines about forms that gave way, each given once."""
    lines = dict.fromkeys(line for choice in choices for line in choice.failures if line not in _reported)
    _reported.update(lines)
    return list(lines)


def warn(lines: Iterable[str]) -> None:
    """Log each line once, be it this process's own or a rank's. Unless logging is set up, it goes to stderr."""
    for line in lines:
        # Any other error, such as a missing compiler, would be the same for every operation.
        cause = line if f"({Mismatch.__name__}: " in line else line.partition(": ")[2]
        if cause not in _warned:
            _warned.add(cause)
            _logger.warning(line)


def has_given_way(operation: str, form: str) -> bool:
    """For any signature so far."""
    start = f"{operation}: {form} gives way"
    return any(line.startswith(start) for choice in choices for line in choice.failures)


def _run_apart(check: Callable[[], None], device: torch.device) -> None:
    """The caller is inside a model. A new thread is free of its autograd mode and saved-tensor hooks."""

    def run() -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with torch.autograd.set_multithreading_enabled(False):
            check()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()


def random_tensors(
    shapes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device, seed: int = 0
) -> list[Tensor]:
    """From a generator of their own, so that a check changes no run's draws."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(tuple(shape), generator=generator).to(dtype).to(device) for shape in shapes]


def require_close(found: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    """`dtype` is the format that the fast form's inputs had."""
    for index, (ours, exact) in enumerate(zip(found, expected, strict=True)):
        if ours.shape != exact.shape:
            raise Mismatch(f"result {index} has the shape {list(ours.shape)}, not {list(exact.shape)}")
        exact = exact.detach().float()
        error = ours.detach().float() - exact
        overall = error.norm() / exact.norm().clamp(min=1e-20)
        worst = error.abs().max() / exact.abs().max().clamp(min=1e-20)
        relative = torch.maximum(overall, worst / 2).item()
        if not relative <= TOLERANCE[dtype]:
            raise Mismatch(f"result {index} is off by {relative:.2g}")


def require_same_function(
    fast: Callable[..., Tensor], definition: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> None:
    """In value and in every input's gradient, with the definition in float32."""
    dtype = inputs[0].dtype

    def value_and_gradients(function: Callable[..., Tensor], precision: torch.dtype) -> list[Tensor]:
        leaves = [tensor.to(precision, copy=True).requires_grad_() for tensor in inputs]
        out = function(*leaves)
        (grad,) = random_tensors([out.shape], dtype, out.device, seed=1)
        return [out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))]

    require_close(value_and_gradients(fast, dtype), value_and_gradients(definition, torch.float32), dtype)
