"""A fleet and several clients that share no object, on mock servers."""

import asyncio
import http.server
import pickle
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from archspan.batch.episode import Prompt
from archspan.config.load import load_config
from archspan.config.schema import Config
from archspan.errors import RunError
from archspan.rollout.request import Request, Sampling
from archspan.rollout.servers import fleet as fleet_module
from archspan.rollout.servers import routing as routing_module
from archspan.rollout.servers.client import Client, _preference_order
from archspan.rollout.servers.endpoint import Endpoint
from archspan.rollout.servers.fleet import Fleet
from archspan.rollout.servers.routing import Routing
from rollout.test_server_faults import Handler


class HeldHandler(Handler):
    """Answers to /generate wait for the server's gate, and carry the version that it has by then."""

    def answer(self, status, body):
        server = self.server
        if self.path == "/update_weights_from_disk":
            server.version = server.calls[-1][1]["weight_version"]
        if self.path == "/generate" and status == 200:
            server.gate.wait(20)
            body["meta_info"]["weight_version"] = server.version
        if self.path == "/continue_generation":
            server.on_resume()
        super().answer(status, body)


class PickledClients:
    def __init__(self, count):
        self.count, self.all = count, [Client("sglang", [], index) for index in range(count)]
        self.late_failures = []

    def route(self, routing):
        for client in self.all:
            client.route(pickle.loads(pickle.dumps(routing)))

    @property
    def waiting(self):
        return sum(client.waiting for client in self.all)

    def take_failures(self):
        failures = [failure for client in self.all for failure in client.take_failures()]
        return pickle.loads(pickle.dumps(failures + self.late_failures))


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(fleet_module, "CHECK_S", 0)
    servers = []

    def start(replicas, clients):
        for _ in range(replicas):
            server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), HeldHandler)
            server.calls, server.faults, server.gate = [], {}, threading.Event()
            server.on_resume = lambda: None
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            servers.append(server)
        urls = [f"http://127.0.0.1:{server.server_port}" for server in servers]
        values = {
            "model": {"path": str(tmp_path)},
            "data": {"train": str(tmp_path / "rows.jsonl")},
            "reward": {"function": "exact_match"},
            "rollout": {"backend": "sglang", "servers": {"urls": urls}},
            "trainer": {"output_dir": str(tmp_path), "max_restarts": 1},
        }
        ranks = SimpleNamespace(
            hardware=[SimpleNamespace(device="cpu", dtype="float32")],
            actor_version=1,
            save_pretrained=lambda folder: folder.mkdir(parents=True),
        )
        fleet = Fleet(
            load_config(Config, values, []), ranks, PickledClients(clients), 64, [], lambda note: None
        )
        return fleet, fleet.clients.all, servers

    yield start
    for server in servers:
        server.gate.set()
        server.shutdown()
        server.server_close()


def ask(client, group):
    return asyncio.create_task(client.generate(Request(Prompt([1, 2]), Sampling(), 3, group=(group,))))


def asked(server):
    return [path for path, _ in server.calls].count("/generate")


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("replicas", [1, 2, 3, 6, 8])
def test_clients_deal_groups_evenly_and_each_uses_every_replica(replicas):
    endpoints = [Endpoint(str(number), "", 1) for number in range(replicas)]
    for clients in (1, 2, 3, 4, 9, 16):
        routing = Routing(tuple((endpoint, 0) for endpoint in endpoints), True, 0, clients)
        orders = [_preference_order(routing, index) for index in range(clients)]
        assert all(set(order) == set(endpoints) for order in orders)
        load = Counter(dict.fromkeys(endpoints, 0))
        for turn in zip(*orders, strict=True):
            for endpoint in turn:
                load[endpoint] += 1
                assert max(load.values()) - min(load.values()) <= 1


def test_the_limit_holds_across_clients_and_a_closed_routing_holds_the_queue(start, monkeypatch):
    monkeypatch.setattr(routing_module, "CONCURRENT_REQUESTS", 4)
    fleet, clients, servers = start(replicas=2, clients=2)
    fleet.sleeps = True

    async def main():
        tasks = [ask(client, group) for client in clients for group in range(8)]
        await until(lambda: sum(map(asked, servers)) >= 8)
        fleet.make_room()
        for server in servers:
            server.gate.set()
        await until(lambda: sum(client.waiting for client in clients) <= 8)
        await asyncio.sleep(0.2)
        assert [asked(server) for server in servers] == [4, 4]
        fleet.resume()
        return await asyncio.gather(*tasks)

    assert [list(completion.ids) for completion in asyncio.run(main())] == [[9] * 3] * 16


def test_an_answer_may_have_the_new_version_before_the_update_ends_but_never_an_old_one(start):
    fleet, [client], [server] = start(replicas=1, clients=1)
    answered = threading.Event()
    server.on_resume = lambda: (server.gate.set(), answered.wait(20))

    async def main():
        task = ask(client, 0)
        task.add_done_callback(lambda _: answered.set())
        await until(lambda: asked(server))
        fleet.ranks.actor_version = 2
        await asyncio.to_thread(fleet.load_weights)
        assert list((await task).ids) == [9] * 3
        server.version = "1"
        with pytest.raises(RunError, match="it has version 1, and the trainer has version 2"):
            await ask(client, 0)

    asyncio.run(main())


def test_a_restarted_replica_is_told_from_its_earlier_process(start):
    fleet, [client], [broken, healthy] = start(replicas=2, clients=1)
    broken.faults["/generate"] = (500, {})
    broken.gate.set()
    healthy.gate.set()
    earlier = fleet.replicas[0].endpoint

    async def main():
        await ask(client, 0)
        await ask(client, 1)
        assert (asked(broken), asked(healthy)) == (1, 2)  # before the fleet has heard of it
        broken.faults.clear()
        fleet.clients.late_failures = [(earlier, "late")]
        for _ in range(3):
            list(fleet.work(lambda: True))
        await ask(client, 2)

    asyncio.run(main())
    assert (asked(broken), fleet.replicas[0].state, fleet.replicas[0].endpoint.url) == (
        2,
        "live",
        earlier.url,
    )
