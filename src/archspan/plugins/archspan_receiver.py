"""A server process's end of a weight update. It carries out the orders that `archspan.weights` gives."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import archspan_link as link
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

Order = dict[str, Any]  # JSON
Tensors = list[tuple[str, Tensor]]


class Loader(Protocol):
    """A server's own way to put Hugging Face tensors in its model."""

    model: nn.Module

    def begin(self) -> None: ...

    def load(self, tensors: Tensors) -> None: ...

    def end(self) -> list[str]:
        """Also after a failure. Gives the layers that the server knows to be incomplete."""


class Receiver:
    def __init__(self, rank: int, device: torch.device) -> None:
        """`rank` is this process's in its replica."""
        self.rank, self.device = rank, device
        self.group: link.Group | None = None

    def carry_out(self, order: Order, loader: Loader) -> None:
        if order["protocol"] != link.PROTOCOL:
            raise RuntimeError("The server has the plug-ins of another release of Archspan.")
        if order["do"] == "compare":
            if (own := link.nccl_settings(self.device)) != order["nccl"]:
                raise RuntimeError(
                    f"{link.INCOMPATIBLE}: the trainer has {order['nccl']}, and a server {own}"
                )
        elif order["do"] == "remove":
            shutil.rmtree(_adapter_folder(order["folder"]), ignore_errors=True)
        else:
            self._receive(order, loader)

    def _receive(self, order: Order, loader: Loader) -> None:
        update = link.Update(link.Meeting(*order["meeting"]))
        buffers = self._from_group(order, update) if "group" in order else self._from_neighbour(order, update)
        buckets = map(_unpack, buffers, order["buckets"])  # which, unlike a loop, keeps no buffer
        try:
            if "adapter" in order:
                self._keep_adapter(buckets, order["adapter"], _adapter_folder(order["folder"]))
            else:
                _load_and_prove(buckets, loader)
        except Exception:
            update.abort()
            self._leave_group()
            raise

    def _leave_group(self) -> None:
        if self.group:
            self.group.close()
            self.group = None

    def _from_group(self, order: Order, update: link.Update) -> Iterator[Tensor]:
        """The next bucket arrives while one is loaded. Each has new memory, since a loader may keep a tensor."""
        settings = order["group"]
        if self.group is None or self.group.name != settings["name"]:
            self._leave_group()
            rank = settings["first_rank"] + self.rank
            self.group = link.Group(update, settings["backend"], rank, settings["size"], self.device)
        arrived = None
        for bucket in order["buckets"]:
            buffer = torch.empty(bucket["nbytes"], dtype=torch.uint8, device=self.device)
            work = self.group.broadcast(buffer, bucket["root"])
            if arrived is not None:
                yield arrived
            try:
                link.finish(update, work)
            except link.Interrupted:
                self._leave_group()  # at once, since a stuck kernel could hold up the loader
                raise
            arrived = buffer
        if arrived is not None:
            yield arrived

    def _from_neighbour(self, order: Order, update: link.Update) -> Iterator[Tensor]:
        """From the trainer's rank on the same GPU, which fills two buffers in turn."""
        neighbour = order["neighbours"][link.gpu_name(self.device)]
        store = update.meeting._replace(address="127.0.0.1", port=neighbour["port"]).connect()
        shared = [link.open_shared(handle, self.device) for handle in neighbour["handles"]]
        for index, bucket in enumerate(order["buckets"]):
            update.wait_until(lambda: store.check([f"filled/{index}"]))  # noqa: B023
            buffer = shared[index % len(shared)][: bucket["nbytes"]].clone()
            torch.cuda.synchronize(self.device)
            store.set(f"taken/{index}", "")
            yield buffer
            del buffer

    def _keep_adapter(self, buckets: Iterator[Tensors], config: Order, folder: Path) -> None:
        """Both servers load adapters from a folder. All of a node's processes write the same one."""
        tensors = {name: tensor.to("cpu", copy=True) for bucket in buckets for name, tensor in bucket}
        folder.mkdir(mode=0o700, exist_ok=True)
        draft = folder / f"draft_{self.rank}"
        save_file(tensors, draft)
        draft.replace(folder / "adapter_model.safetensors")
        draft.write_text(json.dumps(config))
        draft.replace(folder / "adapter_config.json")


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """A server's random start also fills the buffers that it works out itself, and that no update sets."""
    saved = {name: buffer.clone() for name, buffer in model.named_buffers() if not buffer.is_meta}
    yield
    for name, buffer in model.named_buffers():
        if name in saved:
            buffer.data.copy_(saved[name])


def _adapter_folder(name: str) -> Path:
    if not name.isalnum():
        raise ValueError(f"{name!r} is no name for an adapter's folder.")
    return Path(link.ADAPTER_FOLDER.format(name))


def _unpack(buffer: Tensor, bucket: Order) -> Tensors:
    tensors = []
    for name, dtype_name, shape, offset in bucket["tensors"]:
        dtype = getattr(torch, dtype_name)
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        tensors.append((name, buffer.narrow(0, offset, nbytes).view(dtype).view(shape)))
    return tensors


@torch.no_grad()
def _load_and_prove(buckets: Iterator[Tensors], loader: Loader) -> None:
    """Servers skip a name that they do not know. So every parameter starts as NaN, and none may stay so."""
    for parameter in _plain_parameters(loader.model).values():
        parameter.data.fill_(torch.nan)
    loader.begin()
    try:
        for tensors in buckets:
            loader.load(tensors)
            del tensors  # before the next bucket takes its memory
    finally:
        missing = loader.end()
    parameters = _plain_parameters(loader.model)
    is_unset = torch.stack([parameter.amax().isnan() for parameter in parameters.values()])
    missing += [name for name, unset in zip(parameters, is_unset.tolist(), strict=True) if unset]
    if missing:
        raise RuntimeError(
            f"It got nothing, or only a part, for {len(missing)} of its weights, such as {missing[:4]}."
        )


def _plain_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Without quantised ones and their scales, which the server works out."""
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point()
        and parameter.itemsize > 1
        and parameter.numel() > 0
        and not name.endswith(("_scale", "_scale_inv"))
    }
