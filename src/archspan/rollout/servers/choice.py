"""Chooses what an update holds and how it travels, each with its reason."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from archspan.bridge.architecture import Architecture
from archspan.config.rollout import ServersConfig
from archspan.errors import RunError, UserError
from archspan.plugins.archspan_link import INCOMPATIBLE, PROTOCOL
from archspan.rollout.servers.commands import VLLM_LORA_RANKS, Launch
from archspan.rollout.servers.replica import ServerReceiver
from archspan.weights.collective import Collective
from archspan.weights.folder import Folder
from archspan.weights.ipc import Ipc
from archspan.weights.transport import Transport

FP8_BLOCK = 128
UPDATE_TIMEOUT_S = 300  # in which no bucket moves
# Servers ignore an adapter on any layer that they have not prepared for one.
SERVED_ADAPTER = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj\.weight")


class Choice(NamedTuple):
    transport: Transport
    reason: str


def why_merged(architecture: Architecture, backend: str, dtype: str, on_cpu: bool) -> str | None:
    """None if the servers can be sent a LoRA run's adapter alone."""
    assert architecture.lora is not None
    if other := next((name for name in architecture.adapted if not SERVED_ADAPTER.fullmatch(name)), None):
        return f"servers take none on {other.removesuffix('.weight')}"
    if architecture.lora.rank > max(VLLM_LORA_RANKS):
        return f"its rank is above {max(VLLM_LORA_RANKS)}"
    has_experts = any(architecture.blueprint.sparse)
    if backend == "sglang" and has_experts and any(".mlp." in name for name in architecture.adapted):
        return "SGLang would then expect one on the experts too"
    if backend == "sglang" and on_cpu:
        return "SGLang's LoRA needs a GPU"
    if dtype == "float32" and not on_cpu:
        return "the servers' LoRA kernels take no float32"
    return None


def require_reloadable(architecture: Architecture, backend: str, transport: Transport) -> None:
    """For whole weights. vLLM's own reload would keep GPT-OSS's old experts and sinks, and only log it."""
    if isinstance(transport, Folder) and backend == "vllm" and architecture.family.interleaved_experts:
        raise UserError(
            "vLLM does not reload this model's experts and attention sinks from a folder. Use servers that have "
            "Archspan's plug-in, without rollout.servers.weights=folder, or set rollout.backend=sglang."
        )
    has_router_scales = any(name.endswith(".router.scale") for name in architecture.shapes)
    if isinstance(transport, Folder) and backend == "sglang" and has_router_scales:
        raise UserError(
            "SGLang does not reload this model's router scales from a folder. Use servers that have Archspan's "
            "plug-in, without rollout.servers.weights=folder, or set rollout.backend=vllm."
        )


def require_quantizable(architecture: Architecture, servers: ServersConfig) -> None:
    """vLLM pads experts to whole blocks, and then never counts them as loaded, so it keeps every bucket."""
    if not (servers.quantization and any(architecture.blueprint.sparse)):
        return
    width = architecture.blueprint.settings["moe_ffn_hidden_size"] // (1 if servers.ep else servers.tp)
    if width % FP8_BLOCK:
        raise UserError(
            f"In FP8, each of a replica's GPUs needs a multiple of {FP8_BLOCK} of an expert's width, and would have "
            f"{width}. Set rollout.servers.ep=true, lower its tp, or drop its quantization."
        )


def choose_transport(
    launch: Launch, receivers: Sequence[ServerReceiver], address: str, nccl: dict[str, str], folder: Path
) -> Choice:
    """`address` and `nccl` are the first rank's."""
    servers = launch.config.rollout.servers
    # Under the calls' own limit, so that a replica which waits for a stuck one answers in time.
    timeout_s = min(UPDATE_TIMEOUT_S, servers.request_timeout_s / 2)
    if servers.weights == "folder":
        return Choice(Folder(folder), "through the run folder, as rollout.servers.weights asks")
    if launch.sleeps:
        return Choice(Ipc(address, timeout_s), "by CUDA IPC, since they share the trainer's GPUs")
    if _is_loopback(address) and not all(_is_loopback(urlsplit(url).hostname) for url in servers.urls):
        return Choice(
            Folder(folder), "through the run folder: without cluster.address, ranks listen on loopback only"
        )
    mismatch = None
    for receiver in receivers:
        try:
            receiver.order({"protocol": PROTOCOL, "do": "compare", "nccl": nccl})
        except RunError as error:
            if INCOMPATIBLE in str(error):
                mismatch = str(error)[str(error).index(INCOMPATIBLE) :]
            elif servers.urls:
                reason = f"through the run folder, since {receiver.endpoint.url} lacks Archspan's plug-in"
                return Choice(Folder(folder), reason)
            else:
                raise RunError(
                    f"Our plug-in does not work in this server. rollout.servers.weights=folder needs none. {error}"
                ) from None
    if mismatch:
        return Choice(Collective(address, timeout_s, "gloo"), f"over gloo, which is slow. {mismatch}")
    backend = "gloo" if launch.on_cpu else "nccl"
    return Choice(
        Collective(address, timeout_s, backend), f"by a collective over {backend}, since they share no GPU"
    )


def _is_loopback(host: str | None) -> bool:
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in socket.getaddrinfo(host, None))
