"""What one node has just made is found by another, whose NFS client remembers that it was missing."""

import errno
import os
from pathlib import Path

import pytest

from archspan import files
from archspan.checkpoint import reports
from archspan.errors import RunError
from archspan.workers.hardware import Probe


@pytest.fixture
def stale(monkeypatch):
    """Each path in it, and all below, seems missing until its folder has been listed that many times."""
    stale, real_stat, real_scandir = {}, os.stat, os.scandir

    def look_up(path):
        if not isinstance(path, int) and any(stale.get(part) for part in (Path(path), *Path(path).parents)):
            raise FileNotFoundError(errno.ENOENT, "stale", str(path))

    def stat(path, **options):
        look_up(path)
        return real_stat(path, **options)

    def scandir(folder="."):
        look_up(folder)
        for path, listings in stale.items():
            if listings and str(path.parent) == str(folder):
                stale[path] -= 1
        return real_scandir(folder)

    monkeypatch.setattr(os, "stat", stat)
    monkeypatch.setattr(os, "scandir", scandir)
    return stale


def test_a_rank_sees_a_new_run_folder_and_gives_up_on_a_missing_one(stale, tmp_path, monkeypatch):
    path = tmp_path / "run/run.json"
    path.parent.mkdir()
    path.touch()
    stale |= {path.parent: 1, path: 2}
    assert Probe().sees(path)
    monkeypatch.setattr(files, "VISIBLE_S", 0)
    assert not Probe().sees(tmp_path / "other/run.json")


def test_a_writer_joins_a_draft_and_its_failure_is_seen(stale, tmp_path):
    draft = tmp_path / "draft"
    folder = draft / reports.FOLDER
    folder.mkdir(parents=True)
    stale |= {draft: 1, folder: 1}
    reports.start_writer(draft, "actor", lambda: 1 / 0).join()
    stale |= {folder: 1}
    assert reports.unfinished(draft, ["actor"]) == []
    stale |= {folder / "actor.failed": 2}
    with pytest.raises(RunError, match="division by zero"):
        reports.merge(draft, ["actor"])
