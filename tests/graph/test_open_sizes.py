"""Sizes that carry their formulas."""

import itertools
import operator
import random

import msgspec
import pytest

from kopt.graph.ir import Graph, Node, Ref, Tensor
from kopt.graph.open_sizes import Formulas, dimension, formulas_of, opened, varies

BATCH, PAST = dimension("batch", 8), dimension("past", 100)


def expression(rng, depth):
    """A random function of two sizes. It divides only by what is positive."""
    if not depth:
        return rng.choice([lambda a, b: a, lambda a, b: b, lambda a, b, n=rng.randint(-4, 6): n])  # noqa: B008
    op = rng.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
    left, right = expression(rng, depth - 1), expression(rng, depth - 1)
    if op in (operator.floordiv, operator.mod):
        right = rng.choice([lambda a, b: 2, lambda a, b: 3, lambda a, b: a, lambda a, b: 2 * b + 2])
    return lambda a, b: op(left(a, b), right(a, b))


def test_a_size_is_its_upper_bound_and_its_text_is_right_at_every_size():
    for seed in range(300):
        fn = expression(random.Random(seed), 3)
        size = fn(BATCH, PAST)
        assert int(size) == fn(8, 100)
        for batch, past in itertools.product((1, 2, 7), (1, 12, 33)):
            assert eval(f"{size}", {"size_batch": batch, "size_past": past}) == fn(batch, past)


def test_a_formula_that_cancels_is_a_plain_number():
    found = [PAST + 1 - PAST, 16 * BATCH * (PAST + 1) // (BATCH * (PAST + 1)), 8 * PAST % 4]
    assert found == [1, 16, 0] and not varies(found)


def test_sizes_are_equal_only_if_they_always_are():
    assert 2 * (PAST + 1) == PAST + PAST + 2
    assert PAST != 100 and PAST % 4 != 0 and dimension("other", 100) != PAST


@pytest.mark.parametrize(("rows", "kind"), [(lambda n: n + 1, "compute"), (lambda n: min(n, 50), "fixed")])
def test_rules_get_only_the_nodes_whose_formulas_hold_at_every_sample(rows, kind):
    def graph(n):
        x, y = (Tensor((size,), (1,), "float32", "cpu") for size in (n, rows(n)))
        return Graph((Node("input", "data", x), Node("aten.resize.default", "compute", y, (Ref(0),))), (1,))

    formulas = formulas_of(graph(PAST), [({"past": n}, graph(n)) for n in (3, 100)])
    sent = msgspec.json.decode(msgspec.json.encode(formulas), type=Formulas)
    found = opened(graph(3), sent, {"past": 100})
    assert found.nodes[1].kind == kind
    assert kind == "fixed" or found == graph(PAST)
