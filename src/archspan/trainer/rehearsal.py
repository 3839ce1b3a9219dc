"""`--dry-run`: what a run would do and need, found without loading any weights."""

import psutil
import torch

from archspan.bridge.memory import rank_memory
from archspan.config.schema import Config, RunConfig
from archspan.device import dtype_name, resolve_dtype
from archspan.errors import UserError
from archspan.trainer import console
from archspan.trainer.job import Job, RlJob
from archspan.workers.roles import ACTOR

SHOWN_CHARACTERS = 2000


def rehearse(config: RunConfig) -> None:
    with RlJob(config) if isinstance(config, Config) else Job(config) as job:
        prompt = job.train.prompt(job.rows_at(0)[0])
        text = job.encoder.decode(prompt.ids, special=True)
        console.note(
            f"Row {prompt.row}, as the model sees it ({len(prompt.ids)} tokens):\n{text[:SHOWN_CHARACTERS]}\n"
        )
        if isinstance(job, RlJob):
            _try_reward(job, prompt.task)
        console.note(_arithmetic(job))
        console.note(_memory(job))


def _try_reward(job: RlJob, task: dict[str, object]) -> None:
    answer = str(task["ground_truth"] or "")
    score = job.rewards.submit(task | {"solution_str": answer, "finish_reason": "stop"}).result()
    if score.value is None:
        raise UserError(f"The reward failed on that row, for the response {answer!r:.80}:\n{score.error}")
    if job.config.reward.functions:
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
        step = f"Each step makes one update on {trainer.prompts_per_step} chats."
    return (
        f"{step}\nAn update is divided among {config.parallel.dp} replica(s), in micro-batches of up to "
        f"{config.engine.max_tokens_per_microbatch} tokens. The longest row has {job.train.longest}.\n"
        f"{job.steps} steps are {job.steps * trainer.prompts_per_step / len(job.train):.2f} passes over the "
        f"{len(job.train):,} training rows.\n"
    )


def _memory(job: Job) -> str:
    config, dtype = job.config, resolve_dtype(job.config.model.dtype)
    ranks = config.parallel.ranks
    totals = torch.zeros(ranks, 3, dtype=torch.float64)
    for name, role in job.roles.items():
        architecture = job.bridges[name].architecture
        totals += torch.tensor(
            rank_memory(architecture, config.parallel, config.engine.backend, dtype, role.is_frozen)
        )
    has_sampler = isinstance(config, Config) and config.rollout.backend == "builtin"
    sampler = has_sampler * job.bridges[ACTOR].architecture.parameters * dtype.itemsize
    lines = [
        f"GiB on each rank in {dtype_name(dtype)}, before activations, the sampler's cache and any offload:"
    ]
    lines.append("rank  weights  gradients  optimizer  sampler    total")
    for rank, (weights, gradients, optimizer) in enumerate((totals / 2**30).tolist()):
        if rank == 0 or not torch.equal(totals[rank], totals[rank - 1]):
            last = next(
                (n - 1 for n in range(rank, ranks) if not torch.equal(totals[n], totals[rank])), ranks - 1
            )
            label = f"{rank}-{last}" if last > rank else str(rank)
            total = weights + gradients + optimizer + sampler / 2**30
            lines.append(
                f"{label:<5}{weights:8.2f}{gradients:11.2f}{optimizer:11.2f}{sampler / 2**30:9.2f}{total:9.2f}"
            )
    if torch.cuda.is_available():
        lines.append(f"Each GPU here has {torch.cuda.get_device_properties(0).total_memory / 2**30:.1f} GiB.")
    else:
        lines.append(
            f"This machine has no GPU, and {psutil.virtual_memory().total / 2**30:.1f} GiB for all its ranks."
        )
    return "\n".join(lines)
