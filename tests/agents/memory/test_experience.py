import pytest
import torch
import torch.nn.functional as F

from kopt.agents.memory.experience import KINDS, Experience, Queue, guidelines, kind_of, search, worth_keeping
from kopt.agents.memory.tracker import Counts, Tally
from kopt.graph.trace import trace_function


def tried(direction, speedup, kind="matmul", lesson=""):
    return Experience(kind, direction, speedup, lesson)


def test_a_loss_must_be_larger_than_a_gain_to_be_kept():
    speedups = [1.05, 1.049, 1.0, 1 / 1.19, 1 / 1.2, 0.0]
    assert [worth_keeping(speedup) for speedup in speedups] == [True, False, False, False, True, True]
    assert not Queue().add(tried("noise", 1.01))


def test_the_queue_keeps_the_latest_eight():
    queue = Queue()
    assert all(queue.add(tried(f"plan {i}", 2.0)) for i in range(10))
    assert [item.direction for item in queue.items] == [f"plan {i}" for i in range(2, 10)]


def test_a_direction_keeps_its_largest_gain_and_its_largest_loss():
    queue = Queue()
    given = [("Split K", 1.5), ("split_k", 1.2), ("split-k", 0.8), ("SPLIT K", 2.0), ("split k", 0.5), ("split k", 0.7)]
    assert [queue.add(tried(*pair)) for pair in given] == [True, False, True, True, True, False]
    assert [item.speedup for item in queue.items] == [2.0, 0.5]


def test_search_ranks_all_three_sources_by_shared_words():
    queue = Queue()
    queue.add(tried("swizzle", 1.3, lesson="Fewer bank\nconflicts."))
    queue.add(tried("unroll", 0.5, lesson="Too long."))
    counts = Counts((Tally("matmul", "pad swizzle bank conflict", 0, 3), Tally("reduction", "swizzle", 1, 1)))
    query = "pad or swizzle the bank conflicts with TMA"
    first, second, third = search(query, "matmul", queue, counts)
    assert first == "AVOID: pad swizzle bank conflict helped in 0 of 3 attempts."
    assert second == "This build, matmul: swizzle helped (1.30x). Fewer bank conflicts."
    assert third.startswith("Guideline: ") and "TMA" in third
    assert search(query, "matmul", queue, counts, limit=1) == [first]
    assert search("of the", "matmul", queue, counts) == []


def test_a_long_lesson_is_cut():
    queue = Queue()
    queue.add(tried("swizzle", 1.3, lesson="word " * 1000))
    assert [len(line) for line in search("swizzle", "matmul", queue, Counts())] == [320]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_ships_a_few_one_line_guidelines(kind):
    assert 1 <= len(guidelines(kind)) <= 9
    assert all(line.endswith(".") and len(line) < 200 for line in guidelines(kind))


@pytest.mark.parametrize(
    ("fn", "kind"),
    [
        (lambda x, w: F.linear(x, w).sum(-1), "matmul"),
        (lambda x, w: F.linear(x, w).softmax(-1), "matmul"),
        (lambda x, w: F.conv2d(x, w.view(4, 4, 1, 1)) @ w, "convolution"),
        (lambda x, w: F.scaled_dot_product_attention(x, x, x) @ w, "attention"),
        (lambda x, w: (x @ x.mT).softmax(-1) @ x + w, "attention"),
        (lambda x, w: F.layer_norm(x, (4,)) * w, "reduction"),
        (lambda x, w: F.max_pool2d(x + w, 2), "reduction"),
        (lambda x, w: torch.maximum(x, (w @ w).sum(0)).clamp_min(0), "pointwise"),
        (lambda x, w: F.batch_norm(x, w[0], w[1].abs()), "pointwise"),
        (lambda x, w: F.batch_norm(x, None, None, w[0], training=True), "reduction"),
    ],
)
def test_a_region_s_kind_is_that_of_its_heaviest_op_on_data(fn, kind):
    assert kind_of(trace_function(fn, [torch.ones(2, 4, 4, 4), torch.ones(4, 4)], weights=1)) == kind
