"""Every family against transformers, on every layout: round trip, logits, raw gradients and the sampler."""

import pytest
import tiny
from support import CP2, DP2, EP2, ONE, PP2, TP2, in_turn, slow

from archspan.bridge.family import FAMILIES
from archspan.config.layout import Layout
from archspan.verify import verify_model

WITH_EXPERTS = [*tiny.SPARSE, *(name for name in tiny.VISION if name.endswith("-moe"))]
AWKWARD = ["llama-tied", "llama-odd-heads", "deepseek-v3", "qwen3-vl-moe"]
OTHERS = [name for name in tiny.MODELS if name not in AWKWARD]
WITH_TWO_EXPERT_RANKS = (EP2, Layout(tp=2, etp=2))
FOUR = (Layout(tp=2, pp=2), Layout(tp=4), Layout(cp=2, pp=2))
FOUR_WITH_EXPERTS = (Layout(tp=2, cp=2, ep=2, etp=2), Layout(dp=2, pp=2, vpp=2, ep=2))
LAYER_KINDS = [
    "qwen3.5-vl-moe",
    "gemma3-vision",
    "minimax-m2",
]  # tests/trainer/test_layer_kinds.py has the others
TWO_STAGES_AT_MOST = ("gemma4-small",)
CASES = [
    *((name, ONE) for name in tiny.MODELS),
    *((name, layout) for name in AWKWARD for layout in (TP2, PP2, CP2)),
    *(slow(name, layout) for name in OTHERS for layout in (TP2, PP2, CP2) if name not in LAYER_KINDS),
    *in_turn(LAYER_KINDS, (TP2, PP2, CP2)),
    *(slow(name, layout) for name in WITH_EXPERTS if name not in AWKWARD for layout in WITH_TWO_EXPERT_RANKS),
    *in_turn(["deepseek-v3", "qwen3-vl-moe"], WITH_TWO_EXPERT_RANKS),
    *(slow(name, DP2) for name in tiny.MODELS),
    *(slow(name, layout) for name in WITH_EXPERTS for layout in FOUR_WITH_EXPERTS),
    *((name, Layout(pp=2, vpp=2)) for name in AWKWARD[1::2]),
    *(slow(name, Layout(pp=2, vpp=2)) for name in OTHERS + AWKWARD[::2] if name not in TWO_STAGES_AT_MOST),
    *(slow(name, layout) for name in tiny.MODELS for layout in FOUR),
]


@pytest.mark.parametrize(("name", "layout"), CASES, ids=str)
def test_equals_transformers(model, shared_ranks, name, layout):
    checks = verify_model(str(model(name)), layout)
    assert len(checks) == (3 if name in tiny.CLASSIFIERS else 4)
    assert [check for check in checks if not check.passed] == []


def test_every_registered_architecture_has_a_tiny_model():
    assert set(FAMILIES) <= {architecture for architecture, _ in tiny.MODELS.values()}
