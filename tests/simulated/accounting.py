"""Classifies each operator for the cost model, counts its bytes and FLOPs, and knows which ones sync."""

from typing import Any

import torch

from simulated import attention, ledger, memory
from simulated.call import Call
from simulated.cost import Kind, matmul_kind
from simulated.memory import tensors_in, touched_bytes

# The host waits for these, to learn a value or an output's size.
SYNCING = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount",
    "_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive",
}  # fmt: skip

# Names below are without the underscore that marks an in-place form.
MATMULS = {
    "mm": "self",
    "bmm": "self",
    "addmm": "mat1",
    "_addmm_activation": "mat1",
}  # the left operand's name
ATTENTION = {
    "_flash_attention_forward": Kind.FLASH_FORWARD,
    "_flash_attention_backward": Kind.FLASH_BACKWARD,
    "_scaled_dot_product_flash_attention": Kind.FLASH_FORWARD,
    "_scaled_dot_product_flash_attention_backward": Kind.FLASH_BACKWARD,
    "_scaled_dot_product_cudnn_attention": Kind.CUDNN_FORWARD,
    "_scaled_dot_product_cudnn_attention_backward": Kind.CUDNN_BACKWARD,
}
# They write `self` without reading it.
OVERWRITING = {"copy", "fill", "zero", "normal", "uniform", "random", "bernoulli", "exponential", "_foreach_copy", "_foreach_zero"}  # fmt: skip
# They read as much of `self` as they output.
GATHERS = {"index", "index_select", "gather", "take"}
# They touch as much of `self` as they are given. The value says whether they also read that part.
SCATTERS = {
    "_index_put_impl": None, "scatter": False, "scatter_add": True, "scatter_reduce": True,
    "index_add": True, "index_copy": False, "index_fill": False,
}  # fmt: skip
# They move their inputs and outputs once, as do those that torch tags as pointwise or as reductions.
MEMORY_BOUND = {
    *SYNCING, *OVERWRITING, *GATHERS, *SCATTERS,
    "arange", "linspace", "eye", "randperm", "multinomial", "tril", "triu", "flip", "roll",
    "cat", "_chunk_cat", "split_with_sizes_copy", "repeat_interleave", "masked_fill", "masked_scatter", "where",
    "sort", "topk", "searchsorted", "bucketize", "histc", "isin", "nonzero_static", "count_nonzero",
    "cumsum", "cumprod", "_cummax_helper", "_cummin_helper", "_logcumsumexp",
    "sum", "mean", "prod", "max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "all", "any",
    "var", "std", "var_mean", "std_mean", "linalg_vector_norm", "dot", "addmv",
    "eq", "ne", "lt", "le", "gt", "ge", "floor_divide", "polar", "complex", "_assert_async",
    "gelu", "gelu_backward", "silu", "silu_backward", "softplus", "softplus_backward", "threshold_backward",
    "log_sigmoid_forward", "log_sigmoid_backward", "native_dropout", "native_dropout_backward",
    "_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data",
    "nll_loss_forward", "nll_loss_backward", "embedding_dense_backward",
    "native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward",
    "_fused_adam", "_fused_adamw",
    "_foreach_add", "_foreach_sub", "_foreach_mul", "_foreach_div", "_foreach_sqrt", "_foreach_lerp",
    "_foreach_addcmul", "_foreach_addcdiv", "_foreach_norm", "_foreach_powsum", "_foreach_max",
}  # fmt: skip
MEMORY_BOUND_TAGS = {
    getattr(torch.Tag, name) for name in ("pointwise", "reduction") if hasattr(torch.Tag, name)
}


def is_host_copy(call: Call) -> bool:
    return call.name == "copy_" and call["self"].is_cuda != call["src"].is_cuda


def sync_reason(call: Call) -> str | None:
    """Why the host would wait for the device in this call, if it would."""
    if call.name in SYNCING:
        return call.name
    if is_host_copy(call):
        if not call["non_blocking"]:
            return "a blocking copy to the device" if call["self"].is_cuda else "a blocking copy to the host"
        if call["self"].is_cpu and not call["self"].is_pinned():
            return "a copy to pageable memory"
    if call.name == "repeat_interleave" and call["output_size"] is None:
        return "repeat_interleave without output_size"
    if call.name == "histc" and call["min"] == call["max"]:
        return "histc without a range"
    if indices := call.indices:
        has_mask = any(index.dtype == torch.bool for index in indices)
        sets_number = call.name == "_index_put_impl_" and call["values"].is_cpu
        if has_mask and sets_number and len(indices) == 1 and not call["accumulate"]:
            return None  # torch turns this into masked_fill_
        if has_mask:
            return "indexing with a mask"
        if any(index.is_cpu for index in indices):
            return "indexing with a CPU tensor"
        if sets_number:
            return "index_put with a number, which is copied to the device"
    return None


def account(call: Call, result: Any) -> None:
    name = call.name.removesuffix("_")
    if name == "_local_scalar_dense":
        ledger.note(Kind.PINNED_COPY, call.name, call["self"].element_size())
    elif is_host_copy(call):
        host = call["src"] if call["self"].is_cuda else call["self"]
        kind = Kind.PINNED_COPY if host.is_pinned() else Kind.PAGEABLE_COPY
        on_device = call["self"] if call["self"].is_cuda else call["src"]
        ledger.note(kind, "to device" if call["self"].is_cuda else "to host", on_device.nbytes)
    elif any(tensor.numel() for tensor in (*call.tensors, *tensors_in(result))):
        kind, flops = _classify(name, call, result)
        ledger.note(kind, call.name, _moved_bytes(name, call, result), flops)


def _classify(name: str, call: Call, result: Any) -> tuple[Kind, int]:
    if name in MATMULS:
        left = call[MATMULS[name]]
        return matmul_kind(left.itemsize), 2 * left.numel() * call["mat2"].shape[-1]
    if name == "baddbmm":
        return matmul_kind(call["batch1"].itemsize), 2 * call["batch1"].numel() * call["batch2"].shape[-1]
    if name == "convolution":
        return matmul_kind(result.itemsize), 2 * result.numel() * call["weight"].shape[1:].numel()
    if name == "convolution_backward":
        flops = 2 * call["grad_output"].numel() * call["weight"].shape[1:].numel()
        return matmul_kind(call["weight"].itemsize), flops * sum(call["output_mask"][:2])
    if name == "_grouped_mm":
        left, right = call["self"], call["mat2"]
        groups_share_columns = left.dim() == 3 and right.dim() == 2
        left_elements = left.shape[1:].numel() if groups_share_columns else left.numel()
        kind = Kind.FLOAT32_MATMUL if left.dtype == torch.float32 else Kind.GROUPED_MATMUL
        return kind, 2 * left_elements * right.shape[-1]
    if name in ATTENTION:
        return ATTENTION[name], _attention_flops(call)
    if name in MEMORY_BOUND or MEMORY_BOUND_TAGS.intersection(call.operator.overload.tags):
        return Kind.ELEMENTWISE, 0
    return Kind.UNKNOWN, 0


def _attention_flops(call: Call) -> int:
    """For the pairs of a query and a key that the mask lets through."""
    query, key, causal = memory.to_meta(call["query"]), memory.to_meta(call["key"]), call["is_causal"]
    if call.name.startswith("_flash"):
        lengths = [call["cum_seq_q"], call["cum_seq_k"], call["max_q"], call["max_k"]]
        window = [call["window_size_left"], call["window_size_right"], call.named.get("seqused_k")]
        arguments = memory.map_tensors(memory.to_host, [*lengths, causal, *window])
        sequences, heads = attention.flash_sequences(query, key, *arguments), query.shape[-2]
    elif "cudnn" in call.name:
        sequences, heads = attention.cudnn_sequences(query, key, causal), query.shape[1]
    else:
        sequences, heads = attention.dense_flash_sequences(query, key, causal), query.shape[1]
    pairs = heads * sum(sequence.count_pairs() for sequence in sequences)
    key_dim, value_dim = key.shape[-1], call["value"].shape[-1]
    if call.name.endswith("backward"):  # the scores again, and the gradients of both matmuls' operands
        return 2 * pairs * (3 * key_dim + 2 * value_dim)
    return 2 * pairs * (key_dim + value_dim)


def _total(value: Any) -> int:
    return sum(touched_bytes(tensor) for tensor in tensors_in(value) if tensor.is_cuda)


def _moved_bytes(name: str, call: Call, result: Any) -> int:
    inputs = {key: value for key, value in call.named.items() if key not in _outputs(name, call)}
    written = _total(call.written or result)
    if name in GATHERS:
        source = inputs.pop("self")
        return _total(inputs) + min(written, _total(source)) + written
    if name == "_grouped_mm" and call["self"].dim() == 2 and call["mat2"].dim() == 3:
        ends = memory.to_host(call["offs"])  # an expert without a token is not read
        used = int(ends.diff(prepend=ends.new_zeros(1)).count_nonzero())
        matrices = _total(inputs.pop("mat2")) * used // len(ends)
        return _total(inputs) + matrices + written
    if name in SCATTERS:
        target = inputs.pop("self")
        is_in_place = call.name.endswith("_")
        accumulates = call["accumulate"] if SCATTERS[name] is None else SCATTERS[name]
        scattered = _scattered_elements(name, call) * target.element_size() * (2 if accumulates else 1)
        return _total(inputs) + scattered + (0 if is_in_place else 2 * written)
    if name in (
        "_fused_adam",
        "_fused_adamw",
    ):  # the schema allows it to write the gradients, but it does not
        written -= _total(call["grads"])
    return _total(inputs) + written


def _outputs(name: str, call: Call) -> list[str]:
    """The arguments that are written without being read."""
    if name in OVERWRITING:
        return call.operator.written_names
    outputs = [key for key in call.operator.written_names if key in call.kwargs]
    return [*outputs, "self"] if call.named.get("beta") == 0 and name in MATMULS else outputs


def _scattered_elements(name: str, call: Call) -> int:
    target = call["self"]
    if name.startswith("scatter"):
        return call["index"].numel()
    if name.startswith("index_"):
        return call["index"].numel() * target.numel() // max(1, target.size(call["dim"]))
    if any(index.dtype == torch.bool for index in call.indices):
        return target.numel()
    untouched = [size for dim, size in enumerate(target.shape) if not _is_indexed(call["indices"], dim)]
    return (
        torch.broadcast_shapes(*(index.shape for index in call.indices)).numel()
        * torch.Size(untouched).numel()
    )


def _is_indexed(indices: list[Any], dim: int) -> bool:
    return dim < len(indices) and indices[dim] is not None
