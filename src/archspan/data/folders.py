"""Which files a folder or a glob stands for."""

import glob
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from archspan.data.formats import is_readable
from archspan.data.text import uncompressed_name
from archspan.errors import UserError, some, suggest

SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
HUB_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}.*")
NOT_ROWS = ("config.json", "dataset_info.json", "dataset_infos.json")
# These hold rows, so that to pass over them would lose data. Reading one gives the error.
OTHER_TABLES = (".xlsx", ".xls", ".ods", ".feather", ".jsonl.zip", ".json.zip", ".csv.zip", ".parquet.gzip")


@dataclass(frozen=True)
class DataFile:
    path: Path
    saved_in: Path | None = None  # the `save_to_disk` folder that it is a shard of

    @property
    def origin(self) -> Path:
        """What its rows are named after, and their relative paths start beside."""
        return self.saved_in or uncompressed_name(self.path)


def glob_files(pattern: str, default_split: str) -> list[DataFile]:
    matches = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 - it may be absolute
    files: dict[Path, DataFile] = {}
    saved = [match for match in matches if _is_saved(match)]
    for match in matches:
        if not any(folder in match.parents for folder in saved):
            for file in _walk(match, default_split):
                files.setdefault(file.path, file)  # `**` matches a folder and also its files
    return list(files.values())


def folder_files(folder: Path, config: str | None, split: str | None, default_split: str) -> list[DataFile]:
    if _is_saved(folder):
        return _saved_files(folder, split, default_split)
    if config or _card_has_configs(folder):
        by_split = _files_in_card(folder, config)
        return [file for name in _choose(folder, by_split, split, default_split) for file in by_split[name]]

    files = list(_walk(folder, split or default_split))
    if not files:
        raise UserError(f"{folder} has no data files.")
    splits = {file: _split_in_name(file.origin.relative_to(folder)) for file in files}
    named = {name for name in splits.values() if name}
    unnamed = [file.origin.name for file, name in splits.items() if not name]
    if not named and split in (None, "train"):
        return files
    if unnamed and not split:
        is_for_training = default_split == "train" or "train" in named
        if is_for_training and (held_out := named & {"validation", "test"}):
            raise UserError(
                f"{folder} has files named for {some(sorted(held_out))} beside others that are named for no split "
                f"({some(unnamed)}). Write {folder}/* for all files, or name the files or a split, as in "
                f"{folder}:{min(named)}."
            )
        return files
    chosen = _choose(folder, named, split, default_split)
    return [file for name in chosen for file in files if splits[file] == name]


def _walk(path: Path, split: str) -> Iterator[DataFile]:
    if _is_saved(path):
        yield from _saved_files(path, None, split)
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if not child.name.startswith((".", "__", "~$")):  # hidden files, and Excel's locks
                yield from _walk(child, split)
    elif path.name not in NOT_ROWS and (is_readable(path) or path.name.lower().endswith(OTHER_TABLES)):
        yield DataFile(path)


def _split_in_name(relative: Path) -> str | None:
    """By the hub's conventions: a folder's name counts before the file's."""
    if shard := HUB_SHARD.fullmatch(relative.as_posix()):
        return shard[1]
    for name in relative.parts:
        for word in re.split(r"[-._ 0-9]+", name.lower()):
            if word in SPLIT_OF_WORD:
                return SPLIT_OF_WORD[word]
    return None


def _choose(folder: Path, splits: Collection[str], split: str | None, default_split: str) -> list[str]:
    """The splits to read. Several can be joined by `+`."""
    if not split and default_split == "test" and "test" not in splits:
        split = next((name for name in splits if SPLIT_OF_WORD.get(name) == "validation"), None)
    chosen = []
    for name in (split or default_split).split("+"):
        found = name if name in splits else SPLIT_OF_WORD.get(name, name)
        if found not in splits:
            known = suggest(name, sorted(splits)) if splits else "Its files are named for none."
            raise UserError(f"{folder} has no split {name!r}. {known} Choose one as {folder}:SPLIT.")
        chosen.append(found)
    return chosen


def _is_saved(path: Path) -> bool:
    """Whether `save_to_disk` wrote it, for a Dataset or a DatasetDict."""
    if not path.is_dir():
        return False
    is_dataset = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return is_dataset or (path / "dataset_dict.json").is_file()


def _saved_files(folder: Path, split: str | None, default_split: str) -> list[DataFile]:
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            parts = [folder / name for name in _choose(folder, splits, split, default_split)]
        elif split in (None, "train"):
            parts = [folder]
        else:
            raise UserError(f"{folder} is one data set, with no splits. Leave out :{split}.")
        # Only the listed shards: `map` and `filter` leave their caches in the same folder.
        files = []
        for part in parts:
            shards = json.loads((part / "state.json").read_bytes())["_data_files"]
            files += [DataFile(part / shard["filename"], folder) for shard in shards]
        return files
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is not as save_to_disk wrote it: {error!r}") from None


def _card_has_configs(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes()) is not None


def _files_in_card(folder: Path, config: str | None) -> dict[str, list[DataFile]]:
    """A copy of a hub data set lists each config's files, by split, in its README."""
    import datasets

    try:
        by_split = datasets.load_dataset_builder(str(folder), config).config.data_files
    except Exception as error:  # datasets raises many kinds
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"The configs in {folder / 'README.md'} did not load: {reason}") from None
    return {str(split): [DataFile(Path(path)) for path in paths] for split, paths in by_split.items()}
