"""`archspan preview`: rows as the model will see them."""

from itertools import groupby

import numpy

from archspan.batch.episode import Prompt
from archspan.batch.plain import paths_of
from archspan.config.schema import RunConfig
from archspan.trainer import console
from archspan.trainer.job import Job, RlJob
from archspan.trainer.jobs import PairJob, RewardModelJob, open_job

SHOWN_CHARACTERS = 2000  # of each stretch of text; a longer one loses its middle
TRAINED = "⟦{}⟧"


def preview(config: RunConfig, rows: int) -> None:
    with open_job(config) as job:
        if isinstance(job, PairJob):
            _preview_pairs(job, rows)
            return
        stops = ", ".join(job.encoder.decode([token], special=True) for token in sorted(job.encoder.stop_ids))
        console.note(f"Trained tokens are in {TRAINED.format(' ')}. A turn ends at {stops}.")
        for index in range(min(rows, len(job.train))):
            prompt = job.train.prompt(index)
            mask = job.train.loss_mask(job.train.record(index), prompt).tolist()
            if isinstance(job, RlJob):
                counts, ending = "", TRAINED.format("the model's response")
            else:
                counts, ending = f", {sum(mask)} trained", ""
            console.note(
                f"\nRow {prompt.row} ({len(prompt.ids)} tokens{counts}):\n{_marked(job, prompt, mask)}{ending}"
            )


def _preview_pairs(job: PairJob, rows: int) -> None:
    is_scored = isinstance(job, RewardModelJob)
    console.note(f"{'The scored token is' if is_scored else 'Trained tokens are'} in {TRAINED.format(' ')}.")
    for index in range(min(rows, len(job.train))):
        episode = job.train.chat(index)
        tokens = numpy.concatenate([episode.prompt.ids, episode.response_ids])
        is_trained = numpy.concatenate([numpy.zeros(len(episode.prompt.ids), bool), episode.response_mask])
        for name, path in zip(("chosen", "rejected"), paths_of(episode, len(tokens)), strict=True):
            ids, mask = tokens[path], is_trained[path]
            if is_scored:  # a side ends in a stand-in, and its score is the output of the token before that
                ids, mask = ids[:-1], mask[1:]
            text = _marked(job, Prompt(ids), mask.tolist())
            console.note(f"\nRow {episode.prompt.row}, {name} ({len(ids)} tokens):\n{text}")


def _marked(job: Job, prompt: Prompt, mask: list[bool]) -> str:
    stretches = []
    for is_trained, tokens in groupby(zip(prompt.ids.tolist(), mask, strict=True), lambda token: token[1]):
        text = job.encoder.decode([token for token, _ in tokens], special=True)
        if (hidden := len(text) - SHOWN_CHARACTERS) > 0:
            half = SHOWN_CHARACTERS // 2
            text = f"{text[:half]} [{hidden:,} characters not shown] {text[-half:]}"
        stretches.append(TRAINED.format(text) if is_trained else text)
    return "".join(stretches)
