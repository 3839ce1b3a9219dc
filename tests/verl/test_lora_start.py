import pytest
import torch

from archspan.bridge.lora import Lora


@pytest.mark.parametrize("init", ["kaiming", "xavier"])
def test_the_first_factor_spreads_as_torchs_initialiser_does(init):
    generator = torch.Generator().manual_seed(0)
    expected = torch.empty(64, 512)
    if init == "xavier":
        torch.nn.init.xavier_normal_(expected, generator=generator)
    else:
        torch.nn.init.kaiming_uniform_(expected, a=5**0.5, generator=generator)
    factor = Lora(64, init=init).initial("q_proj.lora_A.weight", (64, 512), None)
    assert factor.std() == pytest.approx(expected.std().item(), rel=0.02)
