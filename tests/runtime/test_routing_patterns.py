"""Routing's quick tests of a call's sizes agree with the bundle's own definition of a covered call."""

import enum
import random
import types

import torch

from kopt.bundle.schema import Argument, Bound, TensorType
from kopt.bundle.sizes import covered_sizes
from kopt.runtime.patterns import Patterns
from kopt.runtime.signature import arguments_of, quick_key

Level = enum.IntEnum("Level", "LOW HIGH")


def ranged(most, seed):
    def tensor(path, shape, stride, inner=False):
        return Argument(path, TensorType(shape, stride, "float32", "cpu"), inner=inner)

    arguments = (
        tensor("0", ("batch", "length"), ("length", 1)),
        Argument("cache", value="SimpleNamespace"),
        Argument("cache.layers", value="list of 1", inner=True),
        tensor("cache.layers.0", ("batch", "2*length+1"), ("2*length+1", 1), inner=True),
        Argument("cache.room", size="room", inner=True),
        tensor("more.empty", (0,), (0,)),
        Argument("more.seed", value=repr(seed)),
    )
    return arguments, (Bound("batch", 1, 2), Bound("length", 2, most), Bound("room", 1, 3))


def drawn(chance):
    def often(usual, *others):
        return usual if chance.random() < 0.85 else chance.choice(others)

    batch, length = often(chance.randint(1, 2), 3), often(chance.randint(2, 4), 1, 5)
    x = often(torch.ones(batch, length), torch.ones(batch, 9)[:, :length], torch.ones(length, batch).T, None, 3)
    x = often(x, torch.ones(batch, length).to_sparse())
    keys = torch.ones(often(batch, 1, 2), often(2 * length + 1, 5), dtype=often(torch.float32, torch.int8))
    cache = types.SimpleNamespace(layers=[keys], room=often(chance.randint(1, 3), 0, -1, 4, True, Level.LOW))
    seed = chance.choice([-1, 2**70, 2**70 + 1, 1, True, Level.LOW, Level.HIGH])
    return (x,), dict(
        chance.sample([("cache", cache), ("more", {"seed": seed, "empty": torch.ones(often(0, 1))}), ("extra", 1)], 3)[
            : often(3, 2)
        ]
    )


def test_a_call_goes_to_the_first_pattern_that_covers_it():
    chance, seen = random.Random(0), set()
    patterns = Patterns([ranged(3, -1), ranged(4, -1), ranged(4, 2**70), ranged(4, True), ranged(4, Level.LOW)])
    for _ in range(3000):
        args, kwargs = drawn(chance)
        if chance.random() < 0.9:
            kwargs.pop("extra", None)
        call = arguments_of(args, kwargs)
        wanted = next((i for i, one in enumerate(patterns.all) if covered_sizes(*one, call) is not None), None)
        assert patterns.find(quick_key(args, kwargs, True), args, kwargs) == wanted, call
        seen.add(wanted)
    assert seen == {None, *range(5)}
