"""Captured tensors do not outlive their run."""

import pytest

from kopt.errors import UsageError
from kopt.search.workdir import why_unwritable, work_folder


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
