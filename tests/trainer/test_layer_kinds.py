"""A whole step for each family with layers of its own kind, on prompts longer than any window, chunk or index."""

import oracle
import pytest
from support import CP2, EP2, ONE, PP2, TP2, flags, slow

ROWS = [{"prompt": "the quick brown fox " * (3 + n), "answer": "x"} for n in range(2)]
DENSE = ("qwen3.5", "qwen3.5-vl", "gemma3", "gemma3-vision", "gemma4-small")
WITH_EXPERTS = (
    "qwen3.5-vl-moe",
    "qwen3-next",
    "gpt-oss",
    "gemma4-moe",
    "glm4-moe-lite",
    "minimax-m2",
    "glm-5",
    "deepseek-v3.2",
)
QUICK = {("qwen3-next", CP2), ("gpt-oss", EP2), ("glm-5", PP2), ("gemma4-moe", TP2)}
PAIRS = [
    *((name, layout) for name in (*DENSE, *WITH_EXPERTS) for layout in (ONE, TP2, PP2, CP2)),
    *((name, EP2) for name in WITH_EXPERTS),
]


@pytest.mark.parametrize(
    ("name", "layout"), [pair if pair in QUICK else slow(*pair) for pair in PAIRS], ids=str
)
def test_log_probs_and_raw_gradient(job, model, shared_ranks, name, layout):
    job.rows(ROWS)
    step = ("trainer.prompts_per_step=2", "rollout.temperature=0.5", "engine.max_tokens_per_microbatch=130")
    run = job.train(*step, *flags(layout), *oracle.PLAIN_DESCENT, model=name)
    oracle.assert_grpo_step(run, model(name), 0.5)
    assert min(len(episode["prompt_ids"]) for episode in run.episodes()) > 64
