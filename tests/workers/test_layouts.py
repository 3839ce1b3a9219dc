"""Roles on layouts, engines and devices other than the actor's."""

import json

import pytest
import torch
from oracle import PLAIN_DESCENT
from simulated import on_device
from support import DP2, ONE, TP2, Job, assert_same_tensors, flags, wait_for
from trainer.test_resume import LONG, ROUNDING, assert_same_run

from archspan import api
from archspan.batch.episode import Episode, Prompt
from archspan.bridge import AutoBridge
from archspan.bridge.convert import to_hugging_face
from archspan.config.layout import Layout
from archspan.config.load import load_config
from archspan.config.schema import Config
from archspan.engine.memory import GIB, Device
from archspan.engine.protocol import Head
from archspan.errors import UserError
from archspan.trainer.job import RlJob
from archspan.workers.executor import Place
from archspan.workers.group import Workers
from archspan.workers.memory import PROCESS_BYTES, MemoryPlanner
from archspan.workers.passes import Pass
from archspan.workers.placement import server_sites
from archspan.workers.roles import group_roles, roles_of

OFFLOAD = "engine.offload=[parameters, gradients, optimizer]"
H100 = Device("cuda", 79 * GIB)
COMPARED = ("reward/mean", "actor/kl", "actor/grad_norm", "critic/value", "critic/grad_norm")


def all_roles(model):
    return [
        "algorithm.advantage=gae",
        "algorithm.kl_coef=0.1",
        f"critic.path={model('token-classifier')}",
        f"reward.model={model('reward-model')}",
    ]


def critic_of(run, step):
    folder = run.path / f"critic_{step}"
    to_hugging_face(AutoBridge.from_pretrained(run.checkpoint(step) / "critic"), folder)
    return folder


def assert_same_training(run, expected, step, atol):
    for key in COMPARED:
        assert expected.column(key)
        assert run.column(key) == pytest.approx(expected.column(key), rel=1e-4, abs=1e-6), key
    assert_same_tensors(run.model, expected.model, atol)
    assert_same_tensors(critic_of(run, step), critic_of(expected, step), atol)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "placed"),
    [
        # The reference shares the critic's processes, and the reward model has one rank and FSDP.
        (
            DP2,
            [
                "critic.parallel.tp=2",
                "reference.parallel.tp=2",
                "reward.parallel.dp=1",
                "reward.engine.backend=fsdp",
            ],
        ),
        pytest.param(
            ONE,
            [
                "critic.parallel.dp=2",
                "critic.engine.backend=fsdp",
                "critic.placement=separate",
                "reward.parallel.pp=2",
                "reference.engine.backend=fsdp",
                OFFLOAD,
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["shared", "separate"],
)
def test_roles_on_other_layouts_give_the_step_of_one_rank(job, model, shared_ranks, layout, placed):
    """The one-rank run is held to transformers in test_roles.py."""
    descent = [*PLAIN_DESCENT, *(f"critic.{option}" for option in PLAIN_DESCENT)]
    options = [*all_roles(model), *descent, f"reference.path={model('qwen2')}"]
    expected = job.train(*options, name="one rank")
    assert expected.column("actor/kl")[0] > 1e-3
    run = job.train(*options, *flags(layout), *placed, "trainer.profile_steps=[1]")
    assert_same_training(run, expected, 1, ROUNDING)
    profiles = {path.name for path in (run.path / "profiles").iterdir()}
    assert {"step_000001_rank_0.json.gz", "step_000001_reward_model_rank_0.json.gz"} < profiles


@pytest.mark.slow
def test_a_run_resumes_with_its_critic_on_another_layout(job, model, shared_ranks):
    options = [*all_roles(model), "critic.optim.lr=1e-3"]
    unbroken = job.train(*options, "trainer.steps=3", name="unbroken")
    job.train(*options, "critic.parallel.tp=2")
    job.train(*options, "trainer.steps=2", "critic.parallel.dp=2", "critic.engine.backend=fsdp")
    run = job.train(*options, "trainer.steps=3")
    assert_same_training(run, unbroken, 3, ROUNDING)
    changed = json.loads((run.path / "run.json").read_text())["settings"][1]["changed"]
    assert changed["critic.engine.backend"]["to"] == "fsdp"


@pytest.mark.slow
def test_a_lost_rank_of_the_critic_restarts_all_roles(job):
    options = [*LONG, "algorithm.advantage=gae"]
    command = job.start(*options, "critic.placement=separate")
    wait_for(lambda: job.run().steps_logged >= 3)
    max(command.ranks(), key=lambda rank: rank.create_time()).kill()
    output = command.finish()
    assert "The critic's ranks: Rank 0 died" in output and "Restarting the ranks" in output
    assert_same_run(job.run(), job.train(*options, name="unbroken"), ROUNDING)


def configured(job, *overrides):
    return load_config(Config, job.config, overrides)


def test_a_roles_section_replaces_the_actors_whole(job, model):
    overrides = (
        "parallel.pp=2",
        "engine.recompute=true",
        "critic.parallel.tp=2",
        "reward.engine.backend=fsdp",
    )
    roles = roles_of(configured(job, *all_roles(model), *overrides, "reward.parallel.dp=2"))
    assert [role.layout for role in roles.values()] == [Layout(pp=2), Layout(pp=2), TP2, DP2]
    assert [role.engine.recompute for role in roles.values()] == [True, True, True, "auto"]
    groups = [list(group.roles) for group in group_roles(roles)]
    assert groups == [["actor", "reference"], ["critic"], ["reward model"]]


def test_an_adapted_actor_gets_a_reference_only_if_one_is_configured(job):
    options = ("model.lora.rank=2", "algorithm.kl_coef=0.1")
    assert "reference" not in roles_of(configured(job, *options))
    assert roles_of(configured(job, *options, "reference.placement=separate"))["reference"].lora is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["parallel.tp=2", "critic.engine.backend=fsdp"], "set critic.parallel.dp=2 alone"),
        (["critic.parallel.tpp=2"], "Unknown key critic.parallel.tpp"),
        (["critic.parallel.pp=64"], r"(?s)The critic \(pp=64\).*critic.parallel"),
        (["critic.parallel.tp=2", "cluster.device=cuda"], "set critic.placement=separate"),
        (["reference.path={reward_model}"], "reference.path is a classifier"),
    ],
)
def test_a_role_that_cannot_run_is_refused(job, model, overrides, message):
    overrides = [override.format(reward_model=model("reward-model")) for override in overrides]
    with pytest.raises(UserError, match=message):
        api.dry_run(job.config, *all_roles(model), *overrides)


def planner_for(job, *overrides, earlier=None):
    config = configured(job, "algorithm.advantage=gae", "parallel.dp=2", *overrides)
    roles = roles_of(config)
    return MemoryPlanner(config, roles, {name: role.open() for name, role in roles.items()}, 64, earlier)


def test_memory_is_planned_in_the_room_that_other_roles_leave(job):
    def actor(*overrides):
        return planner_for(job, "critic.parallel.dp=1", *overrides).choose(H100, torch.float32).choices[0]

    separate, offloaded, resident = actor("critic.placement=separate"), actor(f"critic.{OFFLOAD}"), actor()
    assert separate.others == 0 and offloaded.others == PROCESS_BYTES
    weights = planner_for(job).bridges["critic"].architecture.parameters
    # In float32 a weight has its value, a gradient and two moments.
    assert resident.others - PROCESS_BYTES == pytest.approx(16 * weights, rel=0.05)
    assert resident.choice.peak == pytest.approx(separate.choice.peak + resident.others)


def test_a_resumed_run_keeps_each_roles_choice(job):
    planner = planner_for(job, "critic.parallel.tp=2")
    record = json.loads(json.dumps(planner.record(planner.choose(H100, torch.float32), torch.float32)))
    record["roles"]["critic"]["max_tokens_per_microbatch"] = 123

    def critics_budget(*overrides):
        plan = planner_for(job, *overrides, earlier=record).choose(H100, torch.float32)
        return plan.engine("critic").max_tokens_per_microbatch

    assert critics_budget("critic.parallel.tp=2") == 123 != critics_budget("critic.parallel.pp=2")


def test_a_dry_run_shows_each_role(job, capsys):
    api.dry_run(job.config, "algorithm.advantage=gae", "critic.parallel.pp=2", "critic.placement=separate")
    output = "".join(capsys.readouterr())
    assert output.count("activations") == 2 and "The critic (megatron, pp=2, on its own devices)" in output


def test_servers_avoid_the_gpus_of_separate_roles(job, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    config = configured(job, "rollout.backend=vllm", "rollout.servers.placement=separate")
    actor, critic = Place("node", "127.0.0.1", ["0"]), Place("node", "127.0.0.1", ["1"])
    [site] = server_sites(config.rollout, [actor], [actor, critic], config.cluster)
    assert [host.gpus for host in site.hosts] == [["2"]] and not site.neighbours


@pytest.mark.slow
@on_device(eager=True)
def test_groups_that_share_gpus_take_turns(tmp_path, model):
    config = configured(
        Job(tmp_path, model),
        "algorithm.advantage=gae",
        "parallel.dp=2",
        "critic.parallel.dp=1",
        OFFLOAD,
        "rollout.backend=vllm",
    )
    episodes = [Episode(Prompt([5, 6, 7]), [8, 9]) for _ in range(2)]
    with RlJob(config) as loaded, Workers(config, loaded.roles, loaded.bridges) as workers:

        def on_first_gpu():
            groups = workers.groups.workers.items()
            return {name: ranks.call(lambda _: torch.cuda.memory_allocated())[0] for name, ranks in groups}

        assert [place.gpus for place in workers.groups.places] == [["0"], ["1"], ["0"]]
        workers.forward("actor", workers.store(episodes), Pass(Head()))
        acting = on_first_gpu()
        workers.forward("critic", workers.store(episodes), Pass(Head("values")))
        judging = on_first_gpu()
        weights = 4 * loaded.bridges["critic"].architecture.parameters
        assert acting["actor"] - judging["actor"] > 0.9 * weights
        assert judging["critic"] - acting["critic"] > 0.9 * weights
        workers.yield_to_servers()
        assert on_first_gpu() == {"actor": judging["actor"], "critic": acting["critic"]}
        assert len(workers.hardware) == 2 and workers.peak_memory() > weights
