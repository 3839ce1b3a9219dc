"""`archspan plan`: what it proposes is accepted by the product, and what it refuses is explained."""

import json
import random
import re
import shlex
import subprocess
import sys

import published
import pytest
import tiny
import torch
import yaml
from support import slow_unless
from typer.testing import CliRunner

import archspan
from archspan import api
from archspan.bridge.layout import megatron_settings
from archspan.cli import app
from archspan.engine.memory import GIB, Device
from archspan.errors import UserError
from archspan.gpu_check import configs
from archspan.planning.gpus import GPUS
from archspan.planning.space import server_settings
from archspan.recipes import CONFIGS, RECIPES, load
from archspan.rollout.sampler.model import require_splittable
from archspan.workers.executor import Place
from archspan.workers.memory import SLEEPING_SERVER_BYTES, MemoryPlanner
from archspan.workers.placement import replica_places
from archspan.workers.roles import Catalog, group_roles, roles_of

SHAPES = {
    "Qwen/Qwen2.5-0.5B-Instruct": published.QWEN2_5_0_5B,
    "Qwen/Qwen2-7B-Instruct": published.QWEN2_7B,
    "Qwen/Qwen2.5-VL-7B-Instruct": published.QWEN2_5_VL_7B,
    "Qwen/Qwen3-8B": published.QWEN3_8B,
    "Qwen/Qwen3-32B": published.QWEN3_32B,
    "Qwen/Qwen3-30B-A3B-Base": published.QWEN3_30B_A3B,
    "Qwen/Qwen3.5-35B-A3B": published.QWEN3_5_35B_A3B,
    "deepseek-ai/DeepSeek-V3": published.DEEPSEEK_V3,
    "openai/gpt-oss-20b": configs.GPT_OSS_20B,
}
RECIPE_GPUS = {
    "gsm8k-ppo-qwen2.5-0.5b": 1,
    "gsm8k-grpo-qwen2-7b": 8,
    "geometry3k-qwen2.5-vl-7b": 8,
    "gsm8k-agent-qwen3-8b": 8,
    "dapo-distill-qwen3-8b": 8,
    "dapo-qwen3-30b-a3b": 32,
    "dapo-qwen3.5-35b-a3b": 32,
}
WITHOUT_RAY = """
import sys
sys.modules.update(megatron=None, ray=None)  # importing either now raises
from archspan.cli import main
main()
"""


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    """A folder with nothing but a config.json."""
    folders = {
        name: published.write_config(SHAPES[name], tmp_path_factory.mktemp("model")) for name in SHAPES
    }
    return lambda name: str(folders[name])


@pytest.fixture
def qwen(shape):
    """A job that is planned in a moment. Neither its data nor its reward exists."""
    return {
        "model": {"path": shape("Qwen/Qwen3-8B")},
        "data": {"train": "missing.parquet"},
        "reward": {"function": "missing.py"},
        "rollout": {"max_new_tokens": 1024},
        "trainer": {"prompts_per_step": 64},
    }


def printed(tmp_path, config, *arguments):
    if isinstance(config, dict):
        (tmp_path / "job.yaml").write_text(yaml.dump(config))
        config = str(tmp_path / "job.yaml")
    return CliRunner().invoke(app, ["plan", config, *arguments], catch_exceptions=False).stdout


def as_a_run_sees_it(config, overrides, gpu, command="train", catalog=None):
    """The checks and the memory planner of a run, on overrides that are parsed anew."""
    checked, catalog = load(CONFIGS[command], config, overrides), catalog or Catalog()
    roles = roles_of(checked, catalog=catalog)
    models = {name: catalog.model(role) for name, role in roles.items()}
    for name, role in roles.items():
        if role.engine.backend == "megatron":
            megatron_settings(
                models[name].architecture.blueprint, role.layout, torch.bfloat16, role.engine.megatron
            )
    longest = checked.data.max_prompt_tokens * (2 if command in ("dpo", "reward-model") else 1)
    planner = MemoryPlanner(checked, roles, models, longest)
    return planner, planner.choose(Device("cuda", GPUS[gpu].memory), torch.bfloat16)


def gpus_taken(planner, gpus):
    """Also holds the samplers to the rules of their placement."""
    config = planner.config
    taken = sum(group.layout.ranks for group in group_roles(planner.roles) if group.reserves_devices)
    if not hasattr(config, "rollout"):
        return taken
    rollout, servers = config.rollout, config.rollout.servers
    require_splittable(planner.models["actor"].architecture.skeleton, rollout.tp)
    if rollout.backend == "builtin":
        return taken
    held = range(config.parallel.ranks) if rollout.shares_gpus else range(taken, gpus)
    places = [Place(str(gpu // 8), "", [str(gpu)]) for gpu in held]
    assert len(replica_places(places, servers)) >= (servers.replicas or 1)
    assert not (rollout.shares_gpus and rollout.max_staleness)
    assert servers.nodes == 1 or config.cluster.address
    return taken + (0 if rollout.shares_gpus else (servers.replicas or 1) * servers.tp)


def random_job(rng, path, other_path, tokens):
    """With a layout in its file that the plan must replace."""
    command = rng.choice(["train"] * 5 + ["sft", "dpo"])
    config = {
        "model": {"path": path, "lora": {"rank": rng.choice([0, 0, 8])}},
        "data": {"train": "missing.parquet", "max_prompt_tokens": tokens // 4},
        "parallel": rng.choice([{}, {"pp": 2, "vpp": 2}, {"tp": 2, "cp": 2, "dp": 3}]),
        "engine": rng.choice(
            [{}, {"recompute": True, "offload": ["optimizer"], "max_tokens_per_microbatch": 7}]
        ),
        "trainer": {"prompts_per_step": rng.choice([4, 64])},
    }
    if command != "train":
        return command, config
    config["rollout"] = {"backend": rng.choice(["builtin", "vllm", "sglang"]), "max_new_tokens": tokens // 2}
    if config["rollout"]["backend"] != "builtin":
        config["rollout"] |= {"servers": {"tp": 2, "replicas": 5}, "max_staleness": rng.choice([0, 0, 1])}
    roles = [
        {},
        {"algorithm": {"kl_coef": 0.1}, "reference": {"parallel": {"tp": 2}, "placement": "separate"}},
        {"algorithm": {"advantage": "gae"}, "critic": {"engine": {"recompute": True}}},
        {"teacher": {"path": other_path}},
    ]
    return command, config | rng.choice(roles)


def check_proposals(command, config, gpus, gpu):
    try:
        plans = archspan.plan(config, gpus=gpus, gpu=gpu, command=command)
    except UserError as error:
        needed = int(re.search(r"--gpus (\d+)", str(error))[1])
        assert needed > gpus
        gpus, plans = needed, archspan.plan(config, gpus=needed, gpu=gpu, command=command)
    assert [plan["step_s"] for plan in plans] == sorted(plan["step_s"] for plan in plans)
    assert len({tuple(plan["overrides"]) for plan in plans}) == len(plans) > 0
    catalog = Catalog()
    for plan in plans:
        planner, memory = as_a_run_sees_it(config, plan["overrides"], gpu, command, catalog)
        assert memory.fits and memory.peak / GIB == pytest.approx(plan["peak_gib"], abs=0.006)
        # A dry run and some real cards have a little less than the plan's table.
        assert memory.peak <= Device("cuda", GPUS[gpu].memory // GIB * GIB).usable
        assert gpus_taken(planner, gpus) == plan["gpus"] <= gpus
        assert not any("staleness" in override for override in plan["overrides"])
    return planner


QUICK_FAMILIES = ["qwen3-moe", "qwen2.5-vl"]


@pytest.mark.parametrize("name", slow_unless([*tiny.DENSE, *tiny.SPARSE, *tiny.VISION], QUICK_FAMILIES))
def test_what_is_proposed_for_a_tiny_model_passes_a_runs_checks(model, name):
    from archspan.megatron.spec import transformer_config

    rng = random.Random(name)
    for _ in range(3):
        command, config = random_job(rng, str(model(name)), str(model("llama")), tokens=32)
        planner = check_proposals(command, config, rng.choice([1, 2, 3, 4, 6, 8, 16]), rng.choice(list(GPUS)))
        blueprint = planner.models["actor"].architecture.blueprint
        transformer_config(megatron_settings(blueprint, planner.config.parallel, torch.bfloat16))


@pytest.mark.parametrize("name", slow_unless(SHAPES, ["Qwen/Qwen2-7B-Instruct"]))
def test_what_is_proposed_for_a_published_model_passes_a_runs_checks(shape, name):
    rng = random.Random(name)
    for _ in range(3):
        command, config = random_job(rng, shape(name), shape("Qwen/Qwen3-32B"), rng.choice([1024, 16384]))
        check_proposals(command, config, rng.choice([1, 5, 8, 12, 32]), rng.choice(list(GPUS)))


@pytest.mark.parametrize("recipe", [name for name in RECIPES if not name.startswith("quickstart")])
def test_every_gpu_recipe_fits_as_it_stands(shape, recipe):
    from archspan.planning.machine import Machine
    from archspan.recipes.problems import open_problem

    config = load(CONFIGS["train"], recipe)
    overrides = [f"model.path={shape(config.model.path)}"]
    if config.teacher.path:
        overrides.append(f"teacher.path={shape(config.teacher.path)}")
    _, problem = open_problem(recipe, overrides, Machine.named("h100", RECIPE_GPUS[recipe], 8))
    plan = problem.plan({}, problem.attempt({}))
    assert plan.shortfall is None and plan.gpus == RECIPE_GPUS[recipe]


def test_a_dry_run_takes_the_printed_command_and_shows_its_peak(job, capsys):
    job.values["rollout"]["backend"] = "vllm"
    job.values["data"]["max_prompt_tokens"] = 400
    job.values["parallel"] = {"pp": 2, "vpp": 2}
    text = printed(job.folder, job.values, "engine.max_tokens_per_microbatch=9000000", "--gpus", "4")
    peak, command = re.search(r"1\. .* peak ([\d.]+) GiB.*\n.*\n.*\n +(archspan .*)", text).groups()
    through_a_shell = subprocess.run(
        ["sh", "-c", f"printf '%s\\n' {command}"], capture_output=True, text=True
    )
    assert through_a_shell.stdout.splitlines() == shlex.split(command)
    api.dry_run(*shlex.split(command)[2:], "cluster.device=cuda")
    assert float(peak) > 1 and f"a modelled peak of {peak} GiB" in capsys.readouterr().out


@pytest.mark.parametrize(
    "fixed",
    [
        ["parallel.tp=4", "engine.recompute=true"],
        ["parallel={dp: 1, vpp: 2}", "rollout.tp=8"],
        ["rollout.backend=sglang", "rollout.servers.placement=separate", "rollout.servers.tp=2"],
        ["algorithm.kl_coef=0.1", "reference.parallel.tp=2", "engine.offload=[]"],
        ["engine.backend=fsdp"],
    ],
    ids=lambda fixed: fixed[0],
)
def test_an_override_stays_fixed(qwen, fixed):
    for plan in archspan.plan(qwen, *fixed, gpus=8, top=2):
        planned = load(CONFIGS["train"], qwen, [*fixed, *plan["overrides"]])
        again = [f"parallel.{size}" for size in ("dp=1", "vpp=2")] if "{" in fixed[0] else fixed[:1]
        assert planned == load(CONFIGS["train"], qwen, [*fixed, *plan["overrides"], *again, *fixed[1:]])


def test_it_says_whether_the_config_fits_and_names_staleness_without_proposing_it(tmp_path, qwen, shape):
    qwen["model"]["path"] = shape("Qwen/Qwen3-32B")
    qwen["rollout"] = {"backend": "vllm", "max_new_tokens": 16384, "samples_per_prompt": 2}
    qwen["trainer"]["prompts_per_step"] = 8
    text = printed(tmp_path, qwen, "--gpus", "16", "--top", "1")
    assert "The config as it stands (one rank) does not fit: it needs" in text
    assert "spread evenly from 1 to 16,384" in text and "modelled" in text
    pasted, notes = text.split("archspan train")[1].split("\n", 1)
    assert "staleness" not in pasted and "changes what is trained" in notes


def test_a_config_needs_only_a_model(tmp_path, shape):
    model = {"model": {"path": shape("Qwen/Qwen2.5-0.5B-Instruct")}}
    text = printed(tmp_path, model, "--top=1")
    assert "archspan train" in text and "data.train" not in text
    assert "archspan dpo" in printed(tmp_path, model, "dpo.beta=0.2", "--top=1")
    assert "planned as SFT" in printed(tmp_path, model, "data.train=missing.parquet", "--top=1")
    assert "archspan train" in printed(tmp_path, model, "data.train=x", "algorithm.advantage=rloo", "--top=1")


def test_a_sleeping_server_keeps_its_room(qwen):
    # Micro-batches grow until the memory is full.
    peaks = {}
    for placement in ("shared", "separate"):
        overrides = ["rollout.backend=vllm", f"rollout.servers.placement={placement}", "parallel.dp=64"]
        _, memory = as_a_run_sees_it(qwen, overrides, "h100")
        peaks[placement] = memory.peak
    usable = Device("cuda", GPUS["h100"].memory).usable
    assert peaks["shared"] <= usable - SLEEPING_SERVER_BYTES < peaks["separate"] <= usable


def test_servers_get_only_sizes_that_divide_an_mlp(tmp_path, qwen):
    # As in Qwen2.5-1.5B, six ranks divide the heads, and not the MLP's 8,960 columns.
    sizes = {"hidden_size": 1536, "num_attention_heads": 12, "intermediate_size": 8960}
    qwen["model"]["path"] = str(published.write_config(published.QWEN2_5_0_5B | sizes, tmp_path))
    config = load(CONFIGS["train"], qwen, ["rollout.backend=vllm"])
    architecture = Catalog().model(roles_of(config, catalog=Catalog())["actor"]).architecture
    choices = server_settings(architecture, config.rollout, range(6), 8, {})
    assert {settings["rollout.servers.tp"] for settings in choices} == {1, 2, 4}


@pytest.mark.slow
def test_host_memory_limits_a_plan(qwen, shape):
    qwen["model"]["path"] = shape("Qwen/Qwen3-32B")
    # Float32 masters and two moments alone are 366 GiB, and a save copies them.
    with pytest.raises(UserError, match=r"It needs 4 GPUs.*takes 7\d\d GiB of a node's host memory"):
        archspan.plan(qwen, gpus=1)
    with pytest.raises(UserError, match="It needs 16 GPUs"):
        archspan.plan(qwen, gpus=4, host_gib=384)
    assert all(plan["host_gib"] < 384 for plan in archspan.plan(qwen, gpus=16, host_gib=384))


@pytest.mark.slow
def test_a_separate_teacher_gets_more_gpus_while_that_is_faster(qwen, shape):
    qwen["teacher"] = {"path": shape("Qwen/Qwen3-32B")}
    options = {"gpus": 12, "top": 1}
    [on_one] = archspan.plan(
        qwen, "teacher.placement=separate", "teacher.parallel={dp: 1, tp: 1, pp: 1}", **options
    )
    [free] = archspan.plan(qwen, "teacher.placement=separate", **options)
    assert free["step_s"] < 0.7 * on_one["step_s"] and free["gpus"] <= 12


@pytest.mark.slow
def test_a_sources_teacher_keeps_its_own_gpus(qwen, shape):
    teacher = {"path": shape("Qwen/Qwen3-32B"), "placement": "separate", "parallel": {"dp": 3}}
    qwen["teacher"] = {"by_source": {"math": teacher}}
    [plan] = archspan.plan(qwen, gpus=8, top=1)
    planner, _ = as_a_run_sees_it(qwen, plan["overrides"], "h100")
    assert planner.config.parallel.ranks + 3 == plan["gpus"] <= 8


@pytest.mark.slow
def test_a_recipe_for_a_cluster_shrinks_to_one_machine(shape):
    path = f"model.path={shape('Qwen/Qwen3-30B-A3B-Base')}"

    def address(config, *overrides):
        [plan] = archspan.plan(config, path, *overrides, gpus=8, top=1)
        return load(CONFIGS["train"], config, [*overrides, *plan["overrides"]]).cluster.address

    assert address("dapo-qwen3-30b-a3b") is None
    assert address("dapo-qwen3-30b-a3b", "cluster.address=auto") == "auto"
    assert address(yaml.safe_load(RECIPES["dapo-qwen3-30b-a3b"].read_text())) == "auto"


def test_lengths_come_from_an_earlier_run(tmp_path, qwen):
    (tmp_path / "run/rollouts").mkdir(parents=True)
    (tmp_path / "run/run.json").write_text("{}")
    episode = json.dumps({"prompt_ids": [1] * 30, "response_ids": [1] * 50})
    (tmp_path / "run/rollouts/step_000001.jsonl").write_text(f"{episode}\n" * 12 + episode[:20])
    [assumed], [real] = (
        archspan.plan(qwen, gpus=4, top=1, lengths_from=run) for run in (None, tmp_path / "run")
    )
    assert real["phase_s"]["update"] < assumed["phase_s"]["update"] / 4
    assert "lengths of 12 episodes" in printed(
        tmp_path, qwen, "--gpus=4", f"--lengths-from={tmp_path / 'run'}"
    )


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ([], {"gpu": "h10"}, "Did you mean h100"),
        ([], {"gpus": 0}, "--gpus is 0"),
        ([], {"top": 0}, "--top is 0"),
        ([], {"lengths_from": "nowhere"}, "is not a run folder"),
        (["parallel.tpp=2"], {}, "Did you mean tp"),
        (["parallel.tp=two"], {}, "whole number"),
        (["parallel.ep=2"], {"gpus": 8}, "has no experts"),
        (["parallel.pp=64"], {"gpus": 64}, "fill at most 36 stages"),
        (["parallel.tp=8"], {"gpus": 7}, "with parallel.tp=8. It needs 8 GPUs"),
        (
            ["rollout.backend=vllm", "rollout.servers.tp=3"],
            {"gpus": 6},
            "does not divide this model's 32 heads",
        ),
        ([], {"host_gib": 0}, "--host-gib is 0"),
        (
            ["rollout.backend=vllm", "rollout.servers={placement: shared, memory_fraction: 0.95}"],
            {"gpus": 8},
            "Lower it to 0.9 or less",
        ),
        (["rollout.cache_gib=0.001"], {"gpus": 8}, "No sampler that it can have holds"),
        (["rollout.max_new_tokens=50000"], {}, "40,960 positions"),
        (["model.path=./nowhere"], {}, "no model folder"),
    ],
)
def test_bad_input_is_named(qwen, overrides, options, message):
    with pytest.raises(UserError, match=message):
        archspan.plan(qwen, *overrides, **options)


@pytest.mark.slow
def test_the_command_needs_neither_ray_nor_megatron_and_exits_with_2_if_nothing_fits(shape):
    def run(gpus):
        arguments = ["plan", "dapo-qwen3-30b-a3b", f"model.path={shape('deepseek-ai/DeepSeek-V3')}", "--json"]
        command = [sys.executable, "-c", WITHOUT_RAY, *arguments, "--gpus", gpus]
        return subprocess.run(command, capture_output=True, text=True)

    refused = run("8")
    assert refused.returncode == 2 and not refused.stdout
    planned = run(re.search(r"--gpus (\d+)", refused.stderr)[1])
    assert {"overrides", "peak_gib", "step_s"} <= json.loads(planned.stdout)[0].keys()


@pytest.mark.slow
def test_a_proposed_layout_trains_as_one_rank_does(job, model, shared_ranks):
    path = f"model.path={model('qwen3-moe')}"
    plans = archspan.plan(job.config, path, gpus=2, gpu="cpu", top=2)
    [expected] = job.train(path, name="alone").column("actor/grad_norm")
    for number, plan in enumerate(plans):
        assert plan["gpus"] == 2
        run = job.train(path, *plan["overrides"], name=f"plan{number}")
        assert run.column("actor/grad_norm") == [pytest.approx(expected, rel=1e-3)]
