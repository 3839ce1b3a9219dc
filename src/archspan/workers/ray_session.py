"""This process's connection to Ray: the user's cluster, or a private Ray on this machine."""

import logging
import os
import signal
import sys
import threading
import warnings
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch

from archspan.config.schema import ClusterConfig
from archspan.errors import UserError
from archspan.workers import local_ray
from archspan.workers.ray_rank import send_tensors_as_arrays

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup


class RaySession:
    """Ray reads its settings as it is imported, so nothing of ours imports it before a session has started."""

    def __init__(self, cluster: ClusterConfig, devices: int) -> None:
        """A private Ray has room for ranks on `devices` devices."""
        self.cluster = cluster
        os.environ.update(local_ray.QUIET)
        with ExitStack() as stack:
            self._connect(cluster.address or self._start_private(devices, stack), stack)
            self.resource = self._rank_resource()
            self.stack = stack.pop_all()

    def _start_private(self, devices: int, stack: ExitStack) -> str:
        gpus = 0 if self.cluster.device == "cpu" else torch.cuda.device_count()
        if 0 < gpus < devices:
            raise UserError(f"The layout needs {devices} GPUs, and this machine has {gpus}.")
        os.environ.update(local_ray.PRIVATE)
        if constants := sys.modules.get("ray._private.ray_constants"):  # the user's script has imported Ray
            vars(constants)["ENABLE_RAY_CLUSTER"] = False
        private = local_ray.LocalRay(devices, gpus)
        stack.callback(private.close)
        return private.address

    def _connect(self, address: str, stack: ExitStack) -> None:
        import ray

        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            with warnings.catch_warnings(action="ignore"):
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise UserError(
                f"There is no Ray cluster to join at cluster.address={self.cluster.address}: {error}"
            ) from None
        stack.callback(ray.shutdown)
        send_tensors_as_arrays()
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray replaces it with one that does not save

    def _rank_resource(self) -> str:
        """Ray's name for what a rank reserves."""
        import ray

        if self.cluster.device == "auto":
            return "GPU" if ray.cluster_resources().get("GPU") else "CPU"
        return "GPU" if self.cluster.device == "cuda" else "CPU"

    def cores(self) -> int:
        import ray

        if self.cluster.address is None:  # a private Ray is told of only as many as it has ranks
            return os.cpu_count() or 1
        return int(ray.cluster_resources().get("CPU", 1))

    def reserve(self, devices: int, together: int, whose: str) -> "PlacementGroup":
        """In bundles of `together` devices, each on one node. `whose` is for the error message."""
        import ray

        resource = self.resource
        group = ray.util.placement_group([{resource: together}] * (devices // together), strategy="PACK")
        if not group.wait(self.cluster.wait_s):
            nodes = [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]
            raise UserError(
                f"{whose} needs {devices} {resource}s, with {together} together on a node for tp. "
                f"The cluster's nodes have {nodes}, of which {ray.available_resources().get(resource, 0):g} "
                "are free. Add nodes or shrink `parallel`; raise cluster.wait_s if nodes are on their way."
            )
        return group

    def close(self) -> None:
        """Ends every actor that was started in the session, and frees what they reserved."""
        self.stack.close()
