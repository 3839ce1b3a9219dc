"""Runs a module or a script on the simulated device."""

import argparse
import runpy
import sys
from pathlib import Path

from simulated import eager_regions, install, ranks

parser = argparse.ArgumentParser(prog="python -m simulated", description=__doc__)
parser.add_argument("--dry", action="store_true", help="give large tensors no memory, and only count")
parser.add_argument("--eager", action="store_true", help="run compiled regions eagerly")
parser.add_argument("target", help="a module's name, or a script's path")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()

install(dry=options.dry)
sys.argv = [options.target, *options.arguments]
with eager_regions(options.eager), ranks.simulated_actors():
    if options.target.endswith(".py"):
        sys.path.insert(0, str(Path(options.target).parent))
        runpy.run_path(options.target, run_name="__main__")
    else:
        runpy.run_module(options.target, run_name="__main__", alter_sys=True)
