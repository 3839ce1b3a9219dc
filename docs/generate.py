"""Rewrites the tables that come from the code: everything in a page below its marker."""

import json
from pathlib import Path

from pydantic import BaseModel

from archspan.config.preferences import DpoLossConfig, RewardModelLossConfig
from archspan.config.schema import Config
from archspan.verl import keys, metrics

HERE = Path(__file__).parent
MARKER = "<!-- The rest is written by docs/generate.py. -->\n"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(' '.join(str(cell).split()) for cell in line)} |\n" for line in lines)


def settings(kind, prefix):
    for name, field in kind.model_fields.items():
        is_section = isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
        if is_section and not field.description:
            yield from settings(field.annotation, f"{prefix}{name}.")
        else:
            default = (
                "required" if field.is_required() else "" if is_section else f"`{json.dumps(field.default)}`"
            )
            yield f"`{prefix}{name}`", default, field.description


def config_reference():
    sections = {name: field.annotation for name, field in Config.model_fields.items() if name != "parallel"}
    sections |= {"dpo": DpoLossConfig, "reward_model": RewardModelLossConfig}
    return "".join(
        f"\n## {name}\n\n{table(['Key', 'Default', 'Meaning'], settings(kind, f'{name}.'))}"
        for name, kind in sections.items()
    )


def verl_keys():
    def translated(row):
        default = "" if row.default is None else f"`{row.default}`"
        return f"`{row.pattern}`", default, f"`{row.native}`" if isinstance(row, keys.Same) else row.meaning

    refused = (
        (f"`{row.pattern}`", ", ".join(f"`{value}`" for value in row.allowed), row.reason)
        for row in keys.REFUSED
    )
    kept = ((f"`{row.pattern}`", row.ours) for row in keys.KEPT)
    return (
        f"\n### Translated\n\n{table(['Key', 'Default', 'Becomes'], map(translated, keys.TRANSLATED))}"
        f"\n### Refused, but for some values\n\n{table(['Key', 'Accepted', 'Why'], refused)}"
        f"\n### Not applied, with a note at start-up\n\n{table(['Key', 'Here'], kept)}"
        "\n### No effect\n\n" + "".join(f"- `{row.pattern}`\n" for row in keys.HINTS)
    )


def verl_metrics():
    rows = ((f"`{theirs}`", f"`{ours}`") for theirs, ours in metrics.NAMES.items())
    return f"\n{table(['Metric', 'Is our'], rows)}"


def pages():
    tails = {
        HERE / "config.md": config_reference(),
        HERE / "from-verl.md": verl_keys(),
        HERE / "metrics.md": verl_metrics(),
    }
    return {path: path.read_text().partition(MARKER)[0] + MARKER + tail for path, tail in tails.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
