"""What import-linter's contracts cannot see: cycles through a package's __init__, and what a run really loads."""

import graphlib
import subprocess
import sys

import grimp

TRAIN_WITHOUT = """
import sys
sys.modules.update(megatron=None, ray=None)  # importing either now raises
import archspan
archspan.train(*sys.argv[1:])
"""


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("archspan", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # a CycleError names the modules
    assert order.index("archspan.errors") < order.index("archspan.cli")


def test_fsdp_on_one_rank_trains_and_resumes_without_megatron_or_ray(job):
    job.train("engine.backend=fsdp")
    arguments = job.arguments(["engine.backend=fsdp", "trainer.steps=2"], "run", None)
    resumed = subprocess.run(
        [sys.executable, "-c", TRAIN_WITHOUT, job.config, *arguments], capture_output=True, text=True
    )
    assert resumed.returncode == 0, resumed.stderr
    assert job.run().column("step") == [1, 2]
