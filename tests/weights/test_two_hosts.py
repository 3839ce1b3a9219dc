"""Whole jobs across two hosts, which are network namespaces that reach only each other. The servers are doubles."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import psutil
import pytest
from rollout import doubles
from support import REWARD, wait_for

from archspan.children import Child
from archspan.workers import local_ray
from weights.test_transports import assert_current

pytestmark = pytest.mark.slow

FIRST, SECOND = "10.77.0.1", "10.77.0.2"
# A tiny model then takes many buckets, so that a replica can die between them.
SMALL_BUCKETS = "from archspan.weights import transport\ntransport.BUCKET_BYTES = 20_000\n"
# A double takes longer to start than the whole run would take.
WAITING_REWARD = """
import time
from pathlib import Path

score = compute_score

def compute_score(solution_str, ground_truth):
    logs = list(Path({logs!r}).glob("vllm_*.log"))
    while not Path({fuse!r}).exists() and sum(log.read_text().count("Listening") for log in logs) < 3:
        time.sleep(0.1)
    time.sleep(0.1)
    return score(solution_str, ground_truth)
"""


class Hosts:
    """The namespaces have no names: they and their link end with their processes, which cannot outlive this one."""

    def __init__(self, stack):
        self.stack, self.address = stack, None
        self.folder = tempfile.mkdtemp(dir="/tmp")  # a socket's path must be short
        stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.env = local_ray.QUIET | local_ray.PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # or every node's address is loopback
        self.holders = {host: self._new_namespace() for host in (FIRST, SECOND)}
        link = f"ip link add wire type veth peer name wire netns {self.holders[SECOND].pid}"
        if subprocess.run([*self.on(FIRST), *link.split()]).returncode:
            pytest.skip("this machine gives no veth pairs")
        for host in self.holders:
            for command in (f"address add {host}/30 dev wire", "link set wire up", "link set lo up"):
                subprocess.run([*self.on(host), "ip", *command.split()], check=True)

    def _start(self, command, **options):
        """Gives the process, and the first line that it prints."""
        child = Child(command, stdout=subprocess.PIPE, **options)
        self.stack.callback(child.end)
        return child, child.stdout.readline().decode().strip()

    def _new_namespace(self):
        holder, line = self._start(["unshare", "--net", "sh", "-c", "echo inside && exec sleep infinity"])
        assert line == "inside"
        return holder

    def on(self, host):
        """The prefix that runs a command there."""
        return ["nsenter", f"--net=/proc/{self.holders[host].pid}/ns/net"]

    def add_node(self, host, cpus, **variables):
        settings = {
            "node_ip_address": host,
            "num_cpus": cpus,
            "num_gpus": 0,
            "temp_dir": self.folder,
            "object_store_memory": 200 << 20,
        }
        settings |= {"gcs_address": self.address} if self.address else {}
        command = [*self.on(host), sys.executable, "-m", "archspan.workers.local_ray", json.dumps(settings)]
        node, self.address = self._start(command, env=os.environ | self.env | variables)
        assert self.address
        return node

    def train(self, job, first_node, *overrides):
        """Returns once the rank is on the first node. The servers then wait for the second to be added."""
        command = job.start(
            f"cluster.address={self.address}",
            "cluster.wait_s=120",
            "optim.lr=0.01",
            "rollout.max_new_tokens=4",
            "rollout.backend=vllm",
            "rollout.servers.placement=separate",
            f"rollout.servers.python={doubles.launcher(job.folder)}",
            *overrides,
            env=self.env,
            prefix=self.on(FIRST),
        )
        self.stack.callback(command.process.kill)
        wait_for(lambda: has_rank(first_node) or command.process.poll() is not None)
        return command


def has_rank(node):
    try:
        return any(
            p.name().startswith("ray::Rank") for p in psutil.Process(node.pid).children(recursive=True)
        )
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def hosts():
    if missing := [program for program in ("ip", "unshare", "nsenter") if not shutil.which(program)]:
        pytest.skip(f"this machine lacks {', '.join(missing)}")
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("this machine gives this user no network namespaces")
    with ExitStack() as stack:
        yield Hosts(stack)


def test_a_run_survives_a_replica_on_another_host_that_is_killed_in_a_sync(job, hosts):
    fuse, logs = job.file("fuse", "1"), job.run().path / "logs"
    job.reward(REWARD + WAITING_REWARD.format(logs=str(logs), fuse=str(fuse)))
    job.file("small_buckets.py", SMALL_BUCKETS)
    paths = os.pathsep.join([str(job.folder), os.environ["PYTHONPATH"]])
    first = hosts.add_node(FIRST, 1, PYTHONPATH=paths, RAY_preload_python_modules="small_buckets")
    command = hosts.train(job, first, "rollout.servers.replicas=2", "trainer.steps=6", "reward.timeout_s=200")
    hosts.add_node(SECOND, 2, DOUBLE_DIES_AT=str(fuse))
    output = command.finish()

    assert "by a collective over gloo" in output
    assert output.count("failed, and its requests go elsewhere") == 1 and "Restarting the ranks" not in output
    assert len(job.run().column("rollout/logprob_gap")) == 6
    assert_current(job.run())
    texts = [(logs / f"vllm_{number}.log").read_text() for number in range(2)]
    assert re.findall(r"Listening at http://(.+?):", "".join(texts)) == [SECOND] * 3
    # With only two hosts, gloo can connect even if the replicas are left on loopback.
    assert re.findall(r"interface is (\w+)", "".join(texts)) == ["wire"] * 3
    survivor, restarted = sorted(texts, key=lambda text: "Killed" in text)
    killed = re.search(r"Killed with (\d+) of (\d+) tensors", restarted)
    assert int(killed[1]) < int(killed[2])
    assert "Sampling at version 2" in survivor  # the update in which the other died
    assert "Sampling at version 5" in restarted[killed.end() :]


def test_each_node_of_a_replica_is_told_its_rank_and_where_the_first_is(job, hosts):
    first = hosts.add_node(FIRST, 2)
    command = hosts.train(job, first, "rollout.servers.nodes=2", "rollout.servers.tp=2", "trainer.steps=2")
    hosts.add_node(SECOND, 1)
    command.finish()

    assert_current(job.run())
    texts = [(job.run().path / "logs" / name).read_text() for name in ("vllm_0.log", "vllm_0_node_1.log")]
    leader, follower = (dict(re.findall(r"--([\w-]+)=(\S+)", text)) for text in texts)
    assert {leader["host"], follower["host"]} == {FIRST, SECOND}
    assert (leader["node-rank"], follower["node-rank"]) == ("0", "1")
    assert leader["master-addr"] == follower["master-addr"] == leader["host"]
    assert leader["master-port"] == follower["master-port"]
    assert ["Sampling" in text for text in texts] == [True, False]
