"""Through files that the servers read with their own loaders."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist

from archspan.bridge.exchange import gather_objects, together
from archspan.bridge.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, save_tensors, write_json
from archspan.bridge.peft_format import PREFIX
from archspan.weights.transport import Actor, Failures, Parcel, Receiver, ReplicaFailed


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def send(self, actor: Actor, parcel: Parcel, receivers: Sequence[Receiver]) -> Failures:
        folder = self.root / f"{parcel.name}_{parcel.contents}"  # never one that a file system has cached
        export = actor.export(parcel, with_aliases=True)
        is_first = dist.get_rank() == 0
        if parcel.contents == "adapter":
            tensors = {PREFIX + name: tensor.cpu() for name, tensor in export.tensors()}
            if is_first:
                folder.mkdir(parents=True)
                save_tensors(tensors, folder / ADAPTER_WEIGHTS)
                write_json(folder / ADAPTER_CONFIG, actor.adapter_config())
        else:
            actor.bridge.save(export, folder, actor.engine.dtype)
        return gather_objects(together(lambda: _load(folder, parcel, receivers) if is_first else {}))[0]


def _load(folder: Path, parcel: Parcel, receivers: Sequence[Receiver]) -> Failures:
    failures: Failures = {}

    def load(receiver: Receiver) -> None:
        try:
            if parcel.contents == "adapter":
                receiver.load_adapter(folder, parcel.name)
            else:
                receiver.load_model(folder)
        except ReplicaFailed as error:
            failures[receiver] = str(error)

    with ThreadPoolExecutor(len(receivers)) as threads:
        list(threads.map(load, receivers))
    shutil.rmtree(folder, ignore_errors=True)
    return failures
