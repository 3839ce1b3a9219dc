"""What makes transformers, with its own defaults, render prompts and end turns as a run did."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from archspan.bridge.folder import read_config, read_json, update_config, write_json

TEMPLATE_FILE, LEGACY_TEMPLATE_FILE = "chat_template.jinja", "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"
CONFIGS_WITH_A_TEMPLATE = ("tokenizer_config.json", "processor_config.json")


@dataclass(frozen=True)
class ChatDefaults:
    template: str | dict[str, str] | None  # several are by name
    template_kwargs: dict[str, Any]
    stop_ids: frozenset[int]
    pad_id: int | None = None  # of a classifier, which scores the last token that is not this one

    def write(self, folder: Path) -> None:
        """Into a folder that already has the model's config and tokenizer files."""
        if self.template:
            remove_templates(folder)
            named = self.template if isinstance(self.template, dict) else {"default": self.template}
            for name, template in named.items():
                path = folder / NAMED_TEMPLATES / f"{Path(name).name}.jinja"
                if name == "default":
                    path = folder / TEMPLATE_FILE
                path.parent.mkdir(exist_ok=True)
                path.write_text(self._preamble() + template, encoding="utf-8")
        if self.stop_ids:
            self._write_stop_ids(folder)
        if self.pad_id is not None:
            update_config(folder, pad_token_id=self.pad_id)

    def _preamble(self) -> str:
        """Jinja that makes `template_kwargs` the template's defaults. A caller's own values still win."""
        values = json.loads(json.dumps(self.template_kwargs, default=str))  # their reprs are Jinja literals
        return "".join(
            f"{{% set {name} = {name} if {name} is defined and {name} is not none else {value!r} %}}\n"
            for name, value in values.items()
            if name.isidentifier()
        )

    def _write_stop_ids(self, folder: Path) -> None:
        path = folder / "generation_config.json"
        if path.exists():
            values = read_json(path)
        else:
            values = transformers.GenerationConfig.from_model_config(read_config(folder)).to_diff_dict()
        ends = values.get("eos_token_id")
        listed = ends if isinstance(ends, list) else [ends]
        if set(listed) != self.stop_ids:
            kept = [token for token in listed if token in self.stop_ids]  # transformers pads with the first
            values["eos_token_id"] = kept + sorted(self.stop_ids.difference(kept))
            values.pop("_from_model_config", None)  # which would let config.json's ids replace these
            write_json(path, values)


def has_template(folder: Path) -> bool:
    configs = (read_json(folder / name) for name in CONFIGS_WITH_A_TEMPLATE if (folder / name).exists())
    in_file = (folder / TEMPLATE_FILE).exists() or (folder / LEGACY_TEMPLATE_FILE).exists()
    return in_file or any(config.get("chat_template") for config in configs)


def remove_templates(folder: Path) -> None:
    """From every place in which a tokenizer or a processor looks. The two prefer different ones."""
    for name in (TEMPLATE_FILE, LEGACY_TEMPLATE_FILE):
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / NAMED_TEMPLATES, ignore_errors=True)
    for path in (folder / name for name in CONFIGS_WITH_A_TEMPLATE):
        if path.exists() and (config := read_json(path)).pop("chat_template", None):
            write_json(path, config)
