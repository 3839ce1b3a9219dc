"""The experts that a sampler chose, as an array [tokens, expert layers, chosen]."""

from typing import NamedTuple

import numpy


def routes_dtype(experts: int) -> numpy.dtype:
    """The narrowest whose largest value names no expert, and so can mean that a choice is unknown."""
    return numpy.dtype(numpy.uint8 if experts < 256 else numpy.uint16)


def unknown_routes(tokens: int, like: numpy.ndarray) -> numpy.ndarray:
    return numpy.full((tokens, *like.shape[1:]), numpy.iinfo(like.dtype).max, like.dtype)


class Routes(NamedTuple):
    """Of consecutive tokens of one sequence."""

    start: int
    choices: numpy.ndarray

    @property
    def stop(self) -> int:
        return self.start + len(self.choices)

    def before(self, stop: int) -> "Routes":
        return Routes(self.start, self.choices[: max(0, stop - self.start)])


def join_routes(first: Routes | None, second: Routes | None) -> Routes | None:
    """A token that both have keeps its first route, under which the token after it was drawn."""
    if first is None or second is None:
        return first or second
    gap = unknown_routes(max(0, second.start - first.stop), first.choices)
    rest = second.choices[max(0, first.stop - second.start) :]
    return Routes(first.start, numpy.concatenate([first.choices, gap, rest]))
