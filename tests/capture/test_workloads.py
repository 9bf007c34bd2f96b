"""From a workload to groups of calls with ranges."""

import collections
import dataclasses
import functools
import threading

import pytest
import torch
from stitching import trace_of
from torch import nn
from torch.export import Dim

import kopt
from kopt.capture import recording
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.errors import SpecError
from kopt.graph.rebuild import to_module


class Anything(nn.Module):
    def forward(self, *args, **kwargs):
        return None


@dataclasses.dataclass(slots=True)
class Batch:
    ids: torch.Tensor
    limit: int = 0


def groups_of(workload, model=None, dynamic_shapes=None):
    spec = kopt.Spec(model or Anything(), workload, dynamic_shapes=dynamic_shapes)
    return CapturedModel(spec, Settings({}, 0, None, None))._groups


def shapes(group):
    return {x.path: x.tensor.shape if x.tensor else x.size for x in group.range.arguments if x.tensor or x.size}


def bounds(group):
    return {bound.name: (bound.min, bound.max) for bound in group.range.bounds}


def test_sizes_inside_mappings_and_dataclasses_and_whole_numbers_become_ranges():
    def workload(model):
        for rows, length, top in ((1, 4, 3), (8, 9, 5), (3, 20, 2)):
            ids = torch.ones(rows, length)
            model(collections.UserDict(ids=ids, width=torch.ones(7)), Batch(ids.clone(), rows), top_k=top, keep=1)

    (group,) = groups_of(workload)
    both = ("batch", "length")
    assert shapes(group) == {"0.ids": both, "0.width": (7,), "1.ids": both, "top_k": "top_k"}
    assert bounds(group) == {"batch": (1, 8), "length": (4, 20), "top_k": (2, 5)}


@pytest.mark.parametrize(
    ("size", "formula"),
    [
        (lambda b, n: n + 1, "length+1"),
        (lambda b, n: n + 20, "length+20"),
        (lambda b, n: 3 * n, "3*length"),
        (lambda b, n: b + n, "batch+length"),
        (lambda b, n: b * n, "batch*length"),
        (lambda b, n: n * n, "length2"),
    ],
)
def test_a_size_that_follows_from_others_is_a_formula(size, formula):
    calls = [(torch.ones(b, n), torch.ones(1, size(b, n))) for b, n in ((2, 4), (5, 9), (3, 7))]
    (group,) = groups_of(lambda model: [model(*call) for call in calls])
    assert shapes(group)["1"] == (1, formula)


@pytest.mark.parametrize(
    ("make", "stride"),
    [
        (lambda n: torch.ones(n, 3).T, (1, 3)),
        (lambda n: torch.ones(n).expand(3, n), (0, 1)),
        (lambda n: torch.ones(3, 50)[:, :n], (50, 1)),
    ],
)
def test_a_layout_is_kept_at_every_size(make, stride):
    (group,) = groups_of(lambda model: [model(make(n)) for n in (4, 9)])
    assert {call.args[0].stride() for _, call in group.points} == {stride}
    assert {4, 9} < {call.args[0].shape[1] for _, call in group.points}


def test_calls_with_and_without_a_mask_share_their_range():
    def workload(model):
        model(torch.ones(1, 4))
        model(torch.ones(8, 8 + 2), mask=torch.ones(8, 1, 10, 11))

    plain, masked = groups_of(workload)
    assert bounds(plain) == bounds(masked) == {"batch": (1, 8), "length": (4, 10)}
    assert shapes(masked)["mask"] == ("batch", 1, "length", "length+1")


class Writer(nn.Module):
    def forward(self, x, cache):
        cache.ids.index_copy_(1, torch.arange(x.shape[1]), x)
        return cache.ids.sum(1)


def filling(*calls):
    return lambda model: [model(torch.ones(b, n), Batch(torch.zeros(b, n + 5))) for b, n in calls]


def test_a_cache_has_its_own_dimension_and_sizes_that_would_overrun_it_are_not_gated():
    (group,) = groups_of(filling((2, 4), (2, 30)), Writer())
    assert bounds(group) == {"length": (4, 30), "length2": (9, 35)}
    points = {(sizes["length"], sizes["length2"]) for sizes, _ in group.points}
    assert points > {(4, 9), (4, 35), (30, 35)} and all(length <= cache for length, cache in points)
    assert all(call.args[1].ids.count_nonzero() == 0 for _, call in group.points)


def test_dynamic_shapes_widens_a_range_by_argument_or_by_dimension_and_opens_a_size_that_never_varied():
    declared = {"x": {0: Dim("rows", max=6), 1: Dim("tokens", min=8, max=40)}, "length2": Dim("room", min=9, max=64)}
    (group,) = groups_of(filling((2, 4), (2, 30)), Writer(), declared)
    assert bounds(group) == {"length": (4, 40), "length2": (9, 64), "rows": (1, 6)}
    assert shapes(group)["1.ids"] == ("rows", "length2")
    with pytest.raises(SpecError, match=r"names 'y'.*\['cache', 'x'\].*\['length', 'length2'\]"):
        groups_of(filling((2, 4), (2, 30)), Writer(), {"y": {0: Dim("rows", max=6)}})


def test_a_declared_range_reaches_into_a_cache_as_far_as_the_model_takes_it():
    class Reader(nn.Module):
        def forward(self, x, cache):
            return (x[:, :, None] * cache.ids) @ torch.ones(3)

    example = torch.ones(3, 5), Batch(torch.ones(3, 5, 3), limit=3)
    (group,) = groups_of(example, Reader(), {"x": {0: Dim("batch", max=8)}})
    assert shapes(group) == {"0": ("batch", 5), "1.ids": ("batch", 5, 3)}


def test_only_the_outermost_modules_are_entry_points_and_the_model_is_left_as_it_was():
    class Holder:
        def __init__(self):
            self.parts, self.runs = {"a": nn.Sequential(nn.BatchNorm1d(2), nn.ReLU())}, 0

        def __call__(self, x):
            self.runs += 1
            return self.parts["a"][1](self.parts["a"](x))

    holder = Holder()
    groups = groups_of(lambda model: model(torch.randn(3, 2)), holder)
    assert [group.range.entry for group in groups] == ["parts.a", "parts.a.1"]
    assert holder.runs == 0 == holder.parts["a"][0].num_batches_tracked


def test_calls_in_another_mode_or_from_another_thread_are_recorded():
    def workload(model):
        with torch.autocast("cpu"), torch.inference_mode():
            model(1.0)
        thread = threading.Thread(target=model, args=(1.0,))
        thread.start()
        thread.join()

    first, second = (group.mode for group in groups_of(workload))
    assert (first.inference, first.autocast, second.autocast) == (True, (("cpu", "bfloat16"),), ())


def test_each_call_is_traced_with_the_switches_that_the_workload_had_set():
    def workload(model):
        model.eval()(torch.ones(2, 3))
        model[0].approximate = "tanh"
        model(torch.ones(2, 3))

    model = nn.Sequential(nn.GELU(), nn.Dropout())
    trace = trace_of(model, workload)
    assert [[x.kwargs for x in call.graphs[0].graph.nodes[1:]] for call in trace.calls] == [
        [{}],
        [{"approximate": "tanh"}],
    ]
    assert trace.warnings == () and model.training and model[0].approximate == "none"


def test_where_a_graph_break_rules_a_range_out_each_size_is_covered_and_the_build_says_so():
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    trace = trace_of(lambda x: broken(x * 2), lambda fn: [fn(torch.ones(n)) for n in (2, 9, 5)])
    assert [(call.arguments[0].tensor.shape, call.bounds) for call in trace.calls] == [((n,), ()) for n in (2, 9, 5)]
    assert "cannot share a range" in trace.warnings[0] and "captures 2 graphs" in trace.warnings[0]


def test_an_entry_point_that_computes_nothing_keeps_its_range_and_its_train_mode_does_not_matter():
    model = nn.Sequential(nn.Tanh().eval(), nn.Identity())
    trace = trace_of(model, lambda m: [m[1](m[0](torch.ones(n))) for n in (2, 9)])
    assert [(x.entry, len(x.graphs), x.bounds[0].max) for x in trace.calls] == [("0", 1, 9), ("1", 0, 9)]
    assert [text.split(",")[0] for text in trace.warnings] == ["torch.compile captures no graph of a call of 1"]


def test_a_call_that_goes_round_the_given_model_is_refused_and_another_model_s_is_not():
    model, other, x = nn.Sequential(nn.Tanh(), nn.ReLU()).eval(), nn.ReLU(), torch.ones(2)
    assert len(trace_of(model, lambda m: other(m(x))).calls) == 1
    with pytest.raises(SpecError, match="calls 1 without going through its own argument"):
        trace_of(model, lambda m: model[1](m[0](x)))


def test_every_branch_between_a_workload_s_sizes_is_traced_and_a_model_without_any_is_traced_once():
    def stepped(x, y):
        x = x * y.sum()
        return x.sin() if len(x) == 21 else x.cos() if 40 < len(y) < 44 else x.tan() if len(y) % 50 == 0 else x + 1

    def workload(fn):
        return [fn(torch.ones(n), torch.ones(n + 3)) for n in (2, 60)]

    found = {x.graphs[0].graph.nodes[-1].name: x.example.sizes for x in trace_of(stepped, workload).calls}
    assert [found[op] for op in ("sin", "cos", "tan")] == [({"batch": n},) for n in (21, 38, 47)]
    (plain,) = trace_of(lambda x, y: x + y.sum(), workload).calls
    assert plain.example.sizes == found["add"]


def test_calls_with_and_without_padding_share_their_range_where_the_masks_come_in_a_dict():
    def workload(model):
        for rows, length, padded in ((1, 4, False), (8, 24, False), (2, 24, True)):
            x = torch.ones(rows, length)
            model(attention_mask={"full_attention": x > 0 if padded else None}, input_ids=x)

    assert list(map(bounds, groups_of(workload))) == [{"batch": (1, 8), "length": (4, 24)}] * 2


def test_a_scale_that_follows_from_a_size_is_a_plain_number():
    (call,) = trace_of(
        lambda x: x * (37 / len(x)) + int(len(x) / 4), lambda fn: [fn(torch.ones(n)) for n in (8, 10)]
    ).calls
    graph = next(sample.graph for sample in call.samples if sample.sizes == {"batch": 10})
    torch.testing.assert_close(to_module(graph)(10, torch.ones(10))[0], torch.full((10,), 5.7))


def test_a_compiled_member_and_a_cached_property_do_not_go_round_the_model():
    class Model(nn.Sequential):
        @functools.cached_property
        def null(self):
            return self[0](torch.ones(2))

        def run(self, x):
            return self[2](self[1](x + self.null))

    model = Model(nn.ReLU(), nn.Tanh(), torch.compile(nn.Sigmoid(), backend="eager")).eval()
    assert [group.range.entry for group in groups_of(lambda m: m.run(torch.ones(2)), model)] == ["1"]


def test_a_graph_break_at_a_size_that_the_workload_does_not_use_leaves_its_range():
    def broken(x):
        if len(x) == 50:
            torch._dynamo.graph_break()
        return x + 1

    (call,) = trace_of(broken, lambda fn: [fn(torch.ones(n)) for n in (3, 119)]).calls
    assert [(bound.min, bound.max) for bound in call.bounds] == [(3, 119)]


def endless(model):
    while True:
        model(1.0)


@pytest.mark.parametrize(
    ("workload", "words"),
    [
        (lambda model: None, "called no module"),
        (lambda model: (model(x) for x in range(3)), "generator"),
        (lambda model: 1 / 0, r"The workload fails: ZeroDivisionError.*test_workloads.py, line"),
        (lambda: None, "The workload fails: TypeError"),
        (lambda model: [model(scale=i / 2) for i in range(10**9)], "over 32 distinct calls.*scale: it is 16.0"),
        (lambda model: [model(*(torch.ones(2 + n**k % 97) for k in range(1, 6))) for n in range(40)], "5 sizes vary"),
        (lambda model: [model(Batch(torch.ones(2, n + 1)[:, :n])) for n in range(2, 99)], "speculative decoding"),
        (endless, "over 100 calls"),
    ],
)
def test_a_workload_that_cannot_be_built_gets_its_cause(workload, words, monkeypatch):
    monkeypatch.setattr(recording, "MOST_CALLS", 100)
    with pytest.raises(SpecError, match=words):
        groups_of(workload)
