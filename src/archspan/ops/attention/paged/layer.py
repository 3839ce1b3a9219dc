"""All that a paged kernel needs to know of a layer."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from archspan.ops.attention.kernel import Scoring
from archspan.ops.attention.paged.batch import Widths


@dataclass(frozen=True)
class PagedLayer:
    key_heads: int
    sharing: int  # query heads for each key head
    widths: Widths
    scoring: Scoring
    window: int | None
    dtype: torch.dtype
    block_size: int
    has_sinks: bool = False

    def with_window(self, window: int | None) -> Self:
        return replace(self, window=window)
