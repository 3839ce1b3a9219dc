"""Weights over a process group, to a mock that joins it as SGLang does."""

import http.server
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from archspan.rollout.servers.broadcast import Broadcaster
from archspan.rollout.servers.endpoint import Endpoint
from rollout.test_server_faults import Handler

TIMEOUT = timedelta(seconds=20)


class ReceivingHandler(Handler):
    def answer(self, status, body):
        server = self.server
        path, call = server.calls[-1]
        if path == "/init_weights_update_group":
            store = dist.TCPStore(call["master_address"], call["master_port"], timeout=TIMEOUT)
            for prefix in (call["group_name"], call["group_name"] + "/", "cpu/"):
                store = dist.PrefixStore(prefix, store)
            server.group = dist.ProcessGroupGloo(store, call["rank_offset"], call["world_size"], TIMEOUT)
        if path == "/update_weights_from_distributed":
            for name, shape in zip(call["names"], call["shapes"], strict=True):
                server.weights[name] = torch.empty(shape)
                server.group.broadcast(server.weights[name], 0).wait()
        super().answer(status, body)


def test_a_replica_joins_once_and_its_successor_joins_again(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), ReceivingHandler)
    server.calls, server.faults, server.weights = [], {}, {}
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    broadcaster, joins = Broadcaster("127.0.0.1", 1), []
    try:
        for version, serial in enumerate([0, 0, 1]):
            endpoint = Endpoint(f"http://127.0.0.1:{server.server_port}", "", 20, serial)
            weights = {"matrix": torch.randn(2, 3), "bias": torch.randn(3)}
            assert broadcaster.send(weights.items(), [endpoint], version) == {}
            torch.testing.assert_close(server.weights, weights, rtol=0, atol=0)
            joins.append([path for path, _ in server.calls].count("/init_weights_update_group"))
    finally:
        server.shutdown()
    assert joins == [1, 1, 2]
