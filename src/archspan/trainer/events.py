"""What a callback is given, and what it can ask for."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import SupportsFloat

from archspan.errors import UserError
from archspan.trainer.groups import Group
from archspan.trainer.hooks import Callback
from archspan.trainer.metrics import Metrics


class Event:
    def __init__(
        self, step: int, metrics: Metrics, groups: Sequence[Group] = (), path: Path | None = None
    ) -> None:
        self.step = step
        self.groups = groups  # those that the step trained on
        self.path = path  # of the checkpoint, after a save
        self.logged: Metrics = {}
        self.stopped_by: str | None = None
        self._metrics = {"step": step} | metrics
        self._listener = ""

    @property
    def metrics(self) -> Mapping[str, float]:
        """The step's, with what callbacks have logged so far."""
        return MappingProxyType(self._metrics | self.logged)

    def log(self, metrics: Mapping[str, SupportsFloat] | None = None, /, **more: SupportsFloat) -> None:
        """Add numbers to the step's metrics."""
        for name, value in {**(metrics or {}), **more}.items():
            if name in self._metrics:
                raise ValueError(f"The step already has the metric {name}. Log it under another name.")
            if not isinstance(name, str) or not isinstance(value, SupportsFloat):
                raise TypeError(f"A metric is a name and a number, not {name!r} and {value!r:.60}.")
            self.logged[name] = float(value)

    def stop(self) -> None:
        """End the run with this step."""
        self.stopped_by = self.stopped_by or self._listener

    def send(self, kind: str, callbacks: Sequence[Callback]) -> None:
        for callback in callbacks:
            if kind in callback.methods:
                self._listener = callback.name
                result = callback.call(callback.methods[kind], self)
                if result is True or isinstance(result, dict):
                    raise UserError(
                        f"{callback.name} returned {result!r:.60}, which has no effect. "
                        "Call event.log(metrics) or event.stop()."
                    )
