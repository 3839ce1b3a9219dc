import gc
import os
from pathlib import Path

import hypothesis
import pytest

from archspan.quiet import silence_libraries

silence_libraries()
# So that ranks can import the tests' functions.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries and the tests stay to the end, so the garbage collector need never walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Starting ranks is slow, so the tests on one layout run together, in one process."""

    def key(item):
        layout = getattr(item, "callspec", None) and item.callspec.params.get("layout")
        return (layout.ranks, str(layout)) if layout else (1, "")

    items.sort(key=key)
    for item in items:
        if (ranks := key(item)[0]) > 1:
            item.add_marker(pytest.mark.xdist_group("pair" if ranks == 2 else "more"))
            if ranks > 2:  # a second set of ranks takes minutes to start on 2 cores, and 5 GiB
                item.add_marker(pytest.mark.slow)
        elif "session" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("back end"))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Gives a tiny model's folder by its name. Do not change what is in it."""
    from support import TinyModels

    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def _rank_pool():
    from support import RankPool

    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture
def shared_ranks(_rank_pool):
    """Runs in this process get real Ray ranks that are already started."""
    with _rank_pool.lending():
        yield _rank_pool


@pytest.fixture
def job(tmp_path, model):
    from manual import requiring_listed_metrics
    from support import Job

    with requiring_listed_metrics():
        yield Job(tmp_path, model)
