"""A ragged tensor against torch's own padded one."""

import copy
import random

import numpy
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from archspan.algorithms import segments as segments_module
from archspan.algorithms.ragged import Ragged, Repeated
from archspan.algorithms.segments import Segments

# x and y are [episodes, tokens], and c is [episodes, 1].
COMPACT = [
    *("x + y", "x - c", "c - x", "2 - x", "x * y", "c * x", "x / y", "1 / x", "c / x", "x ** 2", "2 ** x", "-x"),
    *("abs(x)", "x.sign()", "torch.exp(x)", "x.log()", "x.clamp(-1, 0.5)", "x.clamp(min=c)", "x.nan_to_num(0, 1, -1)"),
    *("torch.where(x > y, x, c)", "torch.where(c > 0, x, 0)", "x.masked_fill(y <= 0, 3)", "torch.max(x, y)"),
    *("((x > 0) & ~(y == 0) | (x != y)).double()", "torch.full_like(x, 2)", "torch.ones_like(x)", "x.double()"),
    *("x.clamp(-1, 1).round().float().to(y)", "(x < 1).long() * c", "x * torch.tensor([2.0])", "x * numpy.float64(2)"),
    *("x.add_(y)", "x.clamp_(max=c)", "x.__imul__(c)", "x.__itruediv__(2)", "x.__isub__(y)", "x.clone()"),
    *("x.__setitem__(y > 0, 0.5) or x", "x - x.amax(1, keepdim=True)", "x * c.type_as(x)", "x * x.shape[1] / len(x)"),
]  # fmt: skip
RESULTS = [
    *("x.sum(1)", "x.sum()", "torch.sum(x, dim=-1, keepdim=True)", "x.mean(1)", "x.mean()", "x.max()", "x.amin(1)"),
    *("tuple(x.max(1))", "x.min(dim=1, keepdim=True).indices", "(x > 0).sum(1)", "(x > 0).any(1)", "x.all()"),
    *("x.any()", "(x > 0).max(1).indices", "x[mask > 0]", "x.new_zeros(x.size(0))", "(x > 0).float().mean(1)"),
]  # fmt: skip
PADDED = [
    *("x.cumsum(1)", "x.flip(1)", "x * torch.arange(x.shape[1])", "x - x.sum(0)", "x[:, 0].add_(1)[:, None] * x"),
    *("torch.stack([x, y]).sum(0)", "x.__setitem__((0, 0), 4) or x", "torch.from_numpy(numpy.asarray(x))"),
    *("x + x[y == 0].sum()", "x + torch.where(x > 0)[0].sum()", "torch.add(x, 1, out=y)", "x.T.T", "x.detach()"),
    *("torch.as_tensor(x, dtype=torch.float64)", "torch.tensor(x.tolist()).double()", "copy.deepcopy(x)"),
    *("torch.zeros(x.shape).double().add_(x)", "x + x.sum((0, 1))", "x + x.sum(axis=1)[:, None]"),
]  # fmt: skip


def start(seed):
    """The same three tensors, ragged and padded."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 2 + seed % 9, [1 + seed % 5], generator=generator)
    segments, zeros = Segments(lengths), torch.zeros(len(lengths), 1).double()
    values = torch.randint(-4, 5, [segments.tokens], generator=generator) / 2
    mask = torch.rand(segments.tokens, generator=generator) > 0.3
    column = torch.randint(-2, 3, zeros.shape, generator=generator).double()
    ragged = [Ragged(segments, zeros.clone(), lambda: values), Ragged(segments, zeros.clone(), lambda: mask)]
    padded = [pad_sequence(flat.split(lengths.tolist()), True).double() for flat in (values, mask)]
    ragged.append(Repeated(segments, column[:, 0].clone(), lambda: mask))
    padded.append(column * padded[1])
    return ragged, padded, column


def assert_same(ours, theirs, program):
    torch.testing.assert_close(ours, theirs, equal_nan=True, msg=lambda text: f"{program}: {text}")


@pytest.mark.parametrize("operations", [COMPACT, COMPACT + PADDED], ids=["compact", "any"])
def test_random_programs_give_what_padded_tensors_give(operations, monkeypatch):
    monkeypatch.setattr(segments_module, "BLOCK_TOKENS", 7)
    for seed in range(250):
        ragged, padded, column = start(seed)
        masks, chance, program = (ragged[1].clone(), padded[1].clone()), random.Random(seed), []
        for _ in range(5):
            x, y = chance.randrange(len(ragged)), chance.randrange(len(ragged))
            operation, result = chance.choice(operations), chance.choice(RESULTS)
            program.append((seed, operation, x, y, result))
            results = []
            for tensors, mask in zip((ragged, padded), masks, strict=True):
                names = {"torch": torch, "numpy": numpy, "copy": copy, "c": column, "mask": mask}
                tensors.append(eval(operation, names | {"x": tensors[x], "y": tensors[y]}))
                results.append(eval(result, names | {"x": tensors[-1]}))
            assert_same(*results, program)
        if operations is COMPACT:
            assert all(isinstance(tensor, Ragged) and tensor.padded is None for tensor in ragged), program
        for ours, theirs in zip(ragged, padded, strict=True):
            assert_same(ours.pad() if isinstance(ours, Ragged) else ours, theirs, program)


def test_what_was_loaded_is_never_written_to():
    tokens = torch.ones(3, dtype=torch.float64)
    ragged = Ragged(Segments(torch.tensor([1, 2])), torch.zeros(2, 1).double(), lambda: tokens)
    ragged += 1
    assert (ragged.tolist(), tokens.tolist()) == ([[2, 1], [2, 2]], [1, 1, 1])


def test_tokens_that_do_not_match_the_lengths():
    with pytest.raises(ValueError, match="have 3 tokens"):
        Ragged(Segments(torch.tensor([1, 2])), torch.zeros(2, 1), lambda: torch.ones(4)).sum()
    with pytest.raises(ValueError, match="needs a token"):
        Segments(torch.tensor([1, 0]))
