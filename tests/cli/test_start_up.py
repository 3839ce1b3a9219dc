"""What a command loads before it works."""

import subprocess
import sys

import pytest

LOADS_A_MODEL = """
import gc, sys
from archspan.preload import preload_libraries

preload_libraries()
frozen = gc.get_freeze_count()
from archspan.bridge import AutoBridge

AutoBridge.from_pretrained(sys.argv[1]).megatron_config()
preload_libraries()
assert gc.isenabled() and 100_000 < gc.get_freeze_count() <= frozen
assert "fla" not in sys.modules
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
"""


@pytest.mark.slow
def test_only_the_libraries_are_frozen_and_fla_waits_for_its_first_use(model):
    subprocess.run([sys.executable, "-c", LOADS_A_MODEL, model("llama")], check=True)
