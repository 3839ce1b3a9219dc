"""Where a process group meets, and which network it uses."""

import socket
from typing import Any

import psutil
import torch.distributed as dist


def host_store(address: str) -> Any:
    """On a free port of this one address. Left to itself, torch listens on all."""
    listener = socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0])
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def interface_settings(address: str) -> dict[str, str]:
    """The variables that keep gloo and NCCL on the network interface that has this address."""
    names = [
        name for name, own in psutil.net_if_addrs().items() if any(one.address == address for one in own)
    ]
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), names[0]) if names else {}
