"""Where a process group meets, and which network it uses."""

import socket

import psutil
import torch.distributed as dist


def listen(address: str) -> socket.socket:
    family, *_ = socket.getaddrinfo(address, 0)[0]
    return socket.create_server((address, 0), family=family)


def host_store(address: str) -> dist.TCPStore:
    """On a free port of this one address. Left to itself, torch listens on all."""
    listener = listen(address)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def interface_settings(address: str) -> dict[str, str]:
    """The variables that keep gloo and NCCL on the network interface that has this address."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    return {}
