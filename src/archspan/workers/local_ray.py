"""A private Ray on this machine: loopback only, behind a token, with no dashboard or cloud probing.

It runs under a supervisor process of its own, so that it ends with the command however that ends.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import ExitStack

from archspan.children import Child
from archspan.errors import RunError
from archspan.scratch import ScratchFolder

LOG_TAIL = 1000  # characters of each of Ray's error logs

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
        from torch._inductor.runtime.cache_dir_utils import default_cache_dir

        with ExitStack() as stack:
            scratch = ScratchFolder("ray", "/tmp")  # a socket's path must be short
            stack.callback(scratch.remove)
            self.folder = scratch.path
            settings = json.dumps({"num_cpus": cpus, "num_gpus": gpus, "temp_dir": str(self.folder)})
            # Ranks are killed, so their temporary files go in this folder. Compiled kernels serve later runs.
            variables = {
                "TORCHINDUCTOR_CACHE_DIR": default_cache_dir(),
                **os.environ,
                "TMPDIR": str(self.folder),
            }
            self.child = Child(
                [sys.executable, "-P", "-m", __name__, settings], stdout=subprocess.PIPE, env=variables
            )
            stack.callback(self.child.end)
            assert self.child.stdout is not None
            self.address = self.child.stdout.readline().decode().strip()
            if not self.address:
                logs = self.folder.glob("session_latest/logs/*.err")
                tails = "".join(log.read_text(errors="replace")[-LOG_TAIL:] for log in logs)
                raise RunError(f"Ray did not start.\n{tails}")
            self.stack = stack.pop_all()

    def close(self) -> None:
        self.stack.close()


def run_node(**settings: object) -> None:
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
