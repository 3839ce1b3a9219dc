"""An update as the ranks were asked for it, for whoever may want to keep its batch."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from archspan.batch.archive import write_episodes
from archspan.batch.handles import Fetcher, Handle
from archspan.engine.protocol import Loss
from archspan.files import sync, wait_until_visible
from archspan.workers.passes import Pass, PassResult


@dataclass
class Update:
    role: str
    handles: list[Handle]  # with the columns that it read, as they then were
    request: Pass
    loss: Loss
    lr: float
    result: PassResult | None = None


class Watcher(Protocol):
    def before_update(self, update: Update) -> None: ...

    def after_update(self, update: Update) -> None:
        """Unless it raised an error."""


class WrittenPart(NamedTuple):
    rows: list[int]  # of its episodes
    error: str | None = None


def write_part(path: Path, handles: list[Handle]) -> WrittenPart:
    """A failure is given back, since a rank that raises counts as broken."""
    try:
        episodes = list(map(Fetcher(), handles))
        wait_until_visible(path.parent)
        write_episodes(path, episodes)
        sync(path)
    except Exception as error:
        return WrittenPart([], f"{path.name} was not written: {error}")
    return WrittenPart([episode.prompt.row for episode in episodes])
