"""Every family against transformers, on every layout: round trip, logits, raw gradients and the sampler."""

import pytest
import tiny
from support import CP2, DP2, EP2, ONE, PP2, TP2

from archspan.bridge.family import FAMILIES
from archspan.config.layout import Layout
from archspan.verify import verify_model

WITH_EXPERTS = [*tiny.SPARSE, "qwen3-vl-moe"]
AWKWARD = ["llama-tied", "llama-odd-heads", "deepseek-v3", "qwen3-vl-moe"]
CASES = [
    *((name, layout) for name in tiny.MODELS for layout in (ONE, TP2, PP2, CP2)),
    *((name, layout) for name in WITH_EXPERTS for layout in (EP2, Layout(tp=2, etp=2))),
    *(
        pytest.param(name, layout, marks=[] if name in AWKWARD else pytest.mark.slow)
        for name in WITH_EXPERTS
        for layout in (Layout(tp=2, cp=2, ep=2, etp=2), Layout(dp=2, pp=2, vpp=2, ep=2))
    ),
    *(
        pytest.param(name, layout, marks=[] if name in AWKWARD else pytest.mark.slow)
        for name in tiny.MODELS
        for layout in (DP2, Layout(pp=2, vpp=2), Layout(tp=2, pp=2), Layout(tp=4), Layout(cp=2, pp=2))
    ),
]


@pytest.mark.parametrize(("name", "layout"), CASES, ids=str)
def test_equals_transformers(model, shared_ranks, name, layout):
    checks = verify_model(str(model(name)), layout)
    assert len(checks) == (3 if name in tiny.CLASSIFIERS else 4)
    assert [check for check in checks if not check.passed] == []


def test_every_registered_architecture_has_a_tiny_model():
    assert set(FAMILIES) <= {architecture for architecture, _ in tiny.MODELS.values()}
