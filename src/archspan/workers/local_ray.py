"""A private Ray on this machine: loopback only, behind a token, with no dashboard or cloud probing.

It runs under a supervisor process of its own, so that it ends with the command however that ends.
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from archspan.children import Child
from archspan.errors import RunError

# Ray reads these as it is imported.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_DEDUP_LOGS": "0"}
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address loopback
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_process_group_cleanup_enabled": "0",  # keeps the workers in the supervisor's process group
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class LocalRay:
    def __init__(self, cpus: int, gpus: int) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # a socket's path must be short
        settings = json.dumps({"num_cpus": cpus, "num_gpus": gpus, "temp_dir": str(self.folder)})
        self.child = Child([sys.executable, "-P", "-m", __name__, settings], stdout=subprocess.PIPE)
        assert self.child.stdout is not None
        self.address = self.child.stdout.readline().decode().strip()
        if not self.address:
            self.child.end()
            raise RunError(f"Ray did not start. Its logs are in {self.folder}.")

    def close(self) -> None:
        self.child.end()
        shutil.rmtree(self.folder, ignore_errors=True)


def run_node(**settings: Any) -> None:
    """Start a node, print the cluster's address, and wait to be killed."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    # The dashboard's process asks cloud metadata services who we are even when it is turned off.
    Node.start_api_server = lambda *args, **kwargs: None
    defaults = {
        "node_ip_address": "127.0.0.1",
        "resources": {"TPU": 0},  # so does the search for TPUs
        "include_dashboard": False,
        "no_monitor": True,
        "dashboard_agent_listen_port": 0,
        "min_worker_port": 0,
        "max_worker_port": 0,
    }
    head = "gcs_address" not in settings
    node = Node(RayParams(**defaults | settings), head=head, shutdown_at_exit=False, spawn_reaper=False)
    os.write(1, f"{node.gcs_address}\n".encode())
    signal.pause()


if __name__ == "__main__":
    run_node(**json.loads(sys.argv[1]))
