"""`archspan preview`: rows as the model will see them."""

from dataclasses import replace
from itertools import groupby

import numpy

from archspan.batch.episode import Prompt
from archspan.batch.plain import rows_of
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
        rejected, chosen = rows_of(replace(episode, prompt=Prompt(episode.prompt.ids)))
        for name, side in (("chosen", chosen), ("rejected", rejected)):
            # A scored side ends in a stand-in, and its score is the output of the token before that.
            ids, marked = (side.ids[:-1], side.sources) if is_scored else (side.ids, side.sources + 1)
            mask = numpy.isin(numpy.arange(len(ids)), marked).tolist()
            text = _marked(job, Prompt(ids), mask)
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
