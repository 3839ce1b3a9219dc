"""The order in which rows are trained on. Its whole state is one number, so it resumes anywhere."""

from functools import lru_cache

import numpy


@lru_cache(maxsize=64)  # each weighted source has an epoch in progress
def _permutation(size: int, seed: int, epoch: int) -> numpy.ndarray:
    # RandomState's stream is frozen, so a run resumes in the same order after numpy is upgraded.
    return numpy.random.RandomState(numpy.random.PCG64([seed, epoch])).permutation(size)


def rows_at(position: int, count: int, size: int, seed: int, shuffle: bool) -> list[int]:
    """The `count` indices that follow the first `position` ones. A batch may span epochs."""
    rows = []
    for place in range(position, position + count):
        epoch, index = divmod(place, size)
        if shuffle:
            index = int(_permutation(size, seed, epoch)[index])
        rows.append(index)
    return rows
