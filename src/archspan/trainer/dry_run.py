"""`--dry-run`: what a run would do and need, found without loading any weights."""

import torch

from archspan.batch.episode import Prompt
from archspan.config.schema import Config, RunConfig
from archspan.data.dataset import Record, make_prompt
from archspan.device import dtype_name, resolve_dtype
from archspan.engine.memory import GIB, Device
from archspan.errors import UserError
from archspan.planning.gpus import H100
from archspan.planning.machine import device_of
from archspan.planning.resident import resident_bytes
from archspan.rewards.score import NOT_APPLICABLE
from archspan.rewards.signature import TrainerState
from archspan.rollout.reward_arguments import RowFacts
from archspan.trainer import console, real_lengths
from archspan.trainer.job import Job, RlJob
from archspan.trainer.jobs import open_job
from archspan.workers.hardware import local_device
from archspan.workers.memory import RoleChoice
from archspan.workers.roles import group_roles

SHOWN_CHARACTERS = 2000


def describe_run(config: RunConfig) -> None:
    with open_job(config) as job:
        record = job.train.record(job.row_at(0))
        prompt = make_prompt(record, job.encoder)
        text = job.encoder.decode(prompt.ids.tolist(), special=True)
        console.note(
            f"Row {prompt.row}, as the model sees it ({len(prompt.ids)} tokens):\n{text[:SHOWN_CHARACTERS]}\n"
        )
        if isinstance(job, RlJob):
            _try_reward(job, record, prompt)
        console.note(_arithmetic(job))
        console.note(_memory(job))


def _try_reward(job: RlJob, record: Record, prompt: Prompt) -> None:
    if not job.user_code.has_functions(prompt.task):
        return
    answer = str(prompt.task["ground_truth"] or "")
    row = RowFacts(record, prompt, job.encoder, TrainerState(0, job.steps))
    score = job.user_code.rewards.submit(row.describe_trial(answer)).result()
    if score == NOT_APPLICABLE:
        console.note("The reward does not apply to that row.\n")
    elif score.value is None:
        raise UserError(f"The reward failed on that row, for the response {answer!r:.80}:\n{score.error}")
    else:
        console.note(f"The reward gives the response {answer!r:.80} a score of {score.value:g}.\n")


def _arithmetic(job: Job) -> str:
    config, trainer = job.config, job.config.trainer
    if isinstance(config, Config):
        samples, updates = config.rollout.samples_per_prompt, trainer.updates_per_step
        step = (
            f"Each step samples {samples} responses of up to {config.rollout.max_new_tokens} tokens for each of "
            f"{trainer.prompts_per_step} prompts: {samples * trainer.prompts_per_step} episodes. It then makes "
            f"{updates * trainer.epochs_per_step} update(s), each on {trainer.prompts_per_step / updates:g} groups."
        )
    else:
        step = f"Each step makes one update on {trainer.prompts_per_step} {job.row_noun}."
    return (
        f"{step}\nAn update is divided among {config.parallel.dp} replica(s). The longest row has "
        f"{job.train.longest} tokens.\n"
        f"{job.steps} steps are {job.steps * trainer.prompts_per_step / len(job.train):.2f} passes over the "
        f"{len(job.train):,} training rows.\n"
    )


def _expected_device(config: RunConfig, processes: int) -> tuple[Device, torch.dtype, str]:
    """What the ranks will probably have, and a sentence that says so."""
    cluster, name, has_gpu = config.cluster, config.model.dtype, torch.cuda.is_available()
    if cluster.device != "cpu" and has_gpu:
        return local_device("cuda", 1), resolve_dtype(name, "cuda"), "This is for GPUs like this machine's."
    if cluster.device == "cuda" or (cluster.device == "auto" and cluster.address):
        dtype = torch.bfloat16 if name == "auto" else resolve_dtype(name)
        return device_of(H100), dtype, "This machine has no GPU, so this is for GPUs of 80 GB."
    device = local_device("cpu", processes)
    return (
        device,
        resolve_dtype(name, "cpu"),
        "This is for this machine's CPU. cluster.device=cuda plans for GPUs.",
    )


def _memory(job: Job) -> str:
    processes = sum(group.layout.ranks for group in group_roles(job.roles))
    device, dtype, assumption = _expected_device(job.config, processes)
    planner = job.memory_planner()
    plan = planner.choose(device, dtype)
    lines = [f"Modelled GiB on each rank in {dtype_name(dtype)}. {assumption}"]
    for chosen in plan.choices:
        if len(plan.choices) > 1:
            roles = " and the ".join(chosen.role_set.roles)
            lines.append(f"The {roles}, beside {chosen.others / GIB:.2f} GiB that other roles keep there:")
        lines += _memory_table(chosen)
    if device.kind == "cpu":
        lengths = real_lengths.of_dataset(job.config, job.train, job.longest_row)
        before, after = (
            resident_bytes(planner, plan, dtype, lengths, saved) / GIB for saved in (False, True)
        )
        lines.append(
            f"On these rows a process should hold {before:.1f} GiB in all, and {after:.1f} once it saves."
        )
    return "\n".join([*lines, str(plan)])


def _memory_table(chosen: RoleChoice) -> list[str]:
    columns = ("weights", "gradients", "optimizer", "activations", "sampling", "peak", "host")
    lines = [f"{'rank':>7}  " + "  ".join(f"{name:>7}" for name in columns)]
    layout = chosen.role_set.group.layout
    per_stage = layout.ranks // layout.pp
    for stage, footprint in enumerate(chosen.stages):
        first = stage * per_stage
        ranks = f"{first}-{first + per_stage - 1}" if per_stage > 1 else str(first)
        cells = (f"{getattr(footprint, name) / GIB:{max(7, len(name))}.2f}" for name in columns)
        lines.append(f"{ranks:>7}  " + "  ".join(cells))
    return lines
