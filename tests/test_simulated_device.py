"""The simulated CUDA device catches what a real one would, computes rightly, and counts as its model says."""

import copy
import subprocess
import sys
from contextlib import ExitStack

import pytest
import simulated
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from simulated import Kind, SyncError, UnknownOperator, forbid_syncs, on_device, record
from support import DP2
from torch.testing import assert_close

aten = torch.ops.aten
BF16 = {"dtype": torch.bfloat16, "device": "cuda"}


def cumulative(*lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int().cuda()


def add_stray_tensor():
    return torch.ones(3, device="cuda") + torch.ones(3)


def test_a_stray_cpu_tensor_raises_with_the_remote_traceback():
    with pytest.raises(RuntimeError, match=r"same device.*test_simulated_device\.py") as caught:
        simulated.run(add_stray_tensor)
    assert "in add_stray_tensor" in str(caught.value.__cause__)


@on_device
def test_each_kind_of_sync_is_caught():
    x, index = torch.ones(4, device="cuda"), torch.arange(2, device="cuda")
    syncs = [
        lambda: x[0].item(),
        x.tolist,
        x.cpu,
        x.nonzero,
        lambda: x[x > 0],
        lambda: x[torch.arange(2)],
        lambda: x.__setitem__(index, 2.0),
        lambda: torch.ones(4).cuda(),
        lambda: torch.tensor([1, 2], device="cuda"),
        lambda: torch.empty(4).copy_(x, non_blocking=True),
        lambda: index.repeat_interleave(index),
        torch.cuda.synchronize,
        torch.cuda.Stream().synchronize,
        torch.cuda.Event().synchronize,
    ]
    for sync in syncs:
        with pytest.raises(SyncError), forbid_syncs():
            sync()
        with record() as ledger:
            sync()
        assert len(ledger.syncs) == 1
        assert "test_simulated_device.py" in ledger.syncs[0].place
    with forbid_syncs():
        x[x > 0] = 2.0
        doubled = x[index] * torch.tensor(2.0)
        with simulated.unobserved():
            assert doubled.tolist() == [4, 4]


@on_device
def test_a_hook_can_forbid_syncs_on_autograds_thread():
    x = torch.ones(4, device="cuda", requires_grad=True)
    y = x[x > 0]
    with ExitStack() as stack:
        y.register_hook(lambda grad: stack.enter_context(forbid_syncs()))
        with pytest.raises(SyncError, match="IndexBackward"):
            y.sum().backward()


@on_device
def test_memory_is_counted_poisoned_and_freed():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    x = torch.empty(1000, device="cuda")
    view = x[10:]
    assert torch.cuda.memory_allocated() == before + 4000
    assert x.cpu().isnan().all()
    x.untyped_storage().resize_(0)
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 4000)
    with pytest.raises(RuntimeError, match="freed"):
        view + 1
    x.untyped_storage().resize_(4000)
    x.fill_(2)
    assert copy.deepcopy(view).sum().item() == 1980


@on_device
def test_copies_are_told_pinned_from_pageable():
    x = torch.arange(1000.0, device="cuda")
    registered = torch.zeros(1000)
    assert torch.cuda.cudart().cudaHostRegister(registered.data_ptr(), registered.nbytes, 0) == 0
    buffers = [torch.empty(1000, pin_memory=True), torch.zeros(1000).pin_memory(), registered]
    with record() as ledger, forbid_syncs(), torch.cuda.stream(torch.cuda.Stream()):
        for buffer in buffers:
            buffer[1:].copy_(x[1:], non_blocking=True)
        fetched = x.to("cpu", non_blocking=True)
        torch.ones(1000).to("cuda", non_blocking=True)
    assert [entry.kind for entry in ledger.entries] == [Kind.PINNED_COPY] * 4 + [Kind.PAGEABLE_COPY]
    assert ledger.entries[-1].seconds == pytest.approx(4000 / 10e9)
    assert all(buffer.is_pinned() and buffer[-1] == 999 for buffer in (*buffers, fetched))
    assert torch.cuda.cudart().cudaHostUnregister(registered.data_ptr()) == 0
    assert not registered.is_pinned()


def plain_attention(query, key, value, visible):
    """On [tokens, heads, head_dim]. Gives the output and the log-sum-exp."""
    group = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * query.shape[-1] ** -0.5
    scores = scores.masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value), scores.logsumexp(-1)


def attention_case(visible, key_dim=16, value_dim=16):
    """Inputs and an output's gradient on the device, and the expected output, log-sum-exp and gradients."""
    torch.manual_seed(0)
    queries, keys = visible.shape
    shapes = [(queries, 4, key_dim), (keys, 2, key_dim), (keys, 2, value_dim), (queries, 4, value_dim)]
    tensors = [torch.randn(shape, **BF16) for shape in shapes]
    *inputs, grad = (tensor.cpu().float().requires_grad_() for tensor in tensors)
    out, lse = plain_attention(*inputs, visible)
    return tensors, [out, lse, *torch.autograd.grad(out, inputs, grad)]


def assert_all_close(actual, expected):
    assert_close([tensor.cpu().float() for tensor in actual], list(expected), atol=0.03, rtol=0.03)


@pytest.mark.parametrize(("causal", "left"), [(False, None), (True, None), (True, 2)])
@on_device
def test_variable_length_flash_matches_the_formula(causal, left):
    blocks = []
    for queries, keys in ((3, 7), (5, 5)):
        block = torch.ones(queries, keys, dtype=torch.bool)
        if causal:
            block = block.tril(keys - queries)
        if left:
            block = block.triu(keys - queries - left)
        blocks.append(block)
    visible = torch.block_diag(*blocks)
    (query, key, value, grad), expected = attention_case(visible)
    settings = (cumulative(3, 5), cumulative(7, 5), 5, 7, 0.0, causal)
    with record() as ledger:
        out, lse, *rng, _ = aten._flash_attention_forward(
            query, key, value, *settings, False, window_size_left=left
        )
    grads = aten._flash_attention_backward(
        grad, query, key, value, out, lse, *settings, *rng, window_size_left=left
    )
    assert_all_close([out, lse, *grads], expected)
    assert ledger.flops == 4 * visible.sum() * 4 * 16


@on_device
def test_flash_backward_uses_the_output_and_lse_that_it_is_given():
    (query, key, value, grad), (out, lse, _, grad_key, grad_value) = attention_case(torch.ones(4, 9).bool())
    merged = out.detach().to(**BF16).contiguous(), lse.detach().cuda()
    settings = (cumulative(4), cumulative(5), 4, 5, 0.0, False, None, None)
    grads = aten._flash_attention_backward(grad, query, key[:5], value[:5], *merged, *settings)
    assert_all_close(grads[1:], [grad_key[:5], grad_value[:5]])


@pytest.mark.parametrize("kernel", ["flash", "cudnn"])
@on_device
def test_dense_attention_matches_the_formula(kernel):
    if kernel == "flash":
        tensors, expected = attention_case(torch.ones(5, 8).bool().tril(3))
    else:
        tensors, expected = attention_case(torch.ones(5, 8).bool().tril(), key_dim=192, value_dim=128)
    *inputs, grad = (tensor.transpose(0, 1)[None].requires_grad_() for tensor in tensors)
    if kernel == "flash":
        out, lse, *_ = aten._scaled_dot_product_flash_attention(*inputs, 0.0, True)
    else:
        simulated.cudnn_shapes.clear()
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(*inputs, None, True, 0.0, True)
        assert lse.shape == (1, 4, 5, 1)
        assert len(simulated.cudnn_shapes) == 1
    out, *grads = (tensor[0].transpose(0, 1) for tensor in (out, *torch.autograd.grad(out, inputs, grad)))
    assert_all_close([out, lse.view(4, 5), *grads], expected)


@pytest.mark.parametrize("dry", [False, True])
def test_flash_refuses_what_the_real_kernel_cannot_do(dry):
    simulated.run(check_flash_limits, dry=dry)


def check_flash_limits():
    tokens = 1 << 15  # virtual, if dry
    good, lengths = torch.zeros(tokens, 2, 16, **BF16), cumulative(4, 4)
    cases = {
        "bfloat16 and float16": (good.float(), lengths, 4),
        "misaligned": (torch.zeros(tokens, 2, 24, **BF16)[..., 4:20], lengths, 4),
        "multiple of 8": (good[..., :12], lengths, 4),
        "int32": (good, lengths.long(), 4),
        "understated": (good, lengths, 3),
        "same device": (good, lengths.cpu(), 4),
    }
    for message, (x, cum_seq, longest) in cases.items():
        with pytest.raises(RuntimeError, match=message):
            aten._flash_attention_forward(x, x, x, cum_seq, cum_seq, longest, longest, 0.0, True, False)


@on_device
def test_matmuls_that_only_cuda_has():
    x, weights = torch.randn(24, 16, **BF16), torch.randn(3, 16, 8, **BF16)
    total = torch.ones(24, 8, device="cuda")
    torch.addmm(total, x, weights[0], out_dtype=torch.float32, out=total)
    assert_close(total, 1 + x.float() @ weights[0].float())

    offsets = cumulative(5, 0, 11)[1:]
    out = torch._grouped_mm(x, weights, offsets)
    assert_close(out[:16], torch.cat([x[:5] @ weights[0], x[5:16] @ weights[2]]))
    assert out[16:].isnan().all()
    grad_weights = torch._grouped_mm(x.T, out, offsets)
    assert_close(grad_weights[2], x[5:16].T @ out[5:16])
    assert grad_weights[1].isnan().all()


@on_device
def test_fused_rms_norm_matches_the_cpu():
    results = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        x, weight = (torch.randn(shape).to(device).requires_grad_() for shape in ((3, 5, 16), (16,)))
        out = torch.nn.functional.rms_norm(x, (16,), weight, 1e-6)
        results.append([out, *torch.autograd.grad(out.sin().sum(), (x, weight))])
    assert_close(*results, check_device=False)


def norm_and_gate(x, residual, weight):
    residual += x
    wide = residual.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight
    gate, up = normed.chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype), normed.logsumexp(-1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@on_device
def test_a_compiled_function_matches_eager_at_any_length(dtype):
    compiled = torch.compile(norm_and_gate, fullgraph=True, dynamic=False)
    for length, stance in ((5, "default"), (1500, "fail_on_recompile")):
        x, residual = (torch.randn(length, 96, dtype=dtype, device="cuda") for _ in range(2))
        weight, expected_residual = torch.randn(96, device="cuda"), residual.clone()
        for tensor in (x, residual):
            torch._dynamo.mark_dynamic(tensor, 0)
        with torch.compiler.set_stance(stance), record() as ledger, forbid_syncs():
            actual = compiled(x, residual, weight)
        tolerance = 0.05 if dtype == torch.bfloat16 else 1e-5
        assert_close(actual, norm_and_gate(x, expected_residual, weight), atol=tolerance, rtol=tolerance)
        assert_close(residual, expected_residual)
        assert ledger.entries
        assert all(entry.name.startswith("triton_") for entry in ledger.entries)
    with simulated.eager_regions(), record() as ledger:
        compiled(x, residual, weight)
    assert "silu" in ledger.by_name()


def gather_gradient(table, rows, grad):
    return torch.func.vjp(lambda table: table[rows].cumsum(1), table)[1](grad)


@on_device
def test_a_compiled_gradient_with_a_scan_and_atomics_matches_eager():
    table, grad = torch.randn(5, 24, **BF16), torch.randn(9, 24, **BF16)
    rows = torch.arange(9, device="cuda") % 4
    compiled = torch.compile(gather_gradient, fullgraph=True)
    assert_close(compiled(table, rows, grad), gather_gradient(table, rows, grad), atol=0.1, rtol=0.02)
    with pytest.raises(AssertionError, match="index out of bounds"):
        compiled(table, rows + 2, grad)


def gather_left_halves(table, rows):
    return table[rows, :512] * 2


@on_device(dry=True)
def test_a_compiled_kernel_costs_the_bytes_that_it_touches():
    table, rows = torch.empty(100_000, 1024, **BF16), torch.arange(4096, device="cuda") * 7
    with record() as ledger:
        torch.compile(gather_left_halves, fullgraph=True)(table, rows)
    assert ledger.launches == 1
    assert ledger.nbytes == pytest.approx(2 * 4096 * 512 * 2 + rows.nbytes)
    assert len(simulated.compile_kernels(90, matching="triton_poi_fused_index")) == 1


@triton.jit
def square_matmul(left, right, out, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    a, b = tl.load(left + offsets), tl.load(right + offsets)
    tl.store(out + offsets, tl.dot(a, b) + a * b + tl.sum(a, 1)[:, None])


@on_device
def test_a_hand_written_kernel_runs_in_bfloat16_and_compiles():
    a, b, out = (torch.randn(32, 32, **BF16) for _ in range(3))
    with record() as ledger:
        square_matmul[(1,)](a, b, out, SIZE=32, num_warps=2)
    assert_close(out, a @ b + a * b + a.sum(1, keepdim=True), atol=0.1, rtol=0.02)
    assert (ledger.nbytes, ledger.flops) == (3 * a.nbytes, 2 * 32**3)
    assert [architecture for _, architecture in simulated.compile_kernels(matching="square")] == [80, 90, 100]
    with pytest.raises(RuntimeError, match="illegal memory access"):
        square_matmul[(1,)](a, a, a, SIZE=64)
    with pytest.raises(ValueError, match="cpu tensor"):
        square_matmul[(1,)](a.cpu(), b, out, SIZE=32)


@on_device(dry=True)
def test_the_cost_of_known_operators():
    x = torch.empty(1 << 16, 1 << 16, **BF16)  # 8 GiB, which do not exist
    with record() as ledger:
        (x @ x).add_(x)
    costs = {kind: part.seconds for kind, part in ledger.by_kind().items()}
    assert costs == pytest.approx(
        {Kind.MATMUL: 2e-6 + 2 * 2**48 / 650e12, Kind.ELEMENTWISE: 2e-6 + 3 * 2**33 / 2.6e12}
    )
    assert ledger.host_seconds == pytest.approx(24e-6)


@on_device
def test_an_unknown_operator_is_not_free():
    x = torch.ones(4, 4, device="cuda")
    with record() as ledger:
        torch.trace(x)
    with pytest.raises(UnknownOperator, match="trace"):
        ledger.by_kind()


@on_device(dry=True)
def test_dry_experts_get_plausible_and_consistent_counts():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    try:
        tokens = torch.empty(8192, 2048, **BF16)
        chosen = (tokens @ torch.empty(2048, 16, **BF16)).softmax(-1).topk(2).indices.flatten()
        counts = torch.zeros(16, dtype=torch.long, device="cuda").index_add_(
            0, chosen, torch.ones_like(chosen)
        )
        everyone, incoming = counts.new_empty(4 * 16), torch.empty_like(counts)
        dist.all_gather_into_tensor(everyone, counts)
        dist.all_to_all_single(incoming, counts)
        assert all(900 < count < 1150 for count in counts.tolist())
        assert (
            everyone.view(4, 4, 4)[:, 1].flatten().tolist() == incoming.tolist() == counts[4:8].tolist() * 4
        )

        sent_sizes, received_sizes = (own.view(4, 4).sum(1).tolist() for own in (counts, incoming))
        sent, received = tokens[chosen.argsort() // 2], tokens.new_empty(sum(received_sizes), 2048)
        with record() as ledger:
            dist.all_to_all_single(received, sent, received_sizes, sent_sizes)
        assert ledger.seconds == pytest.approx(10e-6 + max(sent.nbytes, received.nbytes) / 350e9)
    finally:
        dist.destroy_process_group()


def sum_over_ranks():
    total = torch.full((2,), dist.get_rank() + 1.0, device="cuda")
    dist.all_reduce(total)
    return str(total.device), total.tolist()


def test_two_ranks_each_have_a_device():
    assert simulated.run_on_ranks(DP2, sum_over_ranks) == [("cuda:0", [3, 3])] * 2


def test_a_script_runs_on_the_device(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch\nkept = torch.ones(1).pin_memory()\nprint(kept.cuda().device, sys.argv[1])"
    )
    command = [sys.executable, "-m", "simulated", script, "--flag"]
    assert subprocess.check_output(command, text=True).split() == ["cuda:0", "--flag"]


@triton.jit
def add_number(values, number, SIZE: tl.constexpr):
    tl.store(values + tl.arange(0, SIZE), tl.load(values + tl.arange(0, SIZE)) + number)


@on_device
def test_a_graph_runs_only_when_replayed_with_the_values_of_its_capture():
    compiled = torch.compile(lambda x: x * 2 + 1)
    x, calls, numbers = torch.ones(4, device="cuda"), torch.zeros(1, device="cuda"), [10.0]

    def step():
        calls.add_(1)
        out = compiled(x.flip(0))
        add_number[(1,)](out, numbers[0], 4)
        return out

    with simulated.unobserved():
        step()
    with record() as eager:
        step()
    graph = torch.cuda.CUDAGraph()
    with record() as capturing, torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        out = step()
    assert out.isnan().all() and calls.item() == 2 and not capturing.launches

    numbers[0] = 20.0
    x.copy_(torch.arange(4))
    with record() as replayed:
        graph.replay()
    assert out.tolist() == [17, 15, 13, 11] and calls.item() == 3
    assert (eager.launches, replayed.launches) == (4, 1) and replayed.seconds == eager.seconds
    graph.reset()
    with pytest.raises(RuntimeError, match="preceding successful capture"):
        graph.replay()


@on_device
def test_a_capture_refuses_syncs_pageable_copies_and_compilation():
    x = torch.ones(4, device="cuda")
    refused = [
        x.tolist,
        x.nonzero,
        torch.cuda.synchronize,
        lambda: x.copy_(torch.ones(4), non_blocking=True),
        lambda: torch.compile(lambda x: x - 3)(x),
    ]
    for action in refused:
        with pytest.raises(RuntimeError, match="during capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            action()
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        x.tolist()
    torch.cuda.set_sync_debug_mode("default")


@on_device
def test_a_graph_does_not_keep_its_inputs_alive():
    for spoil in (list.clear, lambda kept: kept[0].untyped_storage().resize_(64)):
        for kept in ([torch.ones(4, device="cuda")], [torch.ones(4).pin_memory()]):
            if kept[0].is_cpu and spoil is not list.clear:
                continue
            graph, out = torch.cuda.CUDAGraph(), torch.zeros(4, device="cuda")
            with torch.cuda.graph(graph):
                out.copy_(kept[0], non_blocking=True)
            kept[0].fill_(5)
            graph.replay()
            assert out.tolist() == [5] * 4
            spoil(kept)
            with pytest.raises(RuntimeError, match="freed or moved"):
                graph.replay()


@on_device
def test_a_replay_overwrites_the_outputs_of_later_graphs_in_its_pool():
    x, pool, outputs = torch.ones(4, device="cuda"), torch.cuda.graph_pool_handle(), []
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    for graph in (first, second):
        with torch.cuda.graph(graph, pool):
            outputs.append(x * 2 + 1)
    first.replay()
    second.replay()
    assert outputs[0].tolist() == outputs[1].tolist() == [3] * 4
    first.replay()
    assert outputs[1].isnan().all()


@on_device(dry=True)
def test_a_dry_graph_counts_its_kernels_collectives_and_pool():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        x, count, graph = torch.empty(4096, 4096, **BF16), cumulative(3), torch.cuda.CUDAGraph()
        before = torch.cuda.memory_allocated()
        with torch.cuda.graph(graph):
            x @ x @ x
            total = count + 1
            dist.all_reduce(total)
        assert torch.cuda.memory_allocated() - before == pytest.approx(2 * x.nbytes, abs=100)
        with record() as ledger:
            graph.replay()
        assert ledger.flops == 4 * 4096**3 and ledger.launches == 1 and Kind.COLLECTIVE in ledger.by_kind()
        assert total.tolist() == [2, 8]
        graph.reset()
        assert torch.cuda.memory_allocated() - before == total.nbytes
    finally:
        dist.destroy_process_group()
