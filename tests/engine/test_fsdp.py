"""The FSDP engine needs nothing of Megatron's."""

import subprocess
import sys

from support import assert_same_tensors

WITHOUT_MEGATRON = """
import sys
from pathlib import Path

sys.modules["megatron"] = None

import archspan
from archspan.bridge.base import Bridge
from archspan.bridge.convert import to_hugging_face

config, run, exported = map(Path, sys.argv[1:])
for steps in (1, 2):
    archspan.train(config, f"trainer.output_dir={run}", "engine.backend=fsdp", f"trainer.steps={steps}")
to_hugging_face(Bridge.from_pretrained(run / "checkpoints/step_000002"), exported)
assert not [name for name in sys.modules if name.startswith(("archspan.megatron", "archspan.engine.megatron"))]
"""


def test_a_run_saves_resumes_and_exports_without_megatron(job):
    run, exported = job.run(), job.folder / "exported"
    command = [sys.executable, "-c", WITHOUT_MEGATRON, job.config, run.path, exported]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Resuming from" in done.stdout
    assert_same_tensors(exported, run.model)
    assert_same_tensors(run.model, job.train("engine.backend=fsdp", "trainer.steps=2", name="unbroken").model)
