"""Rules tile for the build's GPU, and a persistent grid is sized by the GPU that runs it."""

import pytest
import torch
import torch.nn.functional as F
from msgspec import structs
from proposals import environment

from benchmarks.rehearsal import pretend
from kopt.gates.static import compiled_kernels
from kopt.graph.convert import allocate
from kopt.graph.cross_compile import cross_compile
from kopt.graph.regions import extract
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import trace_function
from kopt.rules import propose

HALF, FLOAT = torch.float16, torch.float32


def linear(x, w):
    return F.gelu(F.linear(x, w))


def conv(x, w):
    return F.conv2d(x, w, padding=1).relu()


def attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def proposed(rule, fn, dtype, shapes, count):
    graph = trace_function(
        fn, [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes], int(fn is not attention)
    )
    found = propose(graph, environment("sm_90", multiprocessors=count))
    proposal = next(x for x in found if x.rule == rule)
    return proposal.source, extract(graph, proposal.site)


@pytest.mark.parametrize(
    ("rule", "fn", "dtype", "shapes"),
    [
        ("fused_matmul", linear, HALF, [(1024, 512), (1024, 512)]),
        ("thin_matmul", linear, HALF, [(4, 2048), (2048, 2048)]),
        ("split_matmul", linear, FLOAT, [(512, 8192), (512, 8192)]),
        ("flash_attention", attention, HALF, [(1, 8, 1024, 64)] * 3),
        ("gemm_conv", conv, FLOAT, [(32, 8, 48, 48), (64, 8, 7, 7)]),
    ],
)
def test_a_rule_tiles_for_the_builds_count_and_for_132_if_it_is_unknown(rule, fn, dtype, shapes):
    unknown, whole, part = (
        LoadedReplacement(proposed(rule, fn, dtype, shapes, count)[0]).configs for count in (0, 132, 16)
    )
    assert unknown == whole != part


@pytest.fixture
def persistent(monkeypatch):
    """A replacement that was built for 132 multiprocessors, its region, and the grids of its launches."""
    source, region = proposed("fused_matmul", linear, HALF, [(4096, 512), (2048, 512)], 132)
    grids = []
    for way in ("kernels.launch_now", "kernels.record", "cross_compile.compile_for"):
        monkeypatch.setattr(
            f"kopt.graph.{way}", lambda call, *_, **__: grids.append((call.grid[0], call.arguments["PROGRAMS"]))
        )
    return LoadedReplacement(source, next(x for x in LoadedReplacement(source).configs if x["STAY"])), region, grids


def test_a_persistent_grid_is_sized_by_the_gpu_of_the_tensors(persistent):
    replacement, region, grids = persistent
    types = [[structs.replace(region.tensor(i), device="cuda") for i in x] for x in (region.inputs, region.outputs)]
    with pretend.h100():
        torch.cuda.get_device_properties().multi_processor_count = 78
        with pretend.fake_mode():
            x, w = map(allocate, types[0])
            replacement.run([x], replacement.prepare([w]))
        cross_compile(replacement, [x], [w])
        replacement.trace(*types, weights=(types[0][1],))
    assert grids == [(78, 78)] * 3


def test_stand_ins_take_the_builds_count_or_else_132(persistent):
    replacement, region, grids = persistent
    for count in (114, 0):
        compiled_kernels(replacement, region, environment("sm_90", multiprocessors=count))
    assert grids == [(114, 114), (132, 132)]
