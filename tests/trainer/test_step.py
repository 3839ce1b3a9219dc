"""A whole step, from the data file to the exported model, against transformers on the same episodes."""

from functools import partial

import oracle
import pytest
import tiny
import torch
from support import CP2, DP2, EP2, ONE, PP2, TP2, assert_same_tensors, flags, in_turn, slow, tensors

from archspan.batch.episode import Episode, Prompt
from archspan.bridge import AutoBridge
from archspan.bridge.family import find_family
from archspan.bridge.state_dict_adapter import Stored
from archspan.config.engine import EngineConfig
from archspan.config.layout import Layout
from archspan.config.schema import OptimConfig
from archspan.engine.megatron import MegatronEngine
from archspan.engine.protocol import Head
from archspan.errors import UserError
from archspan.megatron import compat, ranks

ROWS = [{"prompt": "p" * (3 + 4 * n), "answer": "flat" if n == 1 else "x"} for n in range(4)]
STEP = ("trainer.prompts_per_step=4", "rollout.temperature=0.5", *oracle.PLAIN_DESCENT)
CHEAP_PARTS = "engine.recompute=[norm, rope, activation]"
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@pytest.fixture
def uneven(job, model, tmp_path):
    """Many stop ids, so that responses differ in length."""

    def train(name, *overrides):
        job.rows(ROWS)
        source = tiny.write(name, tmp_path / "source", eos_token_id=[2, *range(7, 50)])
        return job.train(f"model.path={source}", *STEP, *overrides), source

    return train


@pytest.mark.parametrize(
    ("name", "layout"), [*((name, ONE) for name in FAMILIES), *in_turn(FAMILIES, [TP2, PP2, DP2])], ids=str
)
def test_log_probs_and_raw_gradient(uneven, shared_ranks, name, layout):
    run, source = uneven(name, *flags(layout), "engine.max_tokens_per_microbatch=60")
    oracle.assert_grpo_step(run, source, 0.5)
    assert len({len(episode["response_ids"]) for episode in run.episodes()}) > 2
    flat = [episode for episode in run.episodes() if episode["row"] == 1]
    assert [(episode["advantage"], episode["logprobs"]) for episode in flat] == [(0, None)] * 3


@pytest.mark.parametrize(
    ("name", "layout", "overrides"),
    [
        ("llama", CP2, []),
        ("llama", ONE, ["engine.max_tokens_per_microbatch=1"]),
        ("llama", ONE, ["rollout.top_k=5", "rollout.top_p=0.8", "algorithm.importance=token"]),
        ("deepseek-v3", TP2, ["engine.recompute=true"]),
        ("qwen3", TP2, [CHEAP_PARTS]),
        ("qwen3", CP2, [CHEAP_PARTS]),
        ("deepseek-v3", CP2, [CHEAP_PARTS]),
        ("deepseek-v3", Layout(tp=2, etp=2), [CHEAP_PARTS]),
        ("mixtral", Layout(tp=2, etp=2), []),
        ("qwen2-moe", TP2, ["engine.recompute=[norm]"]),
        ("qwen2", PP2, ["engine.offload=[parameters, gradients, optimizer]", "engine.recompute=true"]),
        pytest.param("qwen2", Layout(pp=3), [], marks=pytest.mark.slow),
        ("qwen2", Layout(pp=2, vpp=2), ["engine.max_tokens_per_microbatch=45"]),
        ("qwen3-moe", EP2, ["engine.max_tokens_per_microbatch=45"]),
        ("llama", ONE, ["engine.backend=fsdp", "engine.recompute=true"]),
        *((name, DP2, ["engine.backend=fsdp"]) for name in ("qwen2", "deepseek-v3", *tiny.UNBRIDGED)),
    ],
    ids=str,
)
def test_no_setting_changes_the_gradient(uneven, shared_ranks, name, layout, overrides):
    oracle.assert_grpo_step(*uneven(name, *flags(layout), *overrides), 0.5)


@pytest.mark.parametrize(("layout", "backend"), [(EP2, "megatron"), (DP2, "fsdp")], ids=str)
def test_a_rank_with_nothing_to_compute(job, model, shared_ranks, layout, backend):
    """Of three rewards 0, 0.5 and 1 the middle has no advantage; with pass@k only one episode is left."""
    job.rows(ROWS[:1])
    options = (
        "trainer.prompts_per_step=1",
        "algorithm.advantage=grpo_passk",
        f"engine.backend={backend}",
        *oracle.PLAIN_DESCENT,
    )
    runs = [job.train(*options, *flags(own), name=str(own), model="qwen3-moe") for own in (layout, ONE)]
    assert sum(episode["logprobs"] is not None for episode in runs[0].episodes()) == 1
    assert_same_tensors(runs[0].model, runs[1].model, 1e-5)


def set_bucket_size(parameters):
    kind = getattr(compat.DistributedDataParallelConfig, "func", compat.DistributedDataParallelConfig)
    compat.DistributedDataParallelConfig = partial(kind, bucket_size=parameters)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen2", DP2),
        ("qwen3-moe", CP2),
        slow("qwen2", Layout(dp=2, pp=2)),
        slow("deepseek-v3", Layout(dp=2, pp=2, vpp=2, ep=2)),
    ],
    ids=str,
)
def test_reducing_during_the_backward_pass_changes_nothing(job, shared_ranks, name, layout):
    """Megatron overlaps from the second update on, a bucket at a time."""
    options = (
        "trainer.steps=3",
        "optim.eps=1e-3",
        "engine.max_tokens_per_microbatch=45",
        "engine.recompute=true",
    )
    shared_ranks.run(layout, set_bucket_size, 3000)
    try:
        spread = job.train(*options, *flags(layout), name="spread", model=name)
    finally:
        shared_ranks.run(layout, set_bucket_size, None)
    alone = job.train(*options, model=name)
    assert spread.column("actor/grad_norm") == pytest.approx(alone.column("actor/grad_norm"), rel=1e-4)
    assert_same_tensors(spread.model, alone.model, 2e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_rate_of_zero_leaves_the_weights(job, tmp_path, dtype):
    source = tiny.write("qwen2", tmp_path / "source", dtype=getattr(torch, dtype))
    assert_same_tensors(job.train(f"model.path={source}", f"model.dtype={dtype}", "optim.lr=0").model, source)


@pytest.mark.parametrize(
    ("layout", "backend"), [(ONE, "megatron"), (TP2, "megatron"), (DP2, "fsdp")], ids=str
)
def test_bfloat16_follows_the_float32_gradient(job, tmp_path, shared_ranks, layout, backend):
    source = tiny.write("qwen2", tmp_path / "source", dtype=torch.bfloat16)
    run = job.train(
        f"model.path={source}",
        "model.dtype=bfloat16",
        f"engine.backend={backend}",
        *flags(layout),
        *oracle.PLAIN_DESCENT,
    )
    exact, rounded, episodes = oracle.load(source), oracle.load(source, torch.bfloat16), run.episodes()
    tokens = sum(len(episode["response_ids"]) for episode in episodes)
    for model in (exact, rounded):
        for episode in episodes:
            (-episode["advantage"] * oracle.logprobs(model, episode).sum() / tokens).backward()
    after, errors = oracle.load(run.model), []
    for name, before in exact.named_parameters():
        expected, theirs = before - before.grad, rounded.get_parameter(name)
        errors.append((after.get_parameter(name) - expected).norm())
        # Where a gradient nearly cancels, as a key bias's does, transformers' own bfloat16 step sets the bound.
        their_error = (theirs - theirs.grad - expected).norm()
        assert errors[-1] < max(0.15 * before.grad.norm(), 2 * their_error), name
    assert torch.stack(errors).norm() < 0.15 * torch.stack([p.grad.norm() for p in exact.parameters()]).norm()
    assert run.column("rollout/logprob_gap")[0] < 0.05


def test_adamw_clipping_and_schedule_equal_torchs(job, model):
    run = job.train(
        "trainer.steps=4",
        "optim.warmup_steps=2",
        "optim.schedule=linear",
        "optim.weight_decay=0.3",
        "optim.clip_grad=0.5",
        "optim.eps=1e-4",
    )
    assert run.column("actor/lr") == pytest.approx([5e-4, 1e-3, 1e-3, 5e-4])
    theirs = oracle.load(model("llama"))
    groups = [
        {"params": [p for p in theirs.parameters() if p.dim() == n], "weight_decay": 0.3 * (n - 1)}
        for n in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, eps=1e-4)
    for step, lr in enumerate(run.column("actor/lr"), start=1):
        episodes = run.episodes(step)
        loss = sum(-e["advantage"] * oracle.logprobs(theirs, e).sum() for e in episodes)
        optimizer.zero_grad()
        (loss / sum(len(e["response_ids"]) for e in episodes)).backward()
        assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5) > 0.5
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
    assert_same_tensors(tensors(run.model), theirs.state_dict(), 2e-6)


@pytest.mark.parametrize("layout", [Layout(tp=4)], ids=str)
@pytest.mark.parametrize("lora", [0, 2])
def test_a_rank_whose_heads_are_all_padding(job, shared_ranks, lora, layout):
    options = ("trainer.steps=2", f"model.lora.rank={lora}", "optim.eps=1e-3")
    runs = [job.train(*options, *flags(own), name=str(own), model="llama-odd-heads") for own in (layout, ONE)]
    assert_same_tensors(runs[0].model, runs[1].model, 2e-6)


def test_an_id_that_the_model_has_no_embedding_for(job):
    with pytest.raises(UserError, match="only 65 embeddings"):
        job.train(model="llama-tied")


@pytest.mark.parametrize("layout", [EP2], ids=str)
def test_a_loss_that_is_a_constant_on_one_rank(job, shared_ranks, layout):
    source = """import torch
def loss(tokens, config):
    scaled = tokens.logprobs{} * 0 if torch.distributed.get_rank() else tokens.logprobs
    return -tokens.advantages * scaled, 0 * tokens.mask
"""
    options = ("trainer.steps=2", *flags(layout))
    runs = [
        job.train(
            *options,
            f"algorithm.loss={job.file(f'{name}.py', source.format(call))}",
            name=name,
            model="qwen3-moe",
        )
        for name, call in (("constant", ".detach()"), ("zero", ""))
    ]
    assert_same_tensors(runs[0].model, runs[1].model)


def test_a_frozen_router_stays(job, model):
    before, after = (
        tensors(model("glm4-moe")),
        tensors(job.train("model.freeze_router=true", model="glm4-moe").model),
    )
    assert {name for name in before if ".mlp.gate." in name} == {
        name for name in before if torch.equal(before[name], after[name]) and ".experts." not in name
    }


def test_an_auxiliary_loss_when_asked_for(job, model):
    """The Switch Transformer's loss for each layer, on a single sequence that has no advantage."""
    job.reward("def compute_score(**_): return 0")
    single = (
        "algorithm.advantage=reinforce_pp",
        "rollout.samples_per_prompt=1",
        "trainer.prompts_per_step=1",
    )
    run = job.train("engine.megatron.moe_aux_loss_coeff=0.5", *single, *oracle.PLAIN_DESCENT, model="mixtral")
    theirs, (episode,) = oracle.load(model("mixtral")), run.episodes()
    ids = torch.tensor([episode["prompt_ids"] + episode["response_ids"][:-1]])
    for logits in theirs(ids, output_router_logits=True).router_logits:
        shares = logits.topk(2).indices.flatten().bincount(minlength=4) / (2 * len(logits))
        (0.5 * 4 * shares @ logits.softmax(1).mean(0)).backward(retain_graph=True)
    oracle.assert_descended(run, theirs)


@pytest.mark.parametrize(
    ("architecture", "remedy"),
    [
        ("Olmo2ForCausalLM", "engine.backend=fsdp"),
        ("LlavaForConditionalGeneration", "engine.backend=fsdp"),
        ("MadeUpForCausalLM", "lacks it"),
        ("T5ForConditionalGeneration", "not as a causal language model"),
    ],
)
def test_an_unknown_architecture_points_to_fsdp_if_that_trains_it(architecture, remedy):
    with pytest.raises(UserError, match=f"(?s){architecture} has no family.*{remedy}") as refusal:
        find_family(architecture, has_vision="Llava" in architecture)
    assert ("fsdp" in str(refusal.value)) == ("fsdp" in remedy)


def test_a_loss_on_logits_reaches_a_tied_head(model):
    """The embedding adds to the float32 gradient by itself, and Megatron then ignores what autograd brings."""
    ranks.initialize(ONE)
    engine = MegatronEngine(
        AutoBridge.from_pretrained(model("qwen2")), torch.float32, EngineConfig(), OptimConfig()
    )
    episode = Episode(Prompt([9, 8, 7]), [20, 21, 22])
    engine.forward_backward([[episode]], Head("logits"), lambda batch: (batch["logits"].square().mean(), {}))
    theirs = oracle.load(model("qwen2"))
    theirs(torch.tensor([[9, 8, 7, 20, 21]])).logits[0, 2:].square().mean().backward()
    expected = theirs.get_input_embeddings().weight.grad
    like = {"model.embed_tokens.weight": Stored(tuple(expected.shape), torch.float32)}
    ((_, found),) = engine.export_gradients(like)
    torch.testing.assert_close(found.cpu(), expected, atol=2e-4 * expected.abs().max(), rtol=0)
