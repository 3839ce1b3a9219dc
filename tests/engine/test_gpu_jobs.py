"""Whole jobs on the simulated device, through the branches that a GPU takes, against transformers."""

from functools import partial
from unittest import mock

import oracle
import peft
import pytest
import simulated
import tiny
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from simulated import on_device
from support import (
    CP2,
    DP2,
    EP2,
    ONE,
    PP2,
    SMOLLM,
    TP2,
    Job,
    assert_same_tensors,
    flags,
    slow,
    tensors,
)
from trainer.test_sft import ROWS as CHATS
from trainer.test_sft import loss as chat_loss
from watch import on_the_tuned_path, watching

from archspan.bridge import AutoBridge
from archspan.bridge.convert import to_hugging_face, to_peft
from archspan.bridge.folder import locate
from archspan.config.layout import Layout
from archspan.engine.megatron import MegatronEngine
from archspan.megatron.layers import MLP
from archspan.ops import forms
from archspan.rollout.request import Completion
from archspan.rollout.sampler import Sampler
from archspan.workers.worker import Worker

pytestmark = pytest.mark.xdist_group("simulated jobs")  # they share ranks and compiled kernels

F32, BF16 = torch.float32, torch.bfloat16
# Sizes that cuDNN and grouped_mm take.
SIZES = {
    "qwen3": {"head_dim": 64, "num_hidden_layers": 2, "max_window_layers": 1},
    "qwen3-moe": {"head_dim": 64, "num_hidden_layers": 2, "moe_intermediate_size": 16},
    "deepseek-v3": {"num_hidden_layers": 2, "moe_intermediate_size": 16},
    "token-classifier": {"num_hidden_layers": 2},
}
STEP = ("model.dtype=bfloat16", *oracle.PLAIN_DESCENT)
OFFLOAD = "engine.offload=[parameters, gradients, optimizer]"


def route_by_wide_margins(folder):
    """A near tie that rounding tips the other way would change a gradient by far more than rounding."""
    weights = {name: weight.clone() for name, weight in tensors(folder).items()}
    generator = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if name.endswith("e_score_correction_bias"):  # it outweighs every score, so most experts are empty
            weight.copy_(2 ** torch.randperm(len(weight), generator=generator))
        elif name.endswith("mlp.gate.weight") and f"{name[:-6]}e_score_correction_bias" not in weights:
            # Each token's first features name its two experts.
            table = weights["model.embed_tokens.weight"]
            order = torch.rand(len(table), len(weight), generator=generator).argsort(1)
            table[:, : len(weight)] = torch.where(order < 2, 8, -8)
            weight.mul_(0.1).diagonal().fill_(1)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def job_in(folder):
    """Its models are stored in bfloat16, so that loading them rounds nothing."""

    def model(name):
        if not (folder / name).exists():
            tiny.write(name, folder / name, dtype=BF16, **SIZES.get(name, {}))
            if name in tiny.SPARSE:
                route_by_wide_margins(folder / name)
        return folder / name

    return Job(folder, model)


def descent(run, source, role="actor"):
    """The gradient of one step of PLAIN_DESCENT, from the checkpoint's float32 weights."""
    folder = run.path / f"{role} in float32"
    to_hugging_face(AutoBridge.from_pretrained(run.checkpoint(1) / role), folder, F32)
    after = dict(oracle.load(folder).named_parameters())
    return {name: (p - after[name]).detach() for name, p in oracle.load(source).named_parameters()}


def assert_gradient(run, source, loss, role="actor"):
    exact, rounded = (oracle.gradients(oracle.load(source, dtype), loss) for dtype in (F32, BF16))
    oracle.assert_within_rounding(descent(run, source, role), exact, rounded)
    assert torch.nn.utils.get_total_norm(exact.values()) > 0.01


def assert_logprobs(episodes, load, inputs=lambda episode: {}):
    """The trainer's and the sampler's. `load` gives transformers' model in a dtype."""
    for key in ("logprobs", "rollout_logprobs"):
        scored = [episode for episode in episodes if episode[key]]
        with torch.no_grad():
            exact, rounded = (
                torch.cat([oracle.logprobs(model, e, **inputs(e)) for e in scored])
                for model in (load(F32), load(BF16))
            )
        found = torch.tensor([value for episode in scored for value in episode[key]])
        assert (found - exact).norm() <= 2 * (rounded - exact).norm(), key


def assert_bfloat16_step(run, source, inputs=lambda episode: {}):
    assert_logprobs(run.episodes(), lambda dtype: oracle.load(source, dtype), inputs)
    assert_gradient(run, source, oracle.policy_loss(run.episodes(), inputs))


@pytest.mark.parametrize("name", [slow("qwen3"), "qwen3-moe"])
@on_device
def test_grpo_with_compiled_kernels(tmp_path, name):
    job = job_in(tmp_path)
    with on_the_tuned_path() as reports:
        run = job.train(*STEP, "engine.max_tokens_per_microbatch=90", model=name)
    assert_bfloat16_step(run, job.model(name))
    (report,) = reports
    assert all(map(report.ran, ("triton_", "cudnn_attention_backward", "flash_attention_backward")))
    assert report.ran("grouped_mm") == (name == "qwen3-moe")
    assert all(choice.form not in ("matmuls", forms.DEFINITION) for choice in report.choices)

    kernels = [kernel for kernel in simulated.kernel_sources() if "triton_" in kernel]
    assert len(simulated.compile_kernels(80, 90, 100, matching="triton_")) == 3 * len(kernels) > 30


JOBS = [
    ("qwen3", ONE, ["engine.recompute=1", OFFLOAD, "algorithm.kl_coef=0.1", "algorithm.kl_in=reward"]),
    ("deepseek-v3", ONE, ["engine.recompute=[norm, rope, activation]"]),
    ("qwen3", ONE, ["engine.backend=fsdp"]),
    ("qwen3", TP2, ["engine.recompute=[norm, rope, activation]"]),
    ("qwen3", CP2, []),
    ("qwen3", PP2, ["engine.optimizer_on=host", "engine.max_tokens_per_microbatch=60"]),
    ("llama", Layout(pp=2, vpp=2), []),
    ("qwen3-moe", EP2, []),
    ("qwen3-moe", Layout(tp=2, etp=2), []),
    ("qwen3-moe", ONE, ["engine.backend=fsdp"]),
    ("qwen3", DP2, ["engine.backend=fsdp", "engine.recompute=true"]),
]


@pytest.mark.parametrize(
    ("name", "layout", "overrides", "dtype"),
    [
        (*job, dtype) if (index + 2 * turn) % 4 == 0 else slow(*job, dtype)
        for index, job in enumerate(JOBS)
        for turn, dtype in enumerate(["bfloat16", "float32"])
    ],
    ids=str,
)
@on_device(eager=True)
def test_grpo(tmp_path, name, layout, overrides, dtype):
    job = job_in(tmp_path)
    with on_the_tuned_path(layout) as reports:
        run = job.train(*STEP, f"model.dtype={dtype}", *flags(layout), *overrides, model=name)
    if dtype == "float32":
        oracle.assert_grpo_step(run, job.model(name))
    else:
        assert_bfloat16_step(run, job.model(name))
        assert all(report.ran("attention_backward") for report in reports)


@on_device(eager=True)
def test_ppo(tmp_path):
    """With gamma and lambda of 1, a token's return is its episode's reward."""
    job = job_in(tmp_path)
    actor, critic = job.model("qwen3"), job.model("token-classifier")
    options = ("algorithm.advantage=gae", "algorithm.gamma=1", "algorithm.lam=1", f"critic.path={critic}")
    with on_the_tuned_path():
        run = job.train(
            *STEP, *options, *(f"critic.{own}" for own in oracle.PLAIN_DESCENT), OFFLOAD, model="qwen3"
        )
    episodes = run.episodes()

    def advantages(model):
        parts = []
        for episode in episodes:
            logits = model(torch.tensor([episode["prompt_ids"] + episode["response_ids"]])).logits
            parts.append(episode["reward"] - logits[0, len(episode["prompt_ids"]) - 1 : -1, 0].float())
        return torch.cat(parts)

    def policy_loss(model):
        raw = advantages(oracle.load(critic, model.dtype)).detach()
        return (
            -(raw - raw.mean()) / raw.std() * torch.cat([oracle.logprobs(model, e) for e in episodes])
        ).mean()

    assert_gradient(run, actor, policy_loss)
    assert_gradient(run, critic, lambda model: advantages(model).square().mean() / 2, "critic")


@pytest.mark.slow
@on_device(eager=True)
def test_a_reward_model(tmp_path):
    job = job_in(tmp_path)
    job.reward("def compute_score(**_): return 0")
    with on_the_tuned_path():
        run = job.train(f"reward.model={job.model('reward-model')}")
    judge, tokenizer = oracle.load(job.model("reward-model")), tiny.tokenizer()
    for episode in run.episodes():
        question = episode["prompt"].split("\n")[1].removesuffix("<|im_end|>")
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": episode["response"]}]
        score = judge(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        assert episode["reward"] == pytest.approx(score, abs=1e-4)


@on_device(eager=True)
def test_sft(tmp_path):
    job = job_in(tmp_path)
    job.rows(CHATS)
    with on_the_tuned_path():
        run = job.sft(*STEP, model="qwen3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model("qwen3"))
    chats = [
        tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), return_tensors="pt")
        for row in CHATS
    ]
    assert_gradient(run, job.model("qwen3"), lambda model: chat_loss(model, tokenizer, chats))


@on_device(eager=True)
def test_lora(tmp_path):
    """The second step's gradient reaches both factors."""
    job = job_in(tmp_path)
    options = ("model.lora.rank=8", "model.lora.alpha=2", "trainer.steps=2", "trainer.save_every=1")
    found, real_step = {}, MegatronEngine.step

    def step(engine, lr):
        """A saved adapter is rounded to bfloat16, which would hide a small gradient."""
        adapter = engine.bridge.export_adapter(engine.chunks, lambda shard: shard.of(shard.tensor.main_grad))
        found.update({name: grad.cpu() for name, grad in adapter.tensors.items()})
        return real_step(engine, lr)

    with on_the_tuned_path(), mock.patch.object(MegatronEngine, "step", step):
        run = job.train(*STEP, *options, model="qwen3")
    to_peft(AutoBridge.from_pretrained(run.checkpoint(1)), tmp_path / "first")

    def adapted(dtype):
        base = oracle.load(job.model("qwen3"), dtype)
        return peft.PeftModel.from_pretrained(
            base, tmp_path / "first", is_trainable=True, autocast_adapter_dtype=False
        )

    assert_logprobs(run.episodes(2), adapted)
    exact, rounded = (
        {
            name.removeprefix("base_model.model.").replace(".default", ""): grad
            for name, grad in grads.items()
            if "lora_" in name
        }
        for grads in (
            oracle.gradients(adapted(dtype), oracle.policy_loss(run.episodes(2))) for dtype in (F32, BF16)
        )
    )
    oracle.assert_within_rounding(found, exact, rounded)


@pytest.mark.slow
@on_device(eager=True)
def test_a_vision_language_model(tmp_path):
    job, picture = job_in(tmp_path), Image.effect_mandelbrot((24, 16), (-2, -1, 1, 1), 40).convert("RGB")
    picture.save(tmp_path / "a.png")
    job.rows([{"prompt": "see " + "<image> " * n, "images": ["a.png"] * n, "answer": "x"} for n in range(3)])
    with on_the_tuned_path():
        run = job.train(*STEP, model="qwen3-vl")
    processor = transformers.AutoProcessor.from_pretrained(run.model).image_processor

    def inputs(episode):
        return dict(processor([picture] * episode["row"], return_tensors="pt")) if episode["row"] else {}

    assert_bfloat16_step(run, job.model("qwen3-vl"), inputs)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("deepseek-v3", [OFFLOAD]), slow("qwen3", ["engine.backend=fsdp"])],
    ids=str,
)
@on_device(eager=True)
def test_neither_a_resume_nor_the_start_up_check_changes_a_result(tmp_path, name, overrides):
    job, options = job_in(tmp_path), ("model.dtype=bfloat16", *overrides)
    job.train(*options, model=name)
    resumed = job.train(*options, "trainer.steps=2", model=name)
    with mock.patch.object(Worker, "warm_up", lambda worker: None):
        unbroken = job.train(*options, "trainer.steps=2", model=name, name="unbroken")
    assert_same_tensors(resumed.model, unbroken.model)
    assert resumed.episodes(2) == unbroken.episodes(2)
    assert resumed.column("actor/grad_norm") == unbroken.column("actor/grad_norm")


def stray_tensor(hidden):
    return hidden + torch.zeros(hidden.shape, dtype=hidden.dtype)


def sync_forward(hidden):
    return hidden if hidden.isfinite().all() else hidden * 0


def sync_backward(hidden):
    if hidden.requires_grad:
        hidden.register_hook(sync_forward)
    return hidden


@pytest.mark.parametrize(
    ("fault", "message"),
    [(stray_tensor, "same device"), (sync_forward, "host waits"), (sync_backward, "host waits")],
)
@on_device(eager=True)
def test_a_fault_in_a_dense_layer_is_caught(tmp_path, fault, message):
    real = MLP.forward
    with (
        mock.patch.object(MLP, "forward", lambda mlp, hidden, **_: real(mlp, fault(hidden))),
        pytest.raises(RuntimeError, match=message),
        watching(),
    ):
        job_in(tmp_path).train(*STEP, model="qwen3")


def smollm_step(folder, name):
    """One GRPO step of PLAIN_DESCENT, on whichever device this process has."""
    job = Job(folder, lambda _: SMOLLM)
    job.rows([{"prompt": f"What is {17 * n} + {5 + n}? Explain.", "answer": "x"} for n in range(1, 4)])
    return job.train(*STEP, "rollout.samples_per_prompt=4", "rollout.max_new_tokens=12", name=name)


def smollm_step_on_the_device(folder):
    with on_the_tuned_path() as reports:
        run = smollm_step(folder, "cuda")
    return run, reports[0]


def replaying(episodes):
    """The CPU's ranks give these responses in place of sampling their own."""
    waiting = {}
    for episode in sorted(episodes, key=lambda episode: episode["sample"]):
        waiting.setdefault(tuple(episode["prompt_ids"]), []).append(episode)

    def step(sampler):
        given = [(sequence.number, waiting[tuple(sequence.ids)].pop(0)) for sequence in sampler.arrivals]
        sampler.arrivals.clear()
        return [
            (n, Completion(e["response_ids"], e["rollout_logprobs"], e["finish_reason"])) for n, e in given
        ]

    return mock.patch.object(Sampler, "step", step)


def worst_rounding(source, episodes, exact):
    """For each tensor, the worst of transformers' bfloat16 gradients over a few shifts of all positions.

    A shift changes only the rounding. In a real model a few large features carry a norm's whole error, so one
    of transformers' runs can be five times as far off as another.
    """

    def shifted(shift, episode):
        return {
            "position_ids": shift + torch.arange(len(episode["prompt_ids"] + episode["response_ids"]))[None]
        }

    worst = dict(exact)
    for shift in range(8):
        loss = oracle.policy_loss(episodes, partial(shifted, shift))
        for name, grad in oracle.gradients(oracle.load(source, BF16), loss).items():
            if (grad - exact[name]).norm() > (worst[name] - exact[name]).norm():
                worst[name] = grad
    return worst


@pytest.mark.slow
def test_the_real_smollm_agrees_with_the_cpu_to_rounding(tmp_path):
    """Run with -rP for the figures."""
    on_gpu, report = simulated.run(smollm_step_on_the_device, tmp_path)
    assert all(map(report.ran, ("triton_", "cudnn_attention_backward", "flash_attention_backward")))
    assert all(choice.form not in ("matmuls", forms.DEFINITION) for choice in report.choices)
    episodes, source = on_gpu.episodes(), locate(SMOLLM)
    with replaying(episodes):
        on_cpu = smollm_step(tmp_path, "cpu")
    for key in ("response_ids", "advantage"):
        assert [episode[key] for episode in on_cpu.episodes()] == [episode[key] for episode in episodes]

    logprobs, gradients = {}, {}
    for name, dtype in (("float32", F32), ("bfloat16", BF16)):
        model = oracle.load(source, dtype)
        with torch.no_grad():
            logprobs[name] = torch.cat([oracle.logprobs(model, episode) for episode in episodes])
        gradients[name] = oracle.gradients(model, oracle.policy_loss(episodes))
    for name, run in (("cuda", on_gpu), ("cpu", on_cpu)):
        logprobs[name] = torch.tensor([value for episode in run.episodes() for value in episode["logprobs"]])
        gradients[name] = descent(run, source)
    logprobs["sampler"] = torch.tensor(
        [value for episode in episodes for value in episode["rollout_logprobs"]]
    )

    def gap(first, second):
        return (logprobs[first] - logprobs[second]).abs().mean()

    exact, medians = gradients["float32"], {}
    for first, second in (("bfloat16", "float32"), ("cuda", "float32"), ("cpu", "float32"), ("cuda", "cpu")):
        errors = torch.stack(
            [(gradients[first][n] - gradients[second][n]).norm() / exact[n].norm() for n in exact]
        )
        medians[first, second] = errors.median()
        print(
            f"{first} against {second}: log-probs differ by {gap(first, second):.4f} a token; "
            f"a tensor's gradient by {errors.median():.2%} at the median and {errors.max():.2%} at most"
        )
    print(f"the sampler against float32: {gap('sampler', 'float32'):.4f} a token")

    for pair in (("cuda", "float32"), ("cpu", "float32"), ("sampler", "float32"), ("cuda", "cpu")):
        assert gap(*pair) <= 2 * gap("bfloat16", "float32"), pair
    rounded = worst_rounding(source, episodes, exact)
    for name in ("cuda", "cpu"):
        assert medians[name, "float32"] <= 1.5 * medians["bfloat16", "float32"]
        oracle.assert_within_rounding(gradients[name], exact, rounded)
    between = {name: exact[name] + gradients["cuda"][name] - gradients["cpu"][name] for name in exact}
    oracle.assert_within_rounding(between, exact, rounded)
