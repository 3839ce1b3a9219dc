"""The gated delta net's decoding step."""

import pytest
import simulated
import torch
from simulated import on_device
from torch.nn import functional
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from archspan.device import current_device
from archspan.ops import forms
from archspan.ops.delta_rule import Lengths, random_inputs
from archspan.ops.delta_rule.step import delta_step


def inputs_of(tokens, key_shape, value_shape, dtype):
    key, value = (
        torch.empty(1, *shape, dtype=dtype, device=current_device()) for shape in (key_shape, value_shape)
    )
    return random_inputs(key, value, Lengths([1] * tokens, key.device))


def test_the_step_is_transformers_recurrence_in_its_slots():
    *inputs, initial = inputs_of(3, (2, 6), (4, 10), torch.float32)
    states = functional.pad(initial, (0, 0) * 3 + (1, 0))
    sources, targets = torch.tensor([[3, 1, 2], [3, 0, 2]], device=states.device)
    before = states.clone()
    out = delta_step(*inputs, states, sources, targets)

    query, key, value, log_decay, beta = (tensor.unsqueeze(1) for tensor in inputs)
    query, key = (heads.repeat_interleave(2, dim=2) for heads in (query * 6**0.5, key))
    expected, final = torch_recurrent_gated_delta_rule(
        query, key, value, g=log_decay, beta=beta, initial_state=before[sources], output_final_state=True
    )
    torch.testing.assert_close(out, expected.squeeze(1))
    torch.testing.assert_close(states, torch.stack([before[0], before[1], final[2], final[0]]))


@pytest.mark.slow
@on_device(eager=True)
def test_the_kernel_compiles_for_published_heads_and_moves_each_state_twice():
    forms.forget()
    *inputs, states = inputs_of(8, (2, 128), (4, 128), torch.bfloat16)
    states = functional.pad(states, (0, 0) * 3 + (1, 0))
    slots = torch.arange(1, 9, device=states.device)
    delta_step(*inputs, states, slots, slots)
    assert [choice.form for choice in forms.choices] == ["Triton"]
    with simulated.record() as ledger:
        delta_step(*inputs, states, slots, slots)
    assert not ledger.syncs
    assert sum(entry.nbytes for entry in ledger.entries) == pytest.approx(2 * states[1:].nbytes, rel=0.03)
    assert simulated.compile_kernels(80, 90, 100, matching="step")
