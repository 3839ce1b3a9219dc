"""Child processes that cannot outlive us, whatever they are doing and however we end."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import psutil

POLL_S = 0.05

# The child leads a process group of its own. Beside it a shell waits on a pipe that only we hold open,
# and kills the group when the pipe closes. That works even if we get SIGKILL and the child is stuck.
WATCHED = (
    '{ { trap "" INT TERM HUP; read _ <&9; kill -KILL 0; } >/dev/null 2>&1 & } 9<&0; exec "$@" </dev/null'
)


class Child(subprocess.Popen[bytes]):
    def __init__(self, command: Sequence[str], **options: Any) -> None:
        super().__init__(
            ["/bin/sh", "-c", WATCHED, "sh", *command],
            stdin=subprocess.PIPE,
            start_new_session=True,
            **options,
        )

    def end(self) -> None:
        """Kill it, with everything that it started."""
        assert self.stdin is not None
        if not self.stdin.closed:
            kill_tree(self)  # also those that left the group
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.stdin.close()
        self.wait()


class Service(Child):
    """A module of ours that runs users' code, and answers over a connection."""

    def __init__(self, module: str) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-u", "-m", module, str(theirs.fileno())]
            super().__init__(command, pass_fds=[theirs.fileno()])

    def receive(self, timeout_s: float) -> Any:
        """Raises EOFError if the process has died."""
        deadline = time.monotonic() + timeout_s
        while not self.connection.poll(POLL_S):
            # The watching shell shares the connection, so a dead process does not close it.
            if self.poll() is not None and not self.connection.poll():
                raise EOFError
            if time.monotonic() > deadline:
                raise TimeoutError
        return self.connection.recv()


def parent_connection() -> Connection:
    """A Service's own end, which no process that it starts can use."""
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)
    return connection


@contextlib.contextmanager
def forks_end_here() -> Iterator[None]:
    """A process that is forked in the block exits at its end, as a script would, and never runs our code."""
    pid, status = os.getpid(), 0
    try:
        yield
    except SystemExit as stop:
        if isinstance(stop.code, int):
            status = stop.code
        elif stop.code is not None:  # a message
            status = 1
        raise
    except BaseException:
        status = 1
        if os.getpid() != pid:
            traceback.print_exc()
        raise
    finally:
        if os.getpid() != pid:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(status)


def kill_tree(process: subprocess.Popen[bytes] | subprocess.Popen[str]) -> None:
    """Kill a process that is still running, and its descendants."""
    if process.poll() is not None:
        return
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        for member in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                member.kill()
