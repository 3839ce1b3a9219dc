"""Real Ray: the private one that a command starts, and a cluster of two nodes on this machine."""

import ipaddress
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time

import psutil
import pytest
from support import DP2, TP2, flags, wait_for
from trainer.test_resume import LONG, ROUNDING, assert_same_run

from archspan.children import Child
from archspan.workers import local_ray


class Cluster:
    """The head has no room for ranks, so that losing a node never loses the cluster."""

    def __init__(self):
        self.env = local_ray.QUIET | local_ray.PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.env |= {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}
        self.folder, self.nodes, self.address = tempfile.mkdtemp(dir="/tmp"), [], None
        self.add(0)

    def add(self, cpus, prefix=()):
        settings = {
            "num_cpus": cpus,
            "num_gpus": 0,
            "temp_dir": self.folder,
            "object_store_memory": 200 << 20,
        }
        settings |= {"gcs_address": self.address} if self.address else {}
        command = [*prefix, sys.executable, "-m", "archspan.workers.local_ray", json.dumps(settings)]
        self.nodes.append(Child(command, stdout=subprocess.PIPE, env=psutil.Process().environ() | self.env))
        self.address = self.nodes[-1].stdout.readline().decode().strip()
        assert self.address

    def train(self, job, *overrides):
        return job.start(f"cluster.address={self.address}", *overrides, env=self.env)

    def ranks_on(self, node):
        return [
            p for p in psutil.Process(node.pid).children(recursive=True) if p.name().startswith("ray::Rank")
        ]


@pytest.fixture
def cluster():
    cluster = Cluster()
    yield cluster
    for node in cluster.nodes:
        node.end()
    shutil.rmtree(cluster.folder, ignore_errors=True)


@pytest.mark.slow
def test_two_nodes_equal_one_and_a_lost_node_is_replaced(job, cluster):
    cluster.add(1)
    cluster.add(1)
    command = cluster.train(job, *LONG, *flags(DP2))
    wait_for(lambda: job.run().steps_logged >= 3)
    assert [len(cluster.ranks_on(node)) for node in cluster.nodes] == [0, 1, 1]
    cluster.nodes[-1].end()
    cluster.add(1)
    assert "Restarting the ranks" in command.finish()
    assert_same_run(job.run(), job.train(*LONG, name="unbroken"), ROUNDING)


@pytest.mark.slow
def test_too_little_room_is_found_within_seconds(job, cluster):
    cluster.add(1)
    cluster.add(1)
    started = time.monotonic()
    output = cluster.train(job, *flags(TP2), "cluster.wait_s=2").finish(2)
    assert "needs 2 CPUs, with 2 together on a node" in output and "of which 2 are free" in output
    assert time.monotonic() - started < 60  # with the imports, on a busy machine


@pytest.mark.slow
def test_a_run_folder_that_a_node_cannot_see(job, cluster):
    job.run().path.mkdir()
    hide = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs none {job.run().path} && exec "$@"',
        "sh",
    ]
    if not shutil.which("unshare") or subprocess.run([*hide, "true"]).returncode:
        pytest.skip("this machine gives no mount namespaces")
    cluster.add(1, hide)
    assert "file system that all nodes share" in cluster.train(job).finish(2)


def test_a_local_run_listens_on_loopback_and_reports_a_ranks_traceback(job):
    go, waiting = job.folder / "go", job.folder / "waiting"
    failing = job.file(
        "failing.py",
        "import os, time, torch\n"
        "def loss(tokens, config):\n"
        f"    while not os.path.exists({str(go)!r}): open({str(waiting)!r}, 'w'); time.sleep(0.1)\n"
        "    return tokens.logprobs * (1 // (1 - torch.distributed.get_rank())), tokens.mask\n",
    )
    command = job.start(f"algorithm.loss={failing}", *flags(DP2))
    wait_for(waiting.exists)
    listening = [
        ipaddress.ip_address(own.laddr.ip)
        for p in command.processes()
        for own in p.net_connections()
        if own.status == "LISTEN"
    ]
    assert len(listening) > 3 and all(
        (getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in listening
    )
    assert not any("dashboard.py" in " ".join(p.cmdline()) for p in command.processes())
    go.touch()
    output = command.finish(1)
    assert "Rank 1 failed" in output and 'failing.py", line 4' in output and "ZeroDivisionError" in output


@pytest.mark.slow
def test_a_script_that_imported_ray_first_still_gets_a_private_one():
    script = """
import ray
from archspan.config.schema import ClusterConfig
from archspan.workers.ray_session import RaySession
session = RaySession(ClusterConfig(), 1)
print(ray.get(ray.remote(ray.util.get_node_ip_address).remote()), ray.util.get_node_ip_address())
session.close()
"""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    ran = subprocess.run(
        [sys.executable, "-c", script], env=clean, capture_output=True, text=True, timeout=120
    )
    assert ran.stdout.split() == ["127.0.0.1"] * 2, ran.stderr
