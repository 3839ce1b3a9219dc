"""The matmul at each step's end, against a stand-in for torch's allocator on a GPU that others share."""

from types import SimpleNamespace

import pytest
import torch

from archspan.workers import hardware
from archspan.workers.hardware import present_rate


@pytest.mark.parametrize(
    ("cached", "free", "rate"),
    [(0, 2, 1e12), (0, 1, None), (0, 0, None), (5, 0, 1e12)],
    ids=["room", "room for one matrix", "full", "room in the cache"],
)
def test_it_neither_fails_nor_changes_what_the_rank_holds(monkeypatch, cached, free, rate):
    allocator = SimpleNamespace(reserved=cached)

    def matmul(size, dtype):
        allocator.reserved = max(cached, min(2, cached + free))
        if allocator.reserved < 2:
            raise torch.OutOfMemoryError
        return 1e12

    monkeypatch.setattr(hardware, "current_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(hardware, "_best_matmul_rate", matmul)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: allocator.reserved)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(allocator, "reserved", 0))
    assert (present_rate(torch.bfloat16), allocator.reserved) == (rate, cached)
