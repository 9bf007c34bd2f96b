import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from kopt.agents.memory import tracker
from kopt.agents.memory.tracker import Counts, Outcome, Strategy, default_path, read_tracker, record
from kopt.errors import KoptError, ResourceError

TESTS = Path(__file__).parents[2]
VERSION_1 = TESTS / "fixtures" / "memory-v1.json"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "memory.json"


def outcomes(successes, attempts, direction="tiles"):
    return [Outcome(f"{direction} {i}", "matmul", direction, i < successes) for i in range(attempts)]


def test_format_1_always_opens_and_knows_the_ids_that_it_has_seen(path):
    shutil.copy(VERSION_1, path)
    record(path, [Outcome("abc", "matmul", "split k", True)])
    counts = read_tracker(path)
    assert counts.strategies("matmul") == [
        Strategy("fuse the epilogue", 4, 5, False),
        Strategy("split k", 0, 3, True),
    ]
    assert msgspec.json.decode(msgspec.json.encode(counts), type=Counts) == counts


def test_a_missing_file_is_empty_and_reading_makes_nothing(tmp_path):
    assert read_tracker(tmp_path / "kopt" / "memory.json") == Counts()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("successes", "attempts", "avoid"), [(0, 2, False), (0, 3, True), (1, 3, False), (1, 4, True), (3, 10, False)]
)
def test_a_direction_is_avoided_under_30_percent_after_three_attempts(path, successes, attempts, avoid):
    record(path, outcomes(successes, attempts))
    assert read_tracker(path).strategies("matmul") == [Strategy("tiles", successes, attempts, avoid)]


def test_an_outcome_counts_once_and_spellings_count_together(path):
    given = [Outcome("1", "matmul", "Split-K", True), Outcome("2", "matmul", "split_k", False)]
    record(path, given[:1] * 2)
    record(path, given)
    assert read_tracker(path).strategies("matmul") == [Strategy("split k", 1, 2, False)]


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        (b"", "Delete it"),
        (b'{"format": "\xff"}', "Delete it"),
        (b"[]", "Delete it"),
        (b'{"format": 1}', "Delete it"),
        (VERSION_1.read_bytes()[:-20], "Delete it"),
        (VERSION_1.read_bytes().replace(b'"successes": 4', b'"successes": 6'), "Delete it"),
        (VERSION_1.read_bytes().replace(b'"attempts": 3', b'"attempts": 0'), "Delete it"),
        (b'{"format": 2, "strategies": {}}', "format 2.*Upgrade kopt"),
    ],
)
def test_a_damaged_or_newer_file_is_an_error_and_stays_as_it_is(path, content, remedy):
    path.write_bytes(content)
    with pytest.raises(KoptError, match=remedy):
        read_tracker(path)
    with pytest.raises(KoptError, match=remedy):
        record(path, outcomes(1, 1))
    assert path.read_bytes() == content


def test_unknown_fields_are_kept(path):
    document = json.loads(VERSION_1.read_text()) | {"later": [1]}
    document["strategies"][0]["best"] = 1.5
    path.write_text(json.dumps(document))
    record(path, outcomes(1, 1, "split k"))
    after = json.loads(path.read_text())
    assert after["later"] == [1]
    assert after["strategies"][-1] == document["strategies"][0] | {"successes": 1, "attempts": 4}


def test_the_file_is_bounded_and_loses_what_was_tried_longest_ago(path, monkeypatch):
    monkeypatch.setattr(tracker, "MAX_STRATEGIES", 2)
    monkeypatch.setattr(tracker, "MAX_SEEN", 3)
    for i, direction in enumerate(["a", "b", "a", "c" * 500]):
        record(path, [Outcome(str(i), "matmul", direction, True)])
    assert [tally.direction for tally in read_tracker(path).tallies] == ["a", "c" * 120]
    assert len(json.loads(path.read_text())["seen"]) == 3


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    record(path, outcomes(1, 1))
    before = path.read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ResourceError, match="No space left"):
        record(path, outcomes(1, 2))
    assert path.read_bytes() == before and not list(path.parent.glob("*.tmp"))


def test_concurrent_builds_lose_no_outcome(path):
    script = """
import sys
from kopt.agents.memory.tracker import Outcome, record
for i in range(25):
    record(sys.argv[1], [Outcome(f"{who} {i}", "matmul", "tiles", who == "all") for who in (sys.argv[2], "all")])
"""
    builds = [subprocess.Popen([sys.executable, "-c", script, path, name], cwd=TESTS.parent) for name in "abcd"]
    assert [build.wait() for build in builds] == [0] * 4
    assert read_tracker(path).strategies("matmul") == [Strategy("tiles", 25, 125, True)]


def test_the_default_path_follows_xdg_and_then_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache")
    assert default_path() == Path("/cache/kopt/memory.json")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert default_path() == Path("/home/someone/.cache/kopt/memory.json")
