"""The controller's side of what samples the responses. Requests do not pass through it."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from archspan.rollout.request import Completion, Request

SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.001, 0.05


def pause_since(started: float) -> None:
    """Between two looks at something that has been awaited since then. The longer that is, the less hurry."""
    time.sleep(min(max((time.monotonic() - started) / 50, SHORTEST_PAUSE_S), LONGEST_PAUSE_S))


class Backend(Protocol):
    @property
    def server_urls(self) -> Sequence[str]: ...

    def work(self, is_done: Callable[[], bool]) -> Iterator[bool]:
        """Keep the samplers going until `is_done`. Yields often, and says whether they were sampling."""

    def probe(self, requests: Sequence[Request]) -> list[Completion]:
        """Sample now, ahead of all that is waiting, so that the answers come from the current weights."""

    def make_room(self) -> None:
        """The trainer is about to use the devices."""

    def resume(self) -> None:
        """The trainer is done with them, and has not changed the weights."""

    def load_weights(self, version: int) -> None:
        """Take the actor's weights after `version` steps. Nothing computed with the old ones is used again."""

    def take_idle_share(self) -> float | None:
        """Of the samplers' time since the last call, if they have devices that the trainer does not use."""

    def close(self) -> None: ...


class Ranks(Protocol):
    """What the built-in back end needs of the trainer's ranks."""

    def sample(self, is_done: Callable[[], bool]) -> Iterator[bool]: ...

    def probe(self, requests: Sequence[Request]) -> list[Completion]: ...

    def refresh_sampler(self, version: int) -> None: ...

    def release_sampler(self) -> None: ...


class Builtin:
    """The trainer's own ranks sample, whenever the controller is waiting for episodes."""

    server_urls = ()

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.version = ranks, 0

    def work(self, is_done: Callable[[], bool]) -> Iterator[bool]:
        return self.ranks.sample(is_done)

    def probe(self, requests: Sequence[Request]) -> list[Completion]:
        return self.ranks.probe(requests)

    def make_room(self) -> None:
        self.ranks.release_sampler()

    def resume(self) -> None:
        self.ranks.refresh_sampler(self.version)

    def load_weights(self, version: int) -> None:
        self.version = version
        self.ranks.refresh_sampler(version)

    def take_idle_share(self) -> None:
        return None

    def close(self) -> None:
        pass
