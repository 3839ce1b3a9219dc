"""Temporary folders that are removed however we end."""

import secrets
import subprocess
import tempfile
from pathlib import Path

# The shell waits on a pipe that we hold open. A process that is being killed can still add a file,
# so it removes the folder until none comes back.
REMOVE_AT_END = """
trap "" INT TERM HUP
read _
for attempt in 1 2 3 4 5; do rm -rf "$1"; sleep 0.1; [ -e "$1" ] || break; done
"""


class ScratchFolder:
    def __init__(self, prefix: str, parent: str | None = None) -> None:
        self.path = Path(parent or tempfile.gettempdir()) / f"{prefix}{secrets.token_hex(4)}"
        self.path.mkdir(mode=0o700)
        self.remover = subprocess.Popen(
            ["/bin/sh", "-c", REMOVE_AT_END, "sh", self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def remove(self) -> None:
        self.remover.communicate(b"\n")  # closing is not enough if a fork of ours holds the pipe too
