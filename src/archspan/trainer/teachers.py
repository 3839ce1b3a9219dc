"""Has each episode scored by its data source's teacher. The scores stay with the ranks, as columns."""

from collections import defaultdict
from collections.abc import Sequence

from archspan.algorithms.distillation import LOGPROBS, teacher_kl
from archspan.batch.handles import Handle
from archspan.batch.summary import Summary, scored
from archspan.engine.protocol import Head
from archspan.trainer.job import RlJob
from archspan.trainer.metrics import Metrics
from archspan.workers.group import Workers
from archspan.workers.passes import Pass
from archspan.workers.roles import ACTOR


def add_teacher_columns(
    episodes: Sequence[Summary], job: RlJob, workers: Workers, for_training: bool
) -> None:
    """The teacher scores within the sampling mask wherever the policy does."""
    by_teacher: dict[str, list[Handle]] = defaultdict(list)
    for episode in scored(episodes):
        by_teacher[job.teacher_of_source[episode.data_source]].append(episode.handle)
    top_k = job.config.teacher.top_k if for_training else 0
    within = "kept_ids" if for_training and job.config.rollout.sampling_mask else None
    head = Head(temperature=job.config.teacher_temperature, top_k=top_k, within=within)
    for name, handles in by_teacher.items():
        if name in job.teacher_servers:
            workers.ask_teacher(job.teacher_servers[name], handles, top_k)
        else:
            workers.forward(name, handles, Pass(head, keep_as=LOGPROBS, top_ids_below=job.encoder.vocab_size))


def named_for_teacher(metrics: Metrics) -> Metrics:
    """The actor's objective reports the teacher's term too."""
    return {name.replace(f"{ACTOR}/teacher_", "teacher/"): value for name, value in metrics.items()}


class HeldOutKl:
    """The mean, over a validation's response tokens, of the policy's log-prob less its teacher's."""

    def __init__(self, job: RlJob, workers: Workers) -> None:
        self.job, self.workers = job, workers
        self.sums: dict[str, float] = defaultdict(float)
        self.tokens: dict[str, int] = defaultdict(int)

    def add(self, episodes: Sequence[Summary]) -> None:
        episodes = scored(episodes)
        add_teacher_columns(episodes, self.job, self.workers, for_training=False)
        head = Head(temperature=self.job.config.rollout.temperature)
        request = Pass(head, reads=(LOGPROBS,), measure=teacher_kl)
        measured = self.workers.forward(ACTOR, [episode.handle for episode in episodes], request)
        for episode, numbers in zip(episodes, measured, strict=True):
            for name in ("val/teacher/kl", f"val/{episode.data_source}/teacher/kl"):
                self.sums[name] += numbers["kl"]
                self.tokens[name] += episode.size.trained_tokens

    def metrics(self) -> Metrics:
        return {name: total / self.tokens[name] for name, total in self.sums.items()}
