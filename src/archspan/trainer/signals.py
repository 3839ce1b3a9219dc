"""The first Ctrl-C or SIGTERM asks the run to save and stop. A second ends it at once."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


class Signals:
    def __init__(self) -> None:
        self.received = 0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._handle) for number in STOPS if in_main_thread}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: Any) -> None:
        if self.received and number == signal.SIGINT:  # a scheduler may repeat SIGTERM, and means no harm
            os._exit(128 + number)  # safe: every write is atomic, and our child processes end with us
        self.received = number
        os.write(2, b"\nSaving before stopping. Ctrl-C again stops at once.\n")

    def raise_if_received(self) -> None:
        if self.received:
            raise Interrupted(self.received)
