"""Captured tensors do not outlive their run."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from worker_jobs import python

from kopt.agents.files import why_unwritable
from kopt.errors import UsageError
from kopt.pipeline.session.workdir import work_folder


def test_tensors_are_deleted_after_ctrl_c(tmp_path):
    with pytest.raises(KeyboardInterrupt), work_folder(str(tmp_path / "work")) as (folder, tensors):
        (tensors / "x").touch()
        raise KeyboardInterrupt
    assert [path.name for path in folder.iterdir()] == [".gitignore"]


def test_a_run_clears_a_killed_runs_tensors_and_spares_a_live_ones(tmp_path):
    with work_folder(str(tmp_path)) as (_, live):
        abandoned = live.with_name(live.name + "-killed")
        abandoned.mkdir()
        with work_folder(str(tmp_path)):
            assert live.exists() and not abandoned.exists()


def test_a_killed_run_s_temporary_folder_goes_with_the_next_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    python(
        "import os, kopt.pipeline.session.workdir as w\nwith w.work_folder(None): os.kill(os.getpid(), 9)"
    ).communicate()
    assert list(tmp_path.glob("*/captured*"))
    with work_folder(None) as (folder, _):
        assert list(tmp_path.iterdir()) == [folder]


def test_runs_that_start_together_keep_their_tensors(tmp_path):
    def run(_):
        with work_folder(str(tmp_path)) as (_, tensors):
            (tensors / "x").write_text("kept")
            return (tensors / "x").read_text()

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(run, range(200))) == {"kept"}
    assert not list(tmp_path.iterdir())


def test_without_a_path_nothing_is_left():
    with work_folder(None) as (folder, tensors):
        assert tensors.parent == folder
    assert not folder.exists()


@pytest.mark.parametrize("path", ["file", "file/work"])
def test_a_file_in_the_way_is_one_clear_error(tmp_path, path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Choose another with --work-dir"), work_folder(str(tmp_path / path)):
        pass
    assert why_unwritable(tmp_path / path) == "Not a directory"


def test_a_folder_that_could_be_made_is_writable_and_is_not_made(tmp_path):
    assert why_unwritable(tmp_path / "a/b") is None and not list(tmp_path.iterdir())
