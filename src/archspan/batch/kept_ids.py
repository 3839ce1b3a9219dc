"""The sampling mask: for each token, the ids that top-k and top-p left to draw it from."""

from collections.abc import Sequence

import numpy

NO_ID = -1  # pads a row. A token that was not sampled has only these.


def join_kept_ids(parts: Sequence[numpy.ndarray]) -> numpy.ndarray:
    """One after the other. They can differ in width, since a server keeps all ids that tie with the k-th."""
    width = max(part.shape[1] for part in parts)
    padded = [numpy.pad(part, ((0, 0), (0, width - part.shape[1])), constant_values=NO_ID) for part in parts]
    return numpy.concatenate(padded)
