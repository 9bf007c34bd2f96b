import pytest

from kopt.pipeline.sources import defines_kernel, size_config


@pytest.mark.parametrize(
    ("source", "config"),
    [
        ("def run(x, size_n=4, *, size_m=2): ...", {"size_n": 9, "size_m": 3}),
        ("def run(x, *, size_m=2):\n    size_n = len(x)", {"size_m": 3}),
        ("def helper(size_n): ...\ndef run(x, **config): ...  # size_m", {}),
        ("def run(x, size_n", {}),
    ],
)
def test_only_the_sizes_that_run_names_go_into_a_config(source, config):
    assert size_config(source, {"n": 9, "m": 3}) == config


def test_a_kernel_is_found_however_its_decorator_is_spelt():
    assert defines_kernel("from triton import jit\n@jit\ndef kernel(x): ...")
    assert not defines_kernel('"""Needs no @triton.jit."""\ndef run(x): ...')
