import ast
from unittest import mock

import pytest

from kopt.bundle.allowlist import check_source
from kopt.bundle.parsing import parsed

SOURCE = "def run(x):\n    return x + 1\n"
RACE = SystemError("AST constructor recursion depth mismatch (before=81, after=77)")


def test_a_source_is_parsed_again_after_a_race_in_the_interpreter():
    with mock.patch("ast.parse", side_effect=[RACE, RACE, ast.parse(SOURCE)]) as parse:
        check_source(SOURCE)
    assert parse.call_count == 3


def test_an_error_that_lasts_is_raised():
    with mock.patch("ast.parse", side_effect=RACE), pytest.raises(SystemError):
        parsed(SOURCE)
