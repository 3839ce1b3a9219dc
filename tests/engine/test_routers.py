"""Router replay and balancing, against transformers forced to the same experts, and the formulas."""

import random
from dataclasses import replace

import forced
import numpy
import oracle
import pytest
import torch
import torch.distributed as dist
from branching import random_episodes
from safetensors.torch import save_file
from simulated import on_device
from support import CP2, DP2, EP2, ONE, PP2, TP2, slow, tensors
from watch import on_the_tuned_path

from archspan.batch.episode import Branch, Episode, Prompt
from archspan.batch.pack import pack
from archspan.batch.replay import check_routes
from archspan.batch.size import MIN_SHARED
from archspan.bridge import AutoBridge
from archspan.bridge.layout import megatron_settings
from archspan.bridge.state_dict_adapter import Stored
from archspan.config.engine import EngineConfig
from archspan.config.layout import Layout
from archspan.config.schema import OptimConfig
from archspan.engine.megatron import MegatronEngine
from archspan.engine.protocol import Head
from archspan.errors import RunError, UserError
from archspan.megatron import ranks

from .test_gpu_jobs import OFFLOAD, job_in

AUX, SEQ, Z, RATE = 30.0, 20.0, 3.0, 0.01
LOSSES = {
    "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"],
    "moe_aux_loss_coeff": [AUX, SEQ],
    "moe_z_loss_coeff": Z,
}
BIAS = "e_score_correction_bias"


def sizes_of(folder):
    blueprint = AutoBridge.from_pretrained(folder).blueprint
    return sum(blueprint.sparse), blueprint.settings["moe_router_topk"], blueprint.settings["num_moe_experts"]


def routed_episodes(sizes):
    """Two prompts with one opening, a group that disagrees inside its prompt, branches, and no routes at all."""
    rng = random.Random(0)

    def words(count):
        return rng.choices(range(7, 60), k=count)

    system = words(MIN_SHARED + 3)
    first, second = Prompt(system + words(5)), Prompt(system + words(9))
    branches = [Branch(6, len(first.ids) + 2), Branch(11, 2), Branch(15, -1)]
    episodes = [
        Episode(first, words(7)),
        Episode(first, words(18), [index not in (3, 15) for index in range(18)], branches=branches),
        Episode(first, words(4)),
        Episode(second, words(9)),
        Episode(Prompt(words(6)), words(5)),
    ]
    for episode in episodes:
        episode.per_token["weights"] = numpy.array([rng.gauss() for _ in episode.response_ids], numpy.float32)
    for episode in episodes[:-1]:
        episode.routes = forced.random_routes(episode, *sizes)
    episodes[2].routes[40:44] = forced.random_routes(episodes[2], *sizes, salt=1)[40:44]
    return episodes


def weighted_sum(batch):
    return batch["logprobs"] @ batch["weights"], {"tokens": batch["mask"].sum()}


def on_a_rank(folder, layout, settings, replay, plan, like):
    ranks.initialize(layout)
    engine = MegatronEngine(AutoBridge.from_pretrained(folder), torch.float32, settings, OptimConfig())
    episodes = routed_episodes(sizes_of(folder))
    own = plan[layout.dp_index(dist.get_rank()) :: layout.dp]
    microbatches = [[episodes[index] for index in indices] for indices in own]
    result = engine.forward_backward(microbatches, Head(replay_routes=replay), weighted_sum)
    gradients = {name: tensor.cpu().clone() for name, tensor in engine.export_gradients(like)}
    engine.step(0.0)
    biases = {name: tensor.cpu().clone() for name, tensor in engine.export_weights() if name.endswith(BIAS)}
    outputs = dict(zip([index for indices in own for index in indices], result.outputs, strict=False))
    return outputs, result.sums, gradients, biases


def switch_loss(logits, chosen, is_sigmoid):
    """For each layer, of logits [tokens, layers, experts]."""
    probs = logits.sigmoid() / logits.sigmoid().sum(-1, keepdim=True) if is_sigmoid else logits.softmax(-1)
    experts = logits.shape[-1]
    fractions = torch.nn.functional.one_hot(logits.topk(chosen).indices, experts).float().mean((0, 2))
    return experts * (fractions * probs.mean(0)).sum(-1)


WHOLE, SPLIT = [[0, 1, 2, 3, 4]], [[0, 1, 2], [3], [], [4]]
KINDS = ("qwen2-moe", "qwen3-moe", "deepseek-v3-plain", "minimax-m2", "gpt-oss", "gemma4-moe", "qwen3.5-moe")


@pytest.mark.parametrize(
    ("name", "layout", "plan", "recompute", "replay", "balance"),
    [
        ("deepseek-v3", ONE, SPLIT, True, True, True),
        *(slow(name, ONE, WHOLE, False, True, False) for name in KINDS),
        slow("mixtral", ONE, WHOLE, ["activation", "norm"], False, True),
        slow("gemma4-moe", ONE, SPLIT, True, True, True),
        *(slow("deepseek-v3", layout, SPLIT, True, True, True) for layout in (EP2, TP2, PP2, CP2)),
        *(slow("qwen3-moe", layout, SPLIT, False, True, False) for layout in (EP2, TP2, PP2, CP2)),
        slow("mixtral", DP2, SPLIT, False, False, True),
        slow("gemma4-moe", TP2, WHOLE, False, True, True),
        slow("gpt-oss", Layout(tp=2, etp=2), WHOLE, False, True, True),
        slow("qwen3-moe", Layout(pp=2, vpp=2), SPLIT, True, True, True),
    ],
    ids=lambda value: f"{len(value)}-parts" if isinstance(value, list) else str(value),
)
def test_a_step_equals_transformers_on_the_same_experts(
    model, shared_ranks, name, layout, plan, recompute, replay, balance
):
    theirs, sizes = oracle.load(model(name)), sizes_of(model(name))
    _, chosen, experts = sizes
    old_biases = {key: bias for key, bias in theirs.named_buffers() if key.endswith(BIAS)}
    episodes = routed_episodes(sizes)
    traces = [forced.trace(theirs, own if replay else replace(own, routes=None), experts) for own in episodes]
    weights = torch.tensor(numpy.concatenate([episode.per_token["weights"] for episode in episodes]))
    loss = torch.cat([trace.logprobs for trace in traces]) @ weights

    logits, own, used, is_known = (
        torch.cat([getattr(trace, field) for trace in traces])
        for field in ("logits", "own", "used", "is_known")
    )
    load = torch.nn.functional.one_hot(used, experts).sum((0, 2)).float()
    metrics = {"moe_max_load": (load.amax(1) / load.mean(1)).mean()}
    if replay:
        metrics["routes_replayed"] = is_known.float().mean()
        metrics["routes_differing"] = (
            (own.sort().values != used.sort().values).any(-1)[is_known].float().mean()
        )
        assert metrics["routes_differing"] > 0.5
    settings = {}
    if balance:
        settings = LOSSES | ({"moe_router_bias_update_rate": RATE} if old_biases else {})
        aux = switch_loss(logits, chosen, bool(old_biases))
        seq = sum(switch_loss(trace.logits, chosen, bool(old_biases)) for trace in traces) / len(traces)
        z = logits.logsumexp(-1).square().mean(0)
        loss = loss + (AUX * aux + SEQ * seq + Z * z).sum()
        metrics |= {"moe_aux_loss": aux.mean(), "moe_seq_aux_loss": seq.mean(), "moe_z_loss": z.mean()}

    gradients = oracle.gradients(theirs, lambda _: loss)
    like = {key: Stored(tuple(gradient.shape), torch.float32) for key, gradient in gradients.items()}
    arguments = (
        model(name),
        layout,
        EngineConfig(recompute=recompute, megatron=settings),
        replay,
        plan,
        like,
    )
    results = [on_a_rank(*arguments)] if layout == ONE else shared_ranks.run(layout, on_a_rank, *arguments)

    outputs = {index: output for result in results for index, output in result[0].items()}
    for index, trace in enumerate(traces):
        torch.testing.assert_close(outputs[index]["logprobs"], trace.logprobs, atol=1e-4, rtol=0)
    sums = [result[1] for result in results if result[1]]
    for key, expected in metrics.items():
        found = sum(own[f"mean/{key}"] for own in sums) / sum(own["tokens"] for own in sums)
        assert found == pytest.approx(expected.item(), rel=1e-4), key
    _, _, found, biases = results[0]
    for key, gradient in gradients.items():
        assert (found[key] - gradient).abs().max() < 1e-6 + 2e-4 * gradient.abs().max(), key
    changes = RATE * balance * (load.mean(1, keepdim=True) - load).sign()
    assert len(biases) == len(old_biases)
    for key, old, change in zip(sorted(biases), old_biases.values(), changes, strict=False):
        torch.testing.assert_close(biases[key], old + change)


@pytest.mark.parametrize("seed", range(20))
def test_every_token_is_packed_after_its_own_routes(seed):
    rng = random.Random(seed)
    episodes = random_episodes(rng, prompts=3)
    for episode in episodes:
        length = len(episode.prompt.ids) + len(episode.response_ids)
        episode.routes = numpy.zeros((length, 2, 2), numpy.uint16)
        episode.routes[rng.sample(range(length), rng.randint(0, 2)), rng.randrange(2), 1] = 300
    packed = pack(episodes, multiple=4, with_routes=True)
    assert len(packed.routes) == len(packed.tokens)
    for episode, places in zip(episodes, packed.places, strict=True):
        followed = sorted({path[-2] for path in forced.paths(episode) if len(path) > 1})
        computed = sorted({*followed, *range(len(episode.prompt.ids))})
        assert numpy.array_equal(packed.routes[places], episode.routes[computed])


def test_equal_routes_are_shared_and_others_fork():
    episodes = routed_episodes((2, 2, 4))

    def tokens(indices, with_routes):
        return len(pack([episodes[index] for index in indices], with_routes=with_routes).tokens)

    assert tokens([0, 1, 3], True) == tokens([0, 1, 3], False)
    assert tokens([0, 2], True) == tokens([0, 2], False) + len(episodes[0].prompt.ids)
    assert pack(episodes).routes is None


@pytest.mark.slow
def test_no_fork_cuts_an_image(model):
    vision = AutoBridge.from_pretrained(model("qwen3-vl-moe")).blueprint.vision
    marks, images = vision.example(2)
    prompt = Prompt([9, *marks, 9], images)
    routes = numpy.zeros((2, len(prompt.ids) + 2, 1, 2), numpy.uint8)
    routes[1, numpy.flatnonzero(prompt.ids == vision.placeholder)[1]] = 1
    packed = pack([Episode(prompt, [7, 8], routes=own) for own in routes], vision=vision, with_routes=True)
    assert len(packed.images) == 2 and packed.is_image.sum() == 2 * (prompt.ids == vision.placeholder).sum()


@pytest.mark.parametrize(
    ("row", "message"), [([0, 4], "beyond"), ([1, 255], "beyond"), ([0, 0], "twice"), ([0, 1, 2], "layers")]
)
def test_routes_that_cannot_be_the_models_are_refused(row, message):
    with pytest.raises(RunError, match=message):
        check_routes(numpy.array([[[255] * len(row)], [row]], numpy.uint8), layers=1, chosen=2, experts=4)


@pytest.mark.parametrize(
    "settings",
    [
        {"moe_expert_capacity_factor": 1.0},
        {"moe_input_jitter_eps": 0.1},
        {"moe_router_force_load_balancing": True},
        {"moe_enable_routing_replay": True},
        {"moe_router_enable_expert_bias": True},
        {"moe_router_load_balancing_type": "sinkhorn"},
        {"moe_router_bias_update_rate": 0.001},
        {"moe_aux_loss_coeff": [0.1, 0.2]},
        {"moe_z_loss_coeff": -1},
    ],
    ids=str,
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(model, settings):
    blueprint = AutoBridge.from_pretrained(model("mixtral")).blueprint
    with pytest.raises(UserError, match=next(iter(settings))):
        megatron_settings(blueprint, ONE, torch.float32, settings)


@pytest.mark.slow
def test_a_run_samples_with_the_new_bias_and_resumes_it(job, model):
    """A rate this large changes most routes, so a sampler with the old bias would disagree."""
    options = (
        "rollout.router_replay=true",
        "engine.megatron.moe_router_bias_update_rate=0.3",
        "engine.megatron.moe_z_loss_coeff=1e-3",
        "algorithm.kl_coef=0.01",
    )
    whole = job.train(*options, "trainer.steps=3", model="deepseek-v3")
    assert whole.column("actor/routes_replayed") == [1] * 3
    assert whole.column("actor/routes_differing") == [0] * 3
    assert min(whole.column("actor/moe_z_loss")) > 0 and max(whole.column("rollout/logprob_gap")) < 1e-4
    job.train(*options, "trainer.steps=2", name="resumed", model="deepseek-v3")
    resumed = job.train(*options, "trainer.steps=3", name="resumed", model="deepseek-v3")
    before, after, again = tensors(model("deepseek-v3")), tensors(whole.model), tensors(resumed.model)
    for name in [name for name in before if name.endswith(BIAS)]:
        assert (after[name] - before[name]).abs().max() > 0.25 and torch.equal(after[name], again[name])


@pytest.mark.slow
@on_device(eager=True)
def test_replay_and_balancing_on_the_device(tmp_path):
    """The bias stays in float32, where a step this small is not rounded away."""
    job = job_in(tmp_path)
    before = {name: tensor.clone() for name, tensor in tensors(job.model("deepseek-v3")).items()}
    (bias,) = [name for name in before if name.endswith(BIAS)]
    before[bias] = before[bias].float()  # as DeepSeek publishes it
    save_file(before, job.model("deepseek-v3") / "model.safetensors", {"format": "pt"})
    settings = LOSSES | {"moe_router_bias_update_rate": 0.001}
    options = [f"engine.megatron.{name}={value}" for name, value in settings.items()]
    options += ["model.dtype=bfloat16", "rollout.router_replay=true", "engine.recompute=true", OFFLOAD]
    with on_the_tuned_path():
        run = job.train(*options, model="deepseek-v3")
    assert run.column("actor/routes_replayed") == [1] and run.column("actor/moe_aux_loss")[0] > 0
    change = (tensors(run.model)[bias] - before[bias]).abs()
    assert change[before[bias].argmin()].item() == pytest.approx(0.001, rel=1e-3)
