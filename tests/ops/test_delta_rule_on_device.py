"""flash-linear-attention's own kernels, in Triton's interpreter on the simulated device."""

import pytest
import simulated
import torch
from simulated import on_device

from archspan.ops import forms
from archspan.ops.attention import Tree
from archspan.ops.delta_rule.forks import Forks, delta_net

pytestmark = pytest.mark.slow
TREES = [Tree(70, (Tree(1), Tree(2, (Tree(66), Tree(5))))), Tree(9)]


def results_and_gradients(device, dtype):
    size = sum(tree.size for tree in TREES)
    shapes = [(size, 1, 128), (1, 128, 4), (size, 2), (size, 2), (size, 2, 32)]
    projected, weight, decay, rate, grad = forms.random_tensors(shapes, torch.bfloat16, device)
    inputs = (projected.to(dtype), weight.to(dtype), -(decay.float() - 4).exp(), rate.float().sigmoid())
    leaves, forks = [tensor.requires_grad_() for tensor in inputs], Forks(TREES, 4, device)

    def run():
        out = delta_net(*leaves, 32, forks)
        return [out, *torch.autograd.grad(out, leaves, grad.to(dtype))]

    return run


@on_device(eager=True)
def test_fla_passes_its_check_and_forks_states_without_a_sync():
    forms.forget("delta rule")
    results_and_gradients(torch.device("cuda", 0), torch.bfloat16)()
    assert [choice.form for choice in forms.choices if choice.operation == "delta rule"] == ["fla"]

    run = results_and_gradients(torch.device("cuda", 0), torch.bfloat16)
    with simulated.forbid_syncs(), simulated.record() as ledger:
        found = run()
    # A scan for each of the three depths: forward, again for the backward pass, and backward.
    assert sum("blockdim64" in entry.name for entry in ledger.entries) == 9
    expected = results_and_gradients(torch.device("cpu"), torch.float32)()
    forms.require_close([tensor.cpu() for tensor in found], expected, torch.bfloat16)


@on_device(eager=True)
def test_the_matmuls_need_no_sync_either():
    results_and_gradients(torch.device("cuda", 0), torch.float32)()
    run = results_and_gradients(torch.device("cuda", 0), torch.float32)
    with simulated.forbid_syncs():
        found = run()
    expected = results_and_gradients(torch.device("cpu"), torch.float32)()
    forms.require_close([tensor.cpu() for tensor in found], expected, torch.float32)
