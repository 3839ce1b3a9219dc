"""The reference, the critic, the reward model and LoRA, against transformers and PEFT."""

import oracle
import peft
import pytest
import tiny
import torch
import transformers
from support import CP2, DP2, EP2, ONE, PP2, TP2, assert_same_tensors, flags

from archspan.bridge import AutoBridge
from archspan.bridge.convert import to_hugging_face, to_peft

LORA = ("model.lora.rank=2", "model.lora.alpha=8", "optim.lr=0.02")


def values(critic, episode):
    ids = torch.tensor([episode["prompt_ids"] + episode["response_ids"]])
    return critic(ids).logits[0, len(episode["prompt_ids"]) - 1 : -1, 0]


@pytest.mark.parametrize(
    ("layout", "backend"),
    [(ONE, "megatron"), (TP2, "megatron"), (PP2, "megatron"), (CP2, "megatron"), (DP2, "fsdp")],
    ids=str,
)
def test_ppo_with_a_critic(job, model, shared_ranks, tmp_path, layout, backend):
    options = (
        "algorithm.advantage=gae",
        "algorithm.gamma=0.9",
        "algorithm.lam=0.8",
        f"critic.path={model('token-classifier')}",
    )
    descent = [*oracle.PLAIN_DESCENT, *(f"critic.{option}" for option in oracle.PLAIN_DESCENT)]
    run = job.train(*options, *descent, *flags(layout), f"engine.backend={backend}")
    actor, critic, episodes = (
        oracle.load(model("llama")),
        oracle.load(model("token-classifier")),
        run.episodes(),
    )

    own_values, raw = [values(critic, episode) for episode in episodes], []
    for episode, value in zip(episodes, own_values, strict=True):
        deltas = 0.9 * torch.cat([value[1:], torch.zeros(1)]).detach() - value.detach()
        deltas[-1] += episode["reward"]
        raw += [sum(0.72**n * delta for n, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
    raw, own_values = torch.stack(raw), torch.cat(own_values)
    assert run.column("critic/value") == pytest.approx([own_values.mean().item()], abs=1e-5)
    (
        -(raw - raw.mean()) / raw.std() * torch.cat([oracle.logprobs(actor, e) for e in episodes])
    ).mean().backward()
    oracle.assert_descended(run, actor)

    (0.5 * (own_values - (own_values.detach() + raw)) ** 2).mean().backward()
    to_hugging_face(AutoBridge.from_pretrained(run.checkpoint(1) / "critic"), tmp_path / "critic")
    expected = {name: (parameter - parameter.grad).detach() for name, parameter in critic.named_parameters()}
    assert_same_tensors(tmp_path / "critic", expected, 1e-4)


@pytest.mark.parametrize("name", ["qwen2", "qwen3-vl"])
def test_the_critic_warms_up_alone_from_the_policy(job, model, name):
    run = job.train(
        "algorithm.advantage=gae",
        "critic.warmup_steps=2",
        "trainer.steps=2",
        "critic.optim.lr=1e-3",
        model=name,
    )
    assert_same_tensors(run.model, model(name))
    assert run.column("critic/value")[0] == 0 != run.column("critic/value")[1]


@pytest.mark.parametrize("layout", [ONE, TP2, PP2], ids=str)
def test_reward_model_scores(job, shared_ranks, tmp_path, layout):
    folder = tiny.write("reward-model", tmp_path / "judge")
    template = "{% for m in messages %}{{ m.role | upper }}: {{ m.content }}{% endfor %}<|pad|>"
    (folder / "chat_template.jinja").write_text(template)
    job.reward("def compute_score(**_): return 3")
    run = job.train(f"reward.model={folder}", "reward.model_weight=0.5", *flags(layout))
    judge, tokenizer = oracle.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for episode in run.episodes():
        question = episode["prompt"].split("\n")[1].removesuffix("<|im_end|>")
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": episode["response"]}]
        score = judge(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        assert episode["reward"] == pytest.approx(3 + 0.5 * score, abs=1e-4)


@pytest.mark.parametrize("extra", [(), LORA], ids=["copy", "adapters off"])
@pytest.mark.parametrize("where", ["loss", "reward"])
def test_the_kl_is_from_the_initial_model(job, model, where, extra):
    options = (
        "algorithm.kl_coef=0.3",
        f"algorithm.kl_in={where}",
        "algorithm.kl_estimator=k2",
        "algorithm.kl_target=1e-9",
        "algorithm.kl_horizon=90",
        *extra,
    )
    first = oracle.load(job.train(*options, name="first").model)
    run, initial = job.train(*options, "trainer.steps=2"), oracle.load(model("llama"))
    divergences = [
        (oracle.logprobs(first, e) - oracle.logprobs(initial, e)) ** 2 / 2 for e in run.episodes(2)
    ]
    assert run.column("actor/kl") == pytest.approx(
        [0, torch.cat(divergences).mean().item()], rel=1e-3, abs=1e-9
    )
    assert run.column("actor/kl_coef") == pytest.approx([0.3, 0.3 * (1 - 0.2 * 9 / 90)], rel=1e-3)
    if where == "reward":
        penalised = [
            e["reward"] - 0.294 * own.sum().item()
            for e, own in zip(run.episodes(2), divergences, strict=True)
        ]
        assert run.column("reward_with_kl/mean")[1] == pytest.approx(sum(penalised) / 9, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "layout", "overrides"),
    [
        ("llama", ONE, []),
        ("llama", TP2, []),
        ("llama-odd-heads", TP2, ["model.lora.targets=[q_proj, v_proj, up_proj]"]),
        ("llama-one-key-head", TP2, ["engine.recompute=true"]),
        ("qwen2", PP2, ["engine.recompute=true"]),
        ("qwen3", CP2, []),
        ("deepseek-v3", TP2, []),
        ("qwen2-moe", EP2, []),
        ("qwen3-vl", PP2, []),
        ("qwen2", DP2, ["engine.backend=fsdp", "model.lora.targets=[q_proj, v_proj]"]),
        pytest.param("gemma2", DP2, ["engine.backend=fsdp"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_lora_equals_peft(job, model, shared_ranks, tmp_path, name, layout, overrides):
    """The second step's gradient reaches both factors. Its size is compared, and so are all three exports."""
    options = (*LORA, *flags(layout), *overrides)
    job.train(*options, model=name)
    run = job.train(*options, "trainer.steps=2", model=name)
    first = AutoBridge.from_pretrained(run.checkpoint(1), any_family=True)
    to_peft(first, tmp_path / "adapter")
    adapted, episodes = (
        peft.PeftModel.from_pretrained(oracle.load(model(name)), tmp_path / "adapter", is_trainable=True),
        run.episodes(2),
    )
    for episode in episodes:
        own = oracle.logprobs(adapted, episode)
        for recorded in filter(None, (episode["logprobs"], episode["rollout_logprobs"])):
            torch.testing.assert_close(torch.tensor(recorded), own, atol=1e-4, rtol=0)
        (-episode["advantage"] * own.sum() / sum(len(e["response_ids"]) for e in episodes)).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in adapted.parameters() if p.requires_grad])
    assert run.column("actor/grad_norm")[1] == pytest.approx(norm.item(), rel=1e-4)

    to_hugging_face(AutoBridge.from_pretrained(run.checkpoint(2), any_family=True), tmp_path / "merged")
    assert_same_tensors(tmp_path / "merged", run.model, 1e-6)
    final = peft.PeftModel.from_pretrained(oracle.load(model(name)), run.path / "adapter")
    merged, base = (
        oracle.all_logprobs(oracle.load(folder), episodes[0]) for folder in (run.model, model(name))
    )
    torch.testing.assert_close(merged, oracle.all_logprobs(final, episodes[0]), atol=1e-4, rtol=0)
    assert (merged - base).abs().max() > 0.05
