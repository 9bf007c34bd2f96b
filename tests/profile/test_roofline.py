import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph, Node, Ref, Tensor
from kopt.graph.trace import trace_function
from kopt.profile.roofline import Ceilings, bytes_moved, floor_ms, flops


def graph_of(fn, *shapes, dtype=torch.float32):
    return trace_function(fn, [torch.ones(shape, dtype=dtype) for shape in shapes])


def work(graph):
    return sum(flops(graph, node) for node in graph.nodes)


def gpu(matmul):
    return Environment("cuda", "GPU", "sm_90", "", "", {"matmul": matmul, "conv": "tf32"})


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (torch.mm, [(3, 5), (5, 7)]),
        (F.linear, [(2, 3, 5), (7, 5), (7,)]),
        (torch.baddbmm, [(2, 3, 7), (2, 3, 5), (2, 5, 7)]),
        (lambda x, w: F.conv2d(x, w, stride=2, groups=2), [(2, 4, 9, 9), (6, 2, 3, 3)]),
        (lambda x, w: F.conv_transpose1d(x, w, stride=2), [(2, 4, 9), (4, 6, 3)]),
        (torch.add, [(3, 5), (3, 5)]),
    ],
)
def test_flops_agree_with_torchs_counter(fn, shapes):
    with FlopCounterMode(display=False) as counter:
        fn(*map(torch.ones, shapes))
    assert work(graph_of(fn, *shapes)) == counter.get_total_flops()


@pytest.mark.parametrize(("causal", "share"), [(False, 1), (True, 0.5)])
def test_attention_is_two_products_and_half_that_if_causal(causal, share):
    graph = graph_of(lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=causal), *[(2, 3, 16, 8)] * 2)
    assert work(graph) == share * 2 * (2 * 2 * 3 * 16 * 16 * 8)


def test_bytes_count_inputs_and_outputs_once_and_a_broadcast_by_its_memory():
    inputs = [torch.ones(4, 8), torch.ones(8, dtype=torch.half).expand(4, 8)]
    assert bytes_moved(trace_function(lambda x, y: (x * x + y).sin().sum(1), inputs)) == 128 + 16 + 16


def attend(q, k, mask):
    return F.scaled_dot_product_attention(q, k, k, mask)


ROWS, TABLE, PICKS = torch.ones(2, 8), torch.ones(100, 8), torch.arange(2)
ROW, INDEX = 32, 16


@pytest.mark.parametrize(
    ("fn", "inputs", "least"),
    [
        (F.embedding, (PICKS, TABLE), INDEX + 4 * ROW),
        (lambda table, picks: table.exp()[picks], (TABLE, PICKS), INDEX + 4 * ROW),
        (lambda table, picks: table.index_select(0, picks), (ROWS[:1], PICKS), INDEX + 3 * ROW),
        (lambda table: (part := table[:3]).sin() + part, (TABLE,), 6 * ROW),
        (lambda table: table.split(25)[1].sin(), (TABLE,), 50 * ROW),
        (lambda table: table.sin()[-1], (TABLE,), 2 * ROW),
        (lambda table: table.cumsum(0)[-1], (TABLE,), 101 * ROW),
        (lambda table: table.t()[1:], (TABLE,), 0),
        (lambda rows: rows.sin().expand(9, 2, 8), (ROWS,), 4 * ROW),
        (torch.ones_like, (TABLE,), 100 * ROW),
        (lambda cache, at, rows: cache.index_copy(0, at, rows), (TABLE, PICKS, ROWS), INDEX + 4 * ROW),
        (lambda cache, at, rows: cache.copy_(cache.index_copy(0, at, rows)), (TABLE, PICKS, ROWS), INDEX + 4 * ROW),
        (lambda cache, at, rows: cache.index_copy(0, at, rows).sum(0), (TABLE, PICKS, ROWS), INDEX + 103 * ROW),
        (lambda x, w: F.conv1d(x, w, stride=4), (TABLE.view(1, 1, -1), torch.ones(1, 1, 1)), 50 * ROW + 4),
    ],
)
def test_only_the_bytes_that_must_move_count(fn, inputs, least):
    assert bytes_moved(trace_function(fn, [x.clone() for x in inputs])) == least


@pytest.mark.parametrize(("rows", "experts"), [(2, 2), (64, 8)])
def test_grouped_products_read_only_the_experts_that_their_rows_can_use(rows, experts):
    shapes = (rows, 16), (8, 16, 32), (8,), (rows, 32)
    x, weights, ends, result = (Tensor(shape, (1,) * len(shape), "int8", "cuda") for shape in shapes)
    inputs = [Node("input", "data", tensor) for tensor in (x, weights, ends)]
    graph = Graph(
        (*inputs, Node("aten._grouped_mm.default", "compute", result, (Ref(0), Ref(1)), {"offs": Ref(2)})), (3,)
    )
    assert (bytes_moved(graph), work(graph)) == (rows * 48 + experts * 512 + 8, 2 * rows * 512)


def test_attention_under_a_mask_may_skip_all_but_one_key_for_each_query():
    graph = graph_of(attend, (1, 1, 2, 8), (1, 1, 100, 8), (1, 1, 2, 100))
    assert floor_ms(graph, Ceilings(bytes=1, flops=1e-9, launch_ms=0), gpu("ieee")) == pytest.approx(8 * ROW)


def test_data_may_lie_in_the_cache_and_weights_may_not():
    ceilings = Ceilings(bytes=1, flops=1, launch_ms=0, cache_size=250 * ROW, cached_bytes=4)
    floors = [floor_ms(trace_function(torch.add, [TABLE, TABLE + 1], n), ceilings, gpu("ieee")) for n in (0, 1)]
    assert floors == [75 * ROW, 100 * ROW]
    assert floor_ms(graph_of(torch.add, (1000, 8), (1000, 8)), ceilings, gpu("ieee")) == 2750 * ROW


def test_the_floor_is_a_launch_and_the_slower_of_memory_and_arithmetic():
    product = graph_of(torch.mm, (10, 10), (10, 10))
    assert floor_ms(product, Ceilings(bytes=100, flops=1e9, launch_ms=1), gpu("ieee")) == 1 + 12
    slow = Ceilings(bytes=1e9, flops=1000, launch_ms=1)
    assert [floor_ms(product, slow, gpu(flag)) for flag in ("ieee", "tf32")] == [1 + 6, 1 + 4]
    assert floor_ms(graph_of(torch.mm, (10, 10), (10, 10), dtype=torch.half), slow, gpu("ieee")) == 1 + 2
