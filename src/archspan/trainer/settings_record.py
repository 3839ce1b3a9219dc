"""Which settings trained which steps: `config.yaml` has the latest, and `run.json` has every change."""

import json
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

from pydantic import BaseModel

from archspan.config.load import dump_config, read_sections
from archspan.config.schema import RunConfig
from archspan.errors import some
from archspan.files import write_text
from archspan.trainer import console
from archspan.trainer.run_files import CONFIG
from archspan.trainer.run_folder import RunFolder
from archspan.types import JsonObject, JsonValue


class Stretch(TypedDict):
    """Steps that were trained under one config."""

    from_step: int
    changed: dict[str, JsonObject]
    config: JsonObject


class Change(NamedTuple):
    key: str
    old: JsonValue
    new: JsonValue

    def __str__(self) -> str:
        return f"{self.key} from {json.dumps(self.old)} to {json.dumps(self.new)}"


def record_settings(folder: RunFolder, config: RunConfig, done: int) -> None:
    """`config` trains the steps after `done`."""
    stretches = _stretches(folder, done)
    changes = list(_changes(stretches[-1]["config"], config)) if stretches else []
    if changes or not stretches:
        changed = {change.key: {"from": change.old, "to": change.new} for change in changes}
        stretches.append(Stretch(from_step=done + 1, changed=changed, config=config.model_dump(mode="json")))
    if changes:
        console.note(f"From step {done + 1} on, the run changes {some(changes, 20)}. run.json records that.")
    folder.remember(settings=stretches)
    write_text(folder.path / CONFIG, dump_config(config))


def report_unused_settings(folder: RunFolder, config: RunConfig, done: int) -> None:
    """For a run with no step left to train."""
    console.note(
        f"{folder.path} has already finished its {done} steps. Nothing is trained, and its record stays."
    )
    stretches = _stretches(folder, done)
    if stretches and (changes := list(_changes(stretches[-1]["config"], config))):
        console.note(
            f"No step is trained with these changes: {some(changes, 20)}. Raise trainer.steps to go on with "
            "them, or choose another trainer.output_dir to start again."
        )


def _stretches(folder: RunFolder, done: int) -> list[Stretch]:
    """Those that the first `done` steps belong to."""
    if "settings" in folder.state:
        return [stretch for stretch in folder.state["settings"] if stretch["from_step"] <= done]
    if done and (folder.path / CONFIG).exists():  # the first release kept only this
        return [Stretch(from_step=1, changed={}, config=read_sections(folder.path / CONFIG))]
    return []


def _changes(earlier: JsonObject, section: BaseModel, prefix: str = "") -> Iterator[Change]:
    """A key that an earlier release did not have counts as having had its default."""
    values = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        key, value = prefix + name, getattr(section, name)
        if isinstance(value, BaseModel):
            yield from _changes(earlier.get(name) or {}, value, f"{key}.")
        elif name not in earlier:
            if value != field.get_default(call_default_factory=True):
                yield Change(key, None, values[name])
        elif earlier[name] != values[name] and key != "trainer.output_dir":
            yield Change(key, earlier[name], values[name])
