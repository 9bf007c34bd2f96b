import random

import fuzz_targets
import pytest


@pytest.mark.parametrize("name", ["bundle", "members", "values", "ncu", "batch"])
def test_a_parser_meets_damaged_input_with_a_result_or_its_own_error(name):
    rng, seeds = random.Random(0), fuzz_targets.seeds(name)
    assert seeds
    for data in map(bytearray, rng.choices(seeds, k=60)):
        data[rng.randrange(len(data))] = rng.randrange(256)
        getattr(fuzz_targets, name)(bytes(data))
