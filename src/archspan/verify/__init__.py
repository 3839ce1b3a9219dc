"""Proves a model and a layout against transformers."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from archspan.bridge import AutoBridge
from archspan.bridge.architecture import Architecture
from archspan.bridge.layout import megatron_settings
from archspan.bridge.source import Source
from archspan.config.layout import Layout
from archspan.config.schema import ClusterConfig
from archspan.errors import UserError
from archspan.files import import_file
from archspan.ops import forms
from archspan.verify.miniature import write_miniature
from archspan.verify.result import Check
from archspan.workers.executor import Ranks
from archspan.workers.launcher import Launcher

if TYPE_CHECKING:
    from archspan.verify.comparison import Comparison

TIMEOUT_S = 3600


def verify_model(
    model: str, layout: Layout, shrink: bool = False, families: Sequence[Path] = ()
) -> list[Check]:
    families = [path.expanduser().absolute() for path in families]
    for path in families:
        import_file(path)
    source = Source(model, weights=not shrink)
    if source.checkpoint and not shrink:
        raise UserError(
            f"{model} is a checkpoint, which transformers cannot load. `archspan export` it first."
        )
    if source.adapter_folder and not shrink:
        raise UserError(f"{model} holds a PEFT adapter. Verify its base model, in a folder without one.")
    architecture = Architecture(source.folder)
    megatron_settings(architecture.blueprint, layout, torch.float32)  # the real shapes must fit the layout
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_miniature(architecture, layout, Path(scratch)) if shrink else source.folder
        AutoBridge.from_pretrained(folder)
        with Launcher(ClusterConfig(), TIMEOUT_S, layout.ranks) as launcher:
            ranks = Ranks(launcher.start(layout), _comparison, folder, layout, families)
            checks = ranks.call(lambda comparison: comparison.run())[0]
            for lines in ranks.call(lambda comparison: comparison.new_failures()):
                forms.warn(lines)
            return checks


def _comparison(folder: Path, layout: Layout, families: Sequence[Path]) -> "Comparison":
    from archspan.verify.comparison import Comparison  # it imports Megatron, which only the ranks need

    for path in families:
        import_file(path)
    return Comparison(folder, layout)
