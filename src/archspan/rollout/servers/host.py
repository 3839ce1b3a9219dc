"""Runs one server process, on this machine or as a Ray actor on another node."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import Protocol

from archspan import plugins
from archspan.children import Child
from archspan.errors import UserError
from archspan.files import make_shared_folder, wait_until_visible
from archspan.rollout.servers.commands import HOST, PORT, SCRATCH, address_with_port
from archspan.scratch import ScratchFolder
from archspan.stores import interface_settings, listen

LOG_TAIL = 3000


class ServerHost(Protocol):
    """A `Host`, or a handle on one that is on another node."""

    def start(
        self, python: str | None, arguments: list[str], variables: dict[str, str], log: Path
    ) -> str: ...

    def wait_for(self, path: Path) -> None: ...

    def free_port(self) -> tuple[str, int]: ...

    def last_words(self) -> str | None: ...

    def stop(self) -> None: ...


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Host:
    def __init__(self, address: str, gpus: list[str] | None) -> None:
        """Without `gpus`, the server sees those that this process does."""
        self.address, self.gpus = address, gpus
        self.child: Child | None = None

    def start(self, python: str | None, arguments: list[str], variables: dict[str, str], log: Path) -> str:
        """Gives the server's URL."""
        self.stop()
        python = python or sys.executable
        if not shutil.which(python):
            raise UserError(f"rollout.servers.python: {python} is not a program on {socket.gethostname()}.")
        _, port = self.free_port()
        self.scratch, self.log = ScratchFolder("archspan"), log

        def filled(text: str) -> str:
            return (
                text.replace(HOST, self.address)
                .replace(PORT, str(port))
                .replace(SCRATCH, str(self.scratch.path))
            )

        environment = interface_settings(self.address) | dict(os.environ)
        environment |= {name: filled(value) for name, value in variables.items()}
        paths = [*plugins.__path__, environment.get("PYTHONPATH")]
        environment |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "DO_NOT_TRACK": "1"}
        environment["PATH"] = f"{Path(python).parent}{os.pathsep}{environment.get('PATH', '')}"
        if self.gpus is not None:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        make_shared_folder(log.parent)
        with open(log, "ab", opener=_open_privately) as file:  # the log shows the key
            command = [python, "-P", *map(filled, arguments)]
            self.child = Child(command, env=environment, stdout=file, stderr=subprocess.STDOUT)
        return f"http://{address_with_port(self.address, port)}"

    def wait_for(self, path: Path) -> None:
        """Until this node sees what another has made."""
        wait_until_visible(path)

    def free_port(self) -> tuple[str, int]:
        """With this node's address."""
        with listen(self.address) as probe:
            return self.address, probe.getsockname()[1]

    def last_words(self) -> str | None:
        """The end of its log, if it has exited."""
        if self.child is None or self.child.poll() is None:
            return None
        return self.log.read_bytes()[-LOG_TAIL:].decode(errors="replace")

    def stop(self) -> None:
        if self.child:
            self.child.end()
            self.scratch.remove()
            self.child = None
