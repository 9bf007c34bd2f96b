import random

import pytest
import torch
import torch.nn.functional as F
from proposals import H100, Case, assert_gated, environment, range_proposals, scattered
from torch import nn
from torch.export import Dim

from kopt import Spec
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.gates.static import gate_open_sizes
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import trace_function
from kopt.rules import propose

# Each gives the activation's argument. The weight has a column for each input, and then one for each unit.
SUMS = {
    "cat": lambda x, h, w, b: F.linear(torch.cat((x, h), 1), w, b),
    "cat, state first, no bias": lambda x, h, w, b: F.linear(torch.cat((h, x), -1), w),
    "two layers": lambda x, h, w, b: F.linear(h, w[:, x.shape[1] :], b) + F.linear(x, w[:, : x.shape[1]], 2 * b),
    "products": lambda x, h, w, b: x @ w.T[: x.shape[1]] + h @ w.T[x.shape[1] :] + b[None],
}
# Each takes the states, and the head's weight and bias.
RESULTS = {
    "last": lambda hs, w, b: (hs[-1],),
    "stack": lambda hs, w, b: (hs[-1], torch.stack(hs, -1)),
    "head": lambda hs, w, b: (torch.stack([F.linear(h, w, b) for h in hs]),),
    "head of rows": lambda hs, w, b: (torch.cat([F.linear(h.unsqueeze(1), w, b) for h in hs], 1),),
    "both": lambda hs, w, b: (torch.cat(hs), torch.cat([F.linear(h, w) for h in hs], 1)),
}


def tensors(steps=4, batch=2, inputs=3, width=5, outputs=2, axis=0, make=torch.randn):
    """x and h, and four weights."""
    shape = [batch, inputs]
    shape.insert(axis, steps)
    layers = (width, inputs + width), (width,), (outputs, width), (outputs,)
    return [make(*shape), make(batch, width), *(make(*size) * (0.7 * size[-1] ** -0.5) for size in layers)]


def loop(total=SUMS["cat"], results=RESULTS["head"], activation=torch.tanh, steps=torch.unbind, start=lambda x, h: h):
    def fn(x, h, w, b, *head):
        states = [start(x, h)]
        for one in steps(x):
            states.append(activation(total(one, states[-1], w, b)))
        return results(states[1:], *head)

    return fn


def case_of(fn, given=None, weights=4, where=None):
    return Case("unrolled_rnn", fn, given or tensors(), weights, where)


def assert_close(case, tolerance=3e-6):
    replacement = case.replacement()
    found = dict(
        zip(case.proposal.site.outputs, replacement.run(case.data, replacement.prepare(case.weights)), strict=True)
    )
    for number, exact in zip(case.graph.outputs, case.exact(), strict=True):
        assert (found[number].shape, found[number].dtype) == (exact.shape, case.tensors[0].dtype)
        assert (found[number] - exact).abs().max() <= tolerance * max(1, exact.abs().max())


@pytest.mark.parametrize("seed", range(8))
def test_matches_float64_on_odd_shapes_and_strides(seed):
    rng, axis = random.Random(seed), seed % 3
    sizes = rng.randint(4, 5), rng.choice([1, 3, 17]), rng.choice([1, 7]), rng.choice([1, 7, 19]), rng.choice([1, 6])

    def steps(x):
        return x.unbind(axis - 3) if seed < 4 else [x.select(axis, t) for t in range(x.shape[axis])]

    fn = loop([*SUMS.values()][seed % 4], [*RESULTS.values()][seed % 5], rng.choice([torch.tanh, torch.relu]), steps)
    assert_close(case_of(fn, tensors(*sizes, axis, lambda *shape: scattered(rng, *shape))))


@pytest.mark.parametrize(
    "start",
    [lambda x, h: torch.zeros(h.shape, dtype=h.dtype), lambda x, h: x.new_zeros(h.shape), lambda x, h: x[0]],
    ids=["constant", "like the input", "selected"],
)
def test_takes_any_first_state_and_a_part_of_the_sequence(start):
    fn = loop(SUMS["two layers"], steps=lambda x: [x[t] for t in range(-5, -1)], start=start)
    assert_close(case_of(fn, tensors(steps=7, inputs=5)))


def test_takes_a_learned_first_state_of_one_sample():
    assert_close(case_of(loop(SUMS["products"]), tensors(batch=1), weights=5))


def test_float16_keeps_its_type():
    assert_close(case_of(loop(), tensors(make=lambda *shape: torch.randn(shape).half())), 2e-3)


def test_passes_the_gates():
    assert_gated("unrolled_rnn", loop(results=RESULTS["both"]), tensors(4, 2, 3, 8, 3), 4)


def leaking(x, h, w, b, *head):
    sums = []
    for one in x:
        sums.append(SUMS["cat"](one, h, w, b))
        h = sums[-1].tanh()
    return h, sums[1]


def changing(x, h, w, b, *head):
    for t, one in enumerate(x):
        h = SUMS["cat"](one, h, w * t, b).tanh()
    return h


DECLINED = {
    "steps out of order": loop(steps=lambda x: [x[t] for t in (0, 2, 1, 3)]),
    "steps backwards": loop(steps=lambda x: x.unbind()[::-1]),
    "one step repeated": loop(steps=lambda x: [x[0]] * 4),
    "two sequences": loop(steps=lambda x: [*x[:2], *(-x)[2:]]),
    "three steps": loop(steps=lambda x: x.unbind()[:3]),
    "weights that differ": changing,
    "a sum that escapes": leaking,
    "a state that escapes": loop(results=lambda hs, w, b: (torch.stack(hs), hs[1])),
    "results out of order": loop(results=lambda hs, w, b: torch.stack(hs[::-1])),
    "results left out": loop(results=lambda hs, w, b: (torch.stack(hs[1:]), hs[-1])),
    "heads that differ": loop(results=lambda hs, w, b: torch.cat([F.linear(h, w, b + t) for t, h in enumerate(hs)])),
    "a head of other rows": loop(results=lambda hs, w, b: torch.cat([h.view(-1, 2) @ w[:, :2] for h in hs])),
    "a scaled term": loop(lambda x, h, w, b: torch.add(x @ w.T[:3], h @ w.T[3:], alpha=2)),
    "a scaled bias": loop(lambda x, h, w, b: torch.addmm(b, torch.cat((x, h), 1), w.T, beta=2)),
    "an added number": loop(lambda *args: SUMS["cat"](*args) + 1),
    "a residual": loop(lambda x, h, w, b: SUMS["cat"](x, h, w, b) + h),
    "a bias for each sample": loop(lambda x, h, w, b: SUMS["cat"](x, h, w, b) + w[:2, :1]),
    "three parts": loop(lambda x, h, w, b: F.linear(torch.cat((x, h[:, :2], h[:, 2:]), 1), w)),
    "an empty part": loop(lambda x, h, w, b: torch.cat((x.new_empty(0), h), 1) @ w[:, 3:]),
    "another activation": loop(activation=torch.sigmoid),
    "a first state made of a step": lambda x, h, *rest: loop(steps=list, start=lambda x, h: h + x[0].sum())(
        x.unbind(), h, *rest
    ),
}


@pytest.mark.parametrize("name", DECLINED)
def test_declines(name):
    assert not case_of(DECLINED[name]).proposals


def test_declines_what_the_kernel_does_not_take():
    def proposes(weights=4, where=H100, **sizes):
        return bool(case_of(loop(), tensors(**{"make": torch.empty} | sizes), weights, where).proposals)

    assert proposes(width=512)
    assert not proposes(width=513)
    assert not proposes(batch=4096, width=256)
    assert not proposes(batch=0)
    assert not proposes(weights=0)
    assert not proposes(weights=6)
    assert not proposes(where=environment("sm_75"))
    assert not proposes(make=lambda *shape: torch.empty(shape, dtype=torch.float64))


@pytest.mark.parametrize(("steps", "batch", "alone"), [(16, 8, True), (4, 8, False), (16, 512, False)])
def test_a_long_loop_of_small_steps_displaces_the_rules_for_its_products(steps, batch, alone):
    graph = trace_function(loop(), tensors(steps, batch, 512, 128, 64, make=torch.empty), 4)
    rules = {proposal.rule for proposal in propose(graph, H100)}
    assert rules == {"unrolled_rnn"} | (set() if alone else {"split_matmul"})


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.RNNCell(3, 8, nonlinearity="relu"), nn.Linear(8, 2)

    def forward(self, x):
        h, tags = None, []
        for t in range(x.shape[1]):
            h = self.cell(x[:, t, :], h)
            tags.append(self.head(h))
        return torch.stack(tags, 1), h


def test_a_loop_of_rnn_cells_assumes_nothing_of_its_batch():
    spec = Spec(Tagger().eval(), (torch.ones(3, 4, 3),), dynamic_shapes=[{0: Dim("batch", min=2, max=40)}])
    captured = CapturedModel(spec, Settings({}, 0, None, None))
    (call,) = captured.trace().calls
    (found,) = (x for x in range_proposals(call, H100) if x.rule == "unrolled_rnn")
    result = gate_open_sizes(captured, 0, found.source, (LoadedReplacement(found.source).config, {}), [found.site])
    assert result.status == "passed", result.detail


@pytest.mark.gpu
def test_passes_the_gates_on_a_gpu():
    given = tensors(96, 10, 768, 200, 120, make=lambda *shape: torch.randn(shape).cuda())
    assert_gated("unrolled_rnn", loop(), given, 4)
