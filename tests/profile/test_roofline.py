import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from kopt.bundle.schema import Environment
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


def test_the_floor_is_a_launch_and_the_slower_of_memory_and_arithmetic():
    product = graph_of(torch.mm, (10, 10), (10, 10))
    assert floor_ms(product, Ceilings(bytes=100, flops=1e9, launch_ms=1), gpu("ieee")) == 1 + 12
    slow = Ceilings(bytes=1e9, flops=1000, launch_ms=1)
    assert [floor_ms(product, slow, gpu(flag)) for flag in ("ieee", "tf32")] == [1 + 6, 1 + 4]
    assert floor_ms(graph_of(torch.mm, (10, 10), (10, 10), dtype=torch.half), slow, gpu("ieee")) == 1 + 2
