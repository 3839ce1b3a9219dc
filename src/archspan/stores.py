"""The rendezvous of a process group."""

import socket
from typing import Any

import torch.distributed as dist


def host_store(address: str) -> Any:
    """On a free port of this one address. Left to itself, torch listens on all."""
    listener = socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0])
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
