import math

import pytest
from bundles import sample_bundle
from msgspec.structs import replace

from kopt.bundle.schema import Argument, Bound, TensorType
from kopt.bundle.sizes import evaluate, samples, sizes_of, times, within
from kopt.bundle.writer import write_bundle
from kopt.errors import BundleError

BOUNDS = (Bound("batch", 1, 64), Bound("length", 16, 512))


def tensor(shape, stride, path="0"):
    return Argument(path, TensorType(shape, stride, "float32", "cpu"))


def test_a_product_of_expressions_has_their_product_as_its_value():
    assert times("2*a+1", times("b", 3)) == "6*a*b+3*b"
    assert evaluate(times("2*a+-1", "a*b"), {"a": 5, "b": 7}) == 9 * 35
    assert times(4, 3) == 12


def test_a_pattern_admits_only_calls_with_its_equalities_and_strides():
    pattern = [tensor(("batch", "length"), ("length", 1)), tensor(("batch",), (1,), "mask")]

    def sizes(shape, stride, rows):
        return sizes_of(pattern, [tensor(shape, stride), tensor((rows,), (int(rows > 1),), "mask")])

    assert sizes((3, 20), (20, 1), 3) == {"batch": 3, "length": 20}
    assert sizes((1, 20), (0, 1), 1) == {"batch": 1, "length": 20}
    assert [sizes((3, 20), (1, 3), 3), sizes((3, 20), (40, 1), 3), sizes((3, 20), (20, 1), 4)] == [None] * 3


@pytest.mark.parametrize(
    "bounds", [BOUNDS, (Bound("n", 1, 1),), (Bound("n", 2, 2), Bound("m", 1, 3)), (Bound("n", 8, 9),)]
)
def test_samples_hold_every_corner_and_stay_within_the_bounds(bounds):
    example = {bound.name: bound.min for bound in bounds}
    found = samples(bounds, example)
    assert found[0] == example and all(within(bounds, sizes) for sizes in found)
    assert {bound.name: bound.max for bound in bounds} in found
    assert len({tuple(sizes.values()) for sizes in found}) == len(found)


def test_samples_hold_odd_and_round_sizes_with_a_batch_of_one_too():
    found = [tuple(sizes.values()) for sizes in samples(BOUNDS, {"batch": 8, "length": 128})]
    assert {(63, 511), (1, 511), (3, 17), (48, 496), (1, 496), (64, 16), (2, 512)} <= set(found)
    assert found[1:] == sorted(found[1:], key=lambda point: -math.prod(point))


@pytest.mark.parametrize(
    ("shape", "stride", "bounds"),
    [
        (("n",), (1,), ()),
        (("n",), ("m",), (Bound("n", 1, 2),)),
        (("2*n",), (1,), (Bound("n", 1, 2),)),
        (("n",), (1,), (Bound("n", 3, 2),)),
        (("n",), (), (Bound("n", 1, 2),)),
        (("n", "__import__('os')"), (1, 1), (Bound("n", 1, 2),)),
        (("n", "n**n"), (1, 1), (Bound("n", 1, 2),)),
    ],
)
def test_a_call_whose_sizes_and_bounds_disagree_is_refused(tmp_path, shape, stride, bounds):
    bundle = sample_bundle()
    call = replace(bundle.stitch.calls[0], arguments=(tensor(shape, stride),), bounds=bounds)
    with pytest.raises(BundleError, match=r"size is malformed|do not agree"):
        write_bundle(replace(bundle, stitch=replace(bundle.stitch, calls=(call,))), tmp_path / "model.kopt")
