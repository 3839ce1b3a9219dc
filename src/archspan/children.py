"""Child processes that cannot outlive us, whatever they are doing and however we end."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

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
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.stdin.close()
        self.wait()
