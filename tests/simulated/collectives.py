"""Collectives on device tensors: through gloo in NCCL's place, or mirrored under torch's fake process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from simulated import dry_mode, ledger, memory
from simulated.call import Call
from simulated.checks import require
from simulated.cost import Kind
from simulated.memory import tensors_in

SUM = int(dist.ReduceOp.SUM)
GATHERS = {"_allgather_base_", "allgather_into_tensor_coalesced_"}
REDUCE_SCATTERS = {"_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"}


def run(call: Call) -> Any:
    group = dist.ProcessGroup.unbox(call["process_group"])
    require(all(tensor.is_cuda for tensor in call.tensors), "NCCL takes only CUDA tensors")
    if call.name not in ("allgather_", "reduce_scatter_"):  # which copy through a flat buffer
        is_dense = all(torch.ops.aten.is_non_overlapping_and_dense(tensor) for tensor in call.tensors)
        require(is_dense, "NCCL takes only dense tensors")
    _account(call, group)
    is_virtual = any(memory.is_virtual(tensor) for tensor in call.tensors)
    if is_virtual:
        for tensor in tensors_in(call.args[0]):
            dry_mode.forget_values(tensor)
        work = _finished_work()
    else:
        args = memory.map_tensors(memory.to_host, call.args)
        if group._get_backend(memory.DEVICE).name() == "fake":
            _mirror(call, args, group)
            work = _finished_work()
        elif call.name == "allgather_" and len({part.shape for part in args[0][0]}) > 1:
            work = _gather_uneven(args[0][0], args[1][0], group)
        else:
            result = call.operator.overload(*args, **call.kwargs)
            work = result[-1] if isinstance(result, tuple) else result
    return (call.args[0], work) if len(call.operator.schema.returns) == 2 else work


def skip(call: Call) -> Any:
    """The result of a collective that is only captured."""
    return (call.args[0], _finished_work()) if len(call.operator.schema.returns) == 2 else _finished_work()


def run_to_the_end(call: Call) -> None:
    result = run(call)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def _finished_work() -> Any:
    return torch._C._distributed_c10d.FakeWork().boxed()


def _account(call: Call, group: dist.ProcessGroup) -> None:
    """A collective moves the larger of its input and its output."""
    nbytes = max(sum(tensor.nbytes for tensor in tensors_in(argument)) for argument in call.args)
    if call.name == "barrier":
        ledger.note_sync("barrier")
    if group.size() > 1:
        ledger.note(Kind.COLLECTIVE, call.name, nbytes)
    elif len({tensor.data_ptr() for tensor in call.tensors}) > 1 and not call.name.startswith("allreduce"):
        ledger.note(Kind.ELEMENTWISE, call.name, 2 * nbytes)  # alone, it is a copy, or nothing if in place


def _gather_uneven(parts: list[Tensor], own: Tensor, group: dist.ProcessGroup) -> Any:
    """NCCL gathers parts of different sizes, and gloo does not."""
    parts[group.rank()].copy_(own)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)
    return _finished_work()


def _mirror(call: Call, args: tuple[Any, ...], group: dist.ProcessGroup) -> None:
    """Give the result that there would be if every peer held this rank's values."""
    rank, size = group.rank(), group.size()
    outputs, inputs = list(tensors_in(args[0])), list(tensors_in(args[1]))
    if call.name in GATHERS:
        for output, own in zip(outputs, inputs, strict=True):
            output.view(-1).copy_(own.flatten().repeat(size))
    elif call.name in REDUCE_SCATTERS:
        for output, own in zip(outputs, inputs, strict=True):
            output.view(-1).copy_(own.view(size, -1)[rank].clone())
    elif call.name in ("allgather_", "gather_"):
        for output in outputs:
            _fill_with(output, inputs[0])
    elif call.name in ("alltoall_", "reduce_scatter_"):
        for output in outputs:
            _fill_with(output, inputs[rank])
    elif call.name == "alltoall_base_":
        splits = call["input_split_sizes"] or [len(inputs[0]) // size] * size
        _fill_with(outputs[0], inputs[0].split(splits)[rank])
    if "reduce_op" in call.named and call["reduce_op"].op() == SUM:
        for output in outputs:
            if output.dtype != torch.bool:
                output.mul_(size)


def _fill_with(output: Tensor, values: Tensor) -> None:
    """Repeat the values as often as they fit."""
    if values.numel():
        positions = torch.arange(output.numel()) % values.numel()
        output.copy_(values.flatten()[positions].view(output.shape))


def install() -> None:
    c10d = dist.distributed_c10d
    real_config = c10d.BackendConfig.__init__

    def config(self: Any, backend: str) -> None:
        real_config(self, backend)
        for device, name in self.device_backend_map.items():
            if name == "nccl":
                self.device_backend_map[device] = c10d.Backend("gloo")

    real_init = dist.init_process_group

    def init_process_group(backend: str | None = None, *args: Any, **options: Any) -> None:
        options.pop("device_id", None)  # it would make NCCL connect at once
        real_init((backend or "gloo").replace("nccl", "gloo"), *args, **options)

    c10d.BackendConfig.__init__ = config
    dist.init_process_group = init_process_group
