"""Real lengths for a plan: of a step's episodes, of an earlier run's, or of the data's rows."""

from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

from archspan.batch.size import Size
from archspan.batch.summary import Summary, by_group
from archspan.bridge.folder import architecture_of
from archspan.config.preferences import PairConfig
from archspan.config.schema import Config, RunConfig, SftConfig
from archspan.data.dataset import Dataset
from archspan.data.encoder import Encoder
from archspan.data.pairs import PairDataset
from archspan.errors import UserError
from archspan.planning.lengths import Group
from archspan.planning.step_lengths import SAMPLED_GROUPS, StepLengths, assumed_lengths
from archspan.trainer.run_files import RUN_FILE, read_records, step_of
from archspan.workers.roles import Catalog

READ_STEPS = 3  # an earlier run's newest


def of_episodes(episodes: Sequence[Summary]) -> StepLengths:
    groups = [
        Group(group[0].size.prompt_tokens, tuple(episode.size.response_tokens for episode in group))
        for group in by_group(episodes)
    ]
    return StepLengths(groups, len(groups))


def of_row(size: Size) -> Group:
    """A pair's responses are two branches."""
    longest = size.longest_sequence - size.prompt_tokens
    rest = size.response_tokens - longest
    return Group(size.prompt_tokens, (longest, rest) if rest > 0 else (size.response_tokens,))


def of_run(folder: Path, config: RunConfig, longest_row: int) -> StepLengths:
    """Its saved episodes, fitted to this config's limits and its size of a group."""
    if not isinstance(config, Config):
        raise UserError("--lengths-from takes the lengths of sampled responses, and this job samples none.")
    if not (folder / RUN_FILE).is_file():
        raise UserError(f"--lengths-from: {folder} is not a run folder.")
    prompts, responses = [], []
    for path in sorted(filter(step_of, folder.glob("rollouts/*.jsonl")))[-READ_STEPS:]:
        for record in read_records(path):
            prompt, response = record.get("prompt_ids"), record.get("response_ids")
            if isinstance(prompt, list) and isinstance(response, list):
                prompts.append(max(1, min(len(prompt), longest_row)))
                responses.append(max(1, min(len(response), config.rollout.max_new_tokens)))
    if not responses:
        raise UserError(f"--lengths-from: {folder} has no saved episodes in rollouts/.")
    size = config.rollout.samples_per_prompt
    groups = [
        Group(prompts[first], tuple(islice(cycle(responses), first, first + size)))
        for first in range(0, len(responses), size)
    ]
    origin = (
        f"Times are for the lengths of {len(responses):,} episodes in {folder}, whose responses have "
        f"{sum(responses) / len(responses):,.0f} tokens on average."
    )
    return StepLengths(groups, config.trainer.prompts_per_step, origin)


def of_dataset(config: RunConfig, train: Dataset, longest_row: int) -> StepLengths:
    indices = range(0, len(train), max(1, len(train) // SAMPLED_GROUPS))
    if isinstance(config, Config):
        rows = [Group(len(train.prompt(index).ids), ()) for index in indices]
    else:
        rows = [of_row(train.chat(index).size()) for index in indices]
    return assumed_lengths(config, longest_row, rows)


def of_local_data(catalog: Catalog, config: RunConfig, longest_row: int) -> StepLengths:
    """A CPU's memory follows the real rows more than their limit. Without data at hand, lengths are assumed."""
    if not all(source.startswith("builtin:") or Path(source).exists() for source in config.data.train):
        return assumed_lengths(config, longest_row)
    source, kind = (
        catalog.source(config.model.path),
        PairDataset if isinstance(config, PairConfig) else Dataset,
    )
    try:
        with source.tokenizer_folder() as folder:
            encoder = Encoder(folder, config.data, architecture_of(source.folder)[1])
        train = kind(config.data.train, "train", encoder, whole_chats=isinstance(config, SftConfig))
    except UserError:  # `--dry-run` says what is wrong with them
        return assumed_lengths(config, longest_row)
    lengths = of_dataset(config, train, longest_row)
    lengths.longest_row = train.longest_pair if isinstance(train, PairDataset) else train.longest
    return lengths
