"""`archspan preview`: rows as the model will see them."""

from itertools import groupby

from archspan.batch.episode import Prompt
from archspan.config.schema import Config, RunConfig
from archspan.trainer import console
from archspan.trainer.job import Job, RlJob

SHOWN_CHARACTERS = 2000  # of each stretch of text; a longer one loses its middle
TRAINED = "⟦{}⟧"


def preview(config: RunConfig, rows: int) -> None:
    with RlJob(config) if isinstance(config, Config) else Job(config) as job:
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


def _marked(job: Job, prompt: Prompt, mask: list[int]) -> str:
    stretches = []
    for is_trained, tokens in groupby(zip(prompt.ids.tolist(), mask, strict=True), lambda token: token[1]):
        text = job.encoder.decode([token for token, _ in tokens], special=True)
        if (hidden := len(text) - SHOWN_CHARACTERS) > 0:
            half = SHOWN_CHARACTERS // 2
            text = f"{text[:half]} [{hidden:,} characters not shown] {text[-half:]}"
        stretches.append(TRAINED.format(text) if is_trained else text)
    return "".join(stretches)
