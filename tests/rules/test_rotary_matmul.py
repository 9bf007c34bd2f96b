import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from projections import Projection, by_halves, by_neighbours, each_half, each_neighbour, tensors_for
from proposals import H100, Case, assert_gated, environment, proposed_by, scattered

from kopt.graph.convert import tensor_type
from kopt.graph.cross_compile import cross_compile
from kopt.graph.ir import Graph
from kopt.graph.rebuild import to_module
from kopt.graph.trace import trace_function

HALF = torch.float16


def case_of(projection, tensors, where=H100):
    return Case("rotary_matmul", projection, tensors, len(tensors) - 3, where)


def assert_close(case, config=None):
    """The region's outputs, in eager's strides, against the function's in float64."""
    replacement = case.replacement(config)
    results = replacement.run(case.data, replacement.prepare(case.weights))
    eager = to_module(Graph(case.graph.nodes, case.proposal.site.outputs))(*case.tensors)
    exact = {case.graph.base(i): x for i, x in zip(case.graph.outputs, case.exact(), strict=True)}
    assert len(results) == 3
    for number, result, like in zip(case.proposal.site.outputs, results, eager, strict=True):
        assert (result.shape, result.dtype) == (like.shape, like.dtype)
        assert all(n < 2 or a == b for n, a, b in zip(like.shape, result.stride(), like.stride(), strict=True))
        wanted = exact[case.graph.base(number)].reshape(like.shape)
        bound = 3 * 2**-11 * wanted.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(result.double(), wanted, rtol=0, atol=bound, equal_nan=True)


@pytest.mark.parametrize("turn", [by_halves, by_neighbours, each_half, each_neighbour])
@pytest.mark.parametrize("fused", [False, True])
def test_every_spelling_matches_float64_on_odd_shapes_and_strides(turn, fused):
    rng = random.Random(f"{turn.__name__}{fused}")
    for size, part in ((rng.choice([16, 32]), rng.choice([1, 2])), (rng.choice([64, 128, 256]), rng.choice([1, 2, 4]))):
        heads, batch = (rng.randrange(1, 4), rng.randrange(1, 3)), rng.choice([1, 3])
        projection = Projection(turn, size, size // part, heads, fused, rng.random() < 0.5, rng.random() < 0.5)
        shapes = projection.shapes(batch, rng.randrange(33, 60), rng.randrange(1, 100), rng.choice([1, batch]))
        tensors = [scattered(rng, *shape, dtype=HALF) / 2 for shape in shapes]
        tensors[:3] = [x.contiguous() for x in tensors[:3]]
        case = case_of(projection, tensors, rng.choice([H100, environment("sm_80")]))
        assert_close(case, rng.choice(case.configs) if case.proposals else None)


@pytest.mark.parametrize(
    "projection",
    [
        Projection(by_halves, 96, 96, (3, 1), fused=True),
        Projection(by_halves, 80, 32, (2, 3)),
        Projection(each_half, 80, 80, (3, 2), fused=True),
        Projection(by_neighbours, 72, 20, (2, 1), transposed=False),
        Projection(by_halves, 128, 96, normed=True),
        Projection(by_halves, 32, 8, (3, 3), fused=True, interleaved=True),
        Projection(by_halves, 80, 80, (2, 2), fused=True, interleaved=True),
        Projection(by_halves, 64, 16, (3, 2), normed=True, interleaved=True),
    ],
)
def test_heads_of_other_sizes_and_in_other_orders_match_float64(projection):
    where = H100 if projection.fused else environment("sm_80", frozen=False)
    assert_close(case_of(projection, tensors_for(projection, 2, 19, 21), where))


def test_tables_whose_columns_lie_apart_match_float64():
    tensors = tensors_for(projection := Projection(each_half), 2, 19, 21, 2)
    tensors[1:3] = [x.mT.contiguous().mT for x in tensors[1:3]]
    assert_close(case_of(projection, tensors))


@pytest.mark.parametrize(
    "projection", [Projection(width=8), Projection(width=8, normed=True), Projection(size=48, width=16)]
)
@pytest.mark.parametrize("spoiled", [0, 2, 5])
def test_infinities_and_nans_go_where_eager_puts_them(projection, spoiled):
    tensors = tensors_for(projection, 2, 20, 13)
    for at, special in ((3, torch.inf), (77, -torch.inf), (150, torch.nan)):
        tensors[spoiled].view(-1)[at] = special
    assert_close(case_of(projection, tensors))


def turned_wrongly(x, cos, sin, parts):
    return x * cos + torch.cat(parts(*x.chunk(2, -1)), -1) * sin


@pytest.mark.parametrize(
    "changes",
    [
        {"turn": partial(turned_wrongly, parts=lambda low, high: [-low, high])},
        {"turn": partial(turned_wrongly, parts=lambda low, high: [high, -low])},
        {"turn": partial(turned_wrongly, parts=lambda low, high: [-high, low.flip(-1)])},
        {"turn": lambda x, cos, sin: x * cos + torch.cat([-x[..., 1::2], x[..., ::2]], -1) * sin},
        {"turn": lambda x, cos, sin: by_halves(x, cos, sin) + x},
        {"turn": lambda x, cos, sin: by_halves(x, x, sin)},
        {"turn": lambda x, cos, sin: by_halves(x.relu(), cos, sin)},
        {"turn": lambda x, cos, sin: by_halves(x, *(y.repeat(1, x.shape[1], 1, 1) for y in (cos, sin)))},
        {"turn": lambda x, cos, sin: by_halves(x, cos.float(), sin.float())},
        {"turn": lambda x, cos, sin: by_halves(x[:, :, 1:], cos[:, :, 1:], sin[:, :, 1:])},
        {"turn": lambda x, cos, sin: by_halves(F.layer_norm(x, (16,)), cos, sin)},
        {"size": 112, "width": 112},
        {"size": 48, "width": 48, "normed": True},
        {"size": 32, "width": 24},
    ],
)
@pytest.mark.parametrize("fused", [False, True])
def test_anything_else_is_declined(changes, fused):
    def proposals(projection):
        tensors = [partial(torch.empty, shape, dtype=HALF, device="cuda") for shape in projection.shapes(2, 20, 16)]
        return proposed_by(["rotary_matmul"], trace_function(projection, tensors, len(tensors) - 3), H100)

    assert proposals(plain := Projection(fused=fused))
    assert not proposals(replace(plain, **changes))


def test_it_passes_the_gates_on_a_cpu_and_a_live_call_copies_no_weight():
    projection = Projection(fused=True, normed=True)
    tensors, live = tensors_for(projection, 2, 20, 16), environment("sm_90", frozen=False)
    assert_gated("rotary_matmul", projection, tensors, len(tensors) - 3, live)
    case = case_of(projection, tensors, live)
    assert case.replacement().traced_prepare(tuple(map(tensor_type, case.weights))).nbytes == 0


@pytest.mark.parametrize(
    ("arch", "projection"),
    [
        *((arch, Projection(size=size, width=size, normed=True)) for arch, size in [(80, 256), (86, 128), (89, 64)]),
        (86, Projection(size=96, width=32, heads=(2, 2), fused=True, interleaved=True)),
    ],
)
def test_it_fits_gpus_without_tma(arch, projection):
    case = case_of(projection, tensors_for(projection, 2, 128, 1024, dtype=torch.bfloat16), environment(f"sm_{arch}"))
    (kernel,) = cross_compile(case.replacement(), case.data, case.weights, arch)
    assert kernel.metadata.shared <= 99 * 1024
    assert "mma.sync" in kernel.asm["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("projection", "sizes"),
    [
        (Projection(by_halves, 64, 64, (12, 12), fused=True), (16, 1000, 768)),
        (Projection(by_halves, 128, 128, (32, 8), normed=True), (2, 1024, 2560)),
        (Projection(by_neighbours, 128, 128, (24, 24), normed=True, transposed=False), (1, 4608, 3072)),
        (Projection(each_neighbour, 256, 64, (8, 1)), (3, 77, 2048)),
        (Projection(by_halves, 96, 96, (32, 32), fused=True), (2, 1024, 3072)),
        (Projection(by_halves, 80, 80, (16, 16), fused=True, transposed=False), (1, 4096, 1280)),
        (Projection(by_halves, 128, 32, (16, 16), fused=True, interleaved=True), (2, 1024, 2048)),
        (Projection(by_halves, 256, 64, (16, 2), normed=True, interleaved=True), (2, 1024, 2048)),
    ],
)
def test_it_passes_the_gates_on_a_gpu(projection, sizes):
    tensors = tensors_for(projection, *sizes, dtype=torch.bfloat16, device="cuda")
    assert_gated("rotary_matmul", projection, tensors, len(tensors) - 3)
