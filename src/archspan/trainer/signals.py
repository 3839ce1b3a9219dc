"""The first Ctrl-C or SIGTERM asks the run to save and stop. A second ends it at once."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

STOPS = (signal.SIGINT, signal.SIGTERM)

Handler = Callable[[int, FrameType | None], object] | int | None


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


class Signals:
    def __init__(self) -> None:
        self.received = 0
        self.handlers: dict[int, Handler] = {}  # those that were there before ours

    def defer(self) -> None:
        """From now until `restore`, a signal is only noted."""
        if threading.current_thread() is threading.main_thread():
            for number in STOPS:
                self.handlers[number] = signal.signal(number, self._handle)

    def restore(self) -> None:
        while self.handlers:
            signal.signal(*self.handlers.popitem())

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:  # a scheduler may repeat SIGTERM, and means no harm
            os._exit(128 + number)  # safe: every write is atomic, and our child processes end with us
        self.received = number
        os.write(2, b"\nSaving before stopping. Ctrl-C again stops at once.\n")

    def raise_if_received(self) -> None:
        if self.received:
            raise Interrupted(self.received)
