"""Models a weight update of separate replicas, from the buckets and messages that the product itself plans."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from archspan.bridge.architecture import Architecture
from archspan.bridge.base import Chunks
from archspan.bridge.buckets import Bucket
from archspan.bridge.export import plan_buckets
from archspan.bridge.routes import PieceKey, Route, find_holders, plan_route
from archspan.bridge.shards import Shard
from archspan.config.layout import Layout
from archspan.gpu_check import configs
from archspan.gpu_check.benchmark import DTYPE, RandomBridge
from archspan.megatron import ranks
from archspan.weights.transport import BUCKET_BYTES


class SyncRow(NamedTuple):
    config: dict[str, Any]
    layout: Layout
    replicas: int
    replica_gpus: int


SYNC_ROWS = {"sync-30b": SyncRow(configs.QWEN3_30B_A3B, Layout(dp=4, tp=4, pp=2, ep=8), 8, 2)}

# Assumptions. Rates are in bytes a second.
NODE_GPUS = 8
IN_NODE_RATE, NETWORK_RATE, MEMORY_RATE = 350e9, 45e9, 2.6e12  # the network is one 400 Gb/s port, at 90%
HOP_S = 10e-6  # of a collective, for each member of its ring
PIECE_S = 25e-6  # the host's, to slice and copy one piece
# A server's Python, for one tensor: a whole update of 3,147 tiny tensors on a CPU, divided by their number.
LOAD_S = {"transport": 0.0, "sglang": 100e-6, "vllm": 210e-6}
CONTROL_S = 0.1  # the pause, the order's JSON, the label, the caches and the resume


class _PieceFinder(RandomBridge):
    def adopt(self, chunks: Chunks, shards: Sequence[Shard]) -> None:
        self.pieces = [(piece.name, piece.box) for shard in shards for piece in shard.pieces()]


_architectures: dict[Layout, Architecture] = {}  # which forked processes inherit


def _pieces_of(layout: Layout, rank: int) -> list[PieceKey]:
    if rank - layout.stage_leader(rank) >= max(layout.tp, layout.ep * layout.etp):
        return []  # a replica of an earlier rank, which never sends
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.ranks)
    ranks.initialize(layout)
    finder = _PieceFinder(_architectures[layout])
    finder.build_model(DTYPE)
    return finder.pieces


def _gather_seconds(bucket: Bucket, route: Route) -> float:
    assert bucket.rank is not None
    wire, pieces = 0.0, {bucket.rank: len(route.copies)}
    for message in route.messages:
        is_near = message.sender // NODE_GPUS == bucket.rank // NODE_GPUS
        wire += message.region.numel * DTYPE.itemsize / (IN_NODE_RATE if is_near else NETWORK_RATE)
        pieces[message.sender] = pieces.get(message.sender, 0) + len(message.pieces)
    return PIECE_S * max(pieces.values()) + HOP_S + wire + 4 * bucket.nbytes / MEMORY_RATE


def _sync_seconds(row: SyncRow, buckets: list[Bucket], routes: list[Route], load_s: float) -> float:
    members = row.layout.pp + row.replicas * row.replica_gpus
    gathered, sent, loaded = 0.0, [0.0, 0.0], [0.0, 0.0]  # when each bucket is; two are in memory at once
    for bucket, route in zip(buckets, routes, strict=True):
        gathered = max(gathered, sent[-2]) + _gather_seconds(bucket, route)
        sent.append(max(gathered, sent[-1], loaded[-2]) + members * HOP_S + bucket.nbytes / NETWORK_RATE)
        loading = load_s * len(bucket.entries) + 2 * bucket.nbytes / row.replica_gpus / MEMORY_RATE
        loaded.append(max(sent[-1], loaded[-1]) + loading)
    proof = 2 * sum(bucket.nbytes for bucket in buckets) / row.replica_gpus / MEMORY_RATE
    return CONTROL_S + proof + loaded[-1]


def count_sync(name: str) -> dict[str, Any]:
    row = SYNC_ROWS[name]
    layout, architecture = row.layout, configs.architecture_of(row.config)
    _architectures[layout] = architecture
    held = []
    for rank in range(layout.ranks):  # each needs process groups of its own
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            held.append(process.submit(partial(_pieces_of, layout, rank)).result())
    holders, wanted = find_holders(held), RandomBridge(architecture).served(DTYPE)
    parts = architecture.find_parts({tensor: stored.shape for tensor, stored in wanted.items()})
    leaders = [layout.stage_leader(rank) for rank in range(layout.ranks)]
    buckets = plan_buckets(wanted, parts.__getitem__, holders, BUCKET_BYTES, leaders)
    routes = [plan_route(bucket, parts.__getitem__, holders, layout.ranks) for bucket in buckets]

    nbytes = sum(bucket.nbytes for bucket in buckets)

    def staged(route: Route) -> int:
        regions = (message.region for message in route.messages if not message.region.is_contiguous)
        return sum(region.numel for region in regions) * DTYPE.itemsize

    peak = max(
        earlier.nbytes + bucket.nbytes + staged(route)
        for earlier, bucket, route in zip(buckets, buckets[1:], routes[1:], strict=False)
    )
    messages = [message for route in routes for message in route.messages]
    return {
        **{
            f"{own}_s": round(_sync_seconds(row, buckets, routes, load_s), 2)
            for own, load_s in LOAD_S.items()
        },
        "tensors": len(wanted),
        "broadcasts": len(buckets),
        "broadcast_gb": round(nbytes / 1e9, 1),
        "gather_messages": len(messages),
        "gather_gb": round(sum(message.region.numel for message in messages) * DTYPE.itemsize / 1e9, 1),
        "peak_mib": round(peak / 2**20),
        "largest_bucket_mib": round(max(bucket.nbytes for bucket in buckets) / 2**20),
        "network_gb_per_s": NETWORK_RATE / 1e9,
        "in_node_gb_per_s": IN_NODE_RATE / 1e9,
    }
