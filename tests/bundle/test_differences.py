"""The line that says why a call misses."""

import pytest

from kopt.bundle.differences import difference
from kopt.bundle.schema import Argument, Bound, TensorType

BOUNDS = Bound("batch", 1, 8), Bound("length", 4, 512)


def tensor(path, rows, length, dtype="int64", device="cpu", stride=None, inner=False):
    return Argument(path, TensorType((rows, length), stride or (length, 1), dtype, device), inner=inner)


def call(rows=2, length=9, **changed):
    arguments = {name: tensor(name, rows, length) for name in ("attention_mask", "input_ids")}
    arguments |= {"mode": Argument("mode", value="str:00"), "keep": Argument("keep", value="1")}
    return [argument for argument in (arguments | changed).values() if argument]


PROMPT = call("batch", "length"), BOUNDS
DECODE = [*call("batch", 1), tensor("cache.keys", "batch", 64, inner=True)], BOUNDS[:1]


@pytest.mark.parametrize(
    ("given", "line"),
    [
        (call(length=700), "input_ids: length 700 is over the bundle's 512"),
        (call(length=2), "input_ids: length 2 is under the bundle's 4"),
        ([*call(9, 1), tensor("cache.keys", 9, 64, inner=True)], "input_ids: batch 9 is over the bundle's 8"),
        (call(input_ids=tensor("input_ids", 2, 9, "int32")), "input_ids: dtype int32 is not the bundle's int64"),
        (call(input_ids=tensor("input_ids", 2, 9, device="cuda")), "input_ids: device cuda is not the bundle's cpu"),
        (call(input_ids=tensor("input_ids", 2, 8)), "input_ids: shape [2, 8] is not the bundle's [batch, length]"),
        (
            call(input_ids=tensor("input_ids", 2, 9, stride=(1, 2))),
            "input_ids: strides [1, 2] are not the bundle's [length, 1]",
        ),
        (call(attention_mask=None), "attention_mask: it is missing, and the bundle's calls have it"),
        (call(extra=Argument("0", value="None")), "argument 0: the bundle's calls do not have it"),
        (call(keep=Argument("keep", value="None")), "keep: it is None, and the bundle's is 1"),
        (call(mode=Argument("mode", value="str:11")), "mode: its text is not the build's"),
    ],
)
def test_it_names_what_keeps_the_call_from_the_nearest_covered_one(given, line):
    assert difference([DECODE, PROMPT], given, ["input_ids"]) == line
