"""A loaded model's methods, entry points and warm-up."""

import collections
import copy
import dataclasses
import functools
import pickle
import types
import warnings
from unittest import mock

import pytest
import torch
from msgspec import structs
from stitching import OFFSET, bundle_for, saved
from torch import nn
from torch.testing import assert_close

import kopt
from kopt._torch.serving import inductor
from kopt.runtime.signature import quick_key

pytestmark = pytest.mark.usefixtures("without_code_generation")
X = torch.randn(3, 6)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head, self.modes = nn.Linear(6, 4), nn.Linear(4, 2), ["mean"]

    def forward(self, x):
        return self.encoder(x)

    def predict(self, x):
        self.last = len(x)
        return self(x)

    def direct(self, x):
        return self.forward(x)

    def encode(self, x):
        return self.encoder(x)

    def stream(self, x):
        yield self(x)

    def adapt(self):
        self.head = nn.Sequential(self.head, nn.ReLU())


class Pipeline:
    def __init__(self):
        self.stages, self.scale = [Net().eval()], 1

    def __call__(self, x):
        return self.stages[0].encode(x) * self.scale


def loaded(model, inputs, folder, **options):
    return kopt.load(model, saved(bundle_for(model, inputs), folder), **{"on_miss": "raise"} | options)


def test_every_method_that_reaches_the_model_is_served_and_the_model_stays_as_it_is(tmp_path):
    model = Net().eval()
    before, fast = dict(vars(model)), loaded(model, (X,), tmp_path)
    assert_close([fast.direct(X), next(fast.stream(X))], [model(X) + OFFSET] * 2)
    assert vars(model) == before and type(model) is Net and fast.head is model.head
    assert_close(fast.predict(X), model.predict(X) + OFFSET)
    fast.predict(X)
    assert kopt.status(fast).calls == {"optimised": 4, "compiled": 0, "eager": 0} and model.last == 3


def test_a_method_that_reaches_no_entry_point_is_a_miss(tmp_path):
    model = Net().eval()
    with pytest.raises(kopt.IncompatibleBundle, match=r"^encoder: this module is not among .*\(the model itself\)"):
        loaded(model, (X,), tmp_path).encode(X)
    fast = loaded(model, (X,), tmp_path, on_miss="compile", strict=True)
    with pytest.warns(kopt.FallbackWarning, match="encoder"):
        assert_close(fast.encode(X), model.encode(X))
    assert kopt.status(fast).calls["eager"] == 1
    with pytest.raises(kopt.IncompatibleBundle, match="encoder"):
        kopt.warmup(fast, lambda model: model.encode(X))


def test_forward_called_directly_runs_no_hook(tmp_path):
    model = Net().eval()
    model.register_forward_hook(lambda module, args, output: -output)
    fast = loaded(model, lambda model: (model(X), model.direct(X)), tmp_path)
    assert_close([fast(X), fast.direct(X)], [model(X) - OFFSET, model.direct(X) + OFFSET])


def test_a_method_that_changes_the_model_leaves_nothing_of_kopt_s_in_it(tmp_path):
    model = Net().eval()
    head, fast = model.head, loaded(model, lambda model: model.encode(X), tmp_path)
    fast.adapt()
    assert model.head[0] is head and type(copy.deepcopy(fast.head)[0]) is nn.Linear
    assert_close(fast.encoder(X), model.encoder(X) + OFFSET)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_object_that_holds_modules_is_served_and_follows_its_weights(tmp_path, frozen):
    pipe = Pipeline()
    path = saved(bundle_for(pipe, lambda pipe: pipe(X), frozen=frozen), tmp_path)
    fast = kopt.load(pipe, path, on_miss="raise", frozen=frozen)
    fast(X)
    fast.scale = 2
    pipe.stages[0].encoder.weight.data.mul_(3)
    kopt.refresh(fast)
    assert_close([fast(X), pickle.loads(pickle.dumps(fast))(X)], [pipe(X) + 2 * OFFSET] * 2)
    assert_close(kopt.load(pipe, path, disable=True)(X), pipe(X))


def test_a_model_that_lacks_an_entry_point_is_told_so(tmp_path):
    path = saved(bundle_for(Net().eval(), lambda model: model.encode(X)), tmp_path)
    for options in ({"strict": True}, {"on_miss": "raise"}):
        with pytest.raises(kopt.IncompatibleBundle, match="built for a test, and this model has no module `encoder`"):
            kopt.load(nn.Linear(6, 4), path, **options)


class Layered(nn.Linear):
    def forward(self, x, cache, mode="mean"):
        y = super().forward(x) + sum(getattr(layer.keys, mode)() for layer in cache.layers)
        return y * torch.ones(cache.room).sum()


def cache_of(*lengths, room=3):
    return types.SimpleNamespace(layers=[types.SimpleNamespace(keys=torch.ones(n)) for n in lengths], room=room)


def layered(folder, **options):
    model = Layered(6, 4).eval()
    calls = [(X, cache_of(n, n, room=room)) for n, room in ((4, 9), (9, 1), (6, 4))]
    return model, loaded(model, lambda model: [model(*call) for call in calls], folder, **options)


def test_after_a_warm_up_with_no_inputs_every_size_and_number_in_the_range_is_served_without_compiling(tmp_path):
    model, fast = layered(tmp_path)
    kopt.warmup(fast)
    with torch.compiler.set_stance("fail_on_recompile"):
        for n, room in ((5, 7), (9, 1), (4, 2)):
            cache = cache_of(n, n, room=room)
            assert_close(fast(X, cache), model(X, cache) + OFFSET * room)
    with pytest.raises(kopt.IncompatibleBundle, match=r"argument 1.room: room 10 is over the bundle's 9"):
        fast(X, cache_of(5, 5, room=10))


def test_routing_reads_one_layer_of_a_cache_and_a_later_one_that_differs_still_misses(tmp_path):
    _, fast = layered(tmp_path)
    fast(X, cache_of(5, 5))
    for later in (6, 50):
        assert quick_key([cache_of(5, later)], {}, True) == quick_key([cache_of(5, 5)], {}, True)
        with pytest.raises(kopt.IncompatibleBundle):
            fast(X, cache_of(5, later))


def test_a_window_of_a_longer_cache_is_served_at_any_length_and_a_later_layer_s_stride_is_guarded(tmp_path):
    def window(length, cut_from):
        cache = cache_of(length, length, room=length)
        cache.layers[1].keys = torch.rand(2, cut_from, 4)[:, -3:]
        return cache

    model = Layered(6, 4).eval()
    fast = loaded(model, lambda m: [m(X, window(n, n)) for n in (5, 40)], tmp_path)
    kopt.warmup(fast)
    with torch.compiler.set_stance("fail_on_recompile"):
        for cache in (window(n, n) for n in (6, 21, 33)):
            assert_close(fast(X, cache), model(X, cache) + OFFSET * cache.room)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
        fast(X, window(21, 22))


def test_a_model_that_refuses_made_up_inputs_is_warmed_by_its_workload(tmp_path):
    class Checking(nn.Linear):
        def forward(self, x):
            torch._assert_async(x.abs().sum() > 0, "no image token")
            return super().forward(x)

    fast = loaded(Checking(6, 4).eval(), lambda m: m(X), tmp_path)
    with pytest.raises(kopt.UsageError, match=r"made-up inputs.*no image token.*Give kopt.warmup the workload"):
        kopt.warmup(fast)
    assert kopt.warmup(fast, lambda m: m(X)).calls["optimised"] == 1


def test_a_bundle_of_format_1_serves_an_object_whatever_it_holds(tmp_path):
    model, call = Layered(6, 4).eval(), (X, cache_of(4))
    bundle = bundle_for(model, call)
    (covered,) = bundle.stitch.calls
    old = structs.replace(covered, arguments=tuple(x for x in covered.arguments if not x.inner), example=None)
    path = saved(structs.replace(bundle, stitch=structs.replace(bundle.stitch, calls=(old,))), tmp_path)
    assert (kopt.inspect(path).format, kopt.inspect(saved(bundle, tmp_path, "new.kopt")).format) == (1, 2)
    fast = kopt.load(model, path, on_miss="raise")
    assert_close(fast(*call), model(*call) + 3 * OFFSET)
    with pytest.raises(kopt.UsageError, match=r"how to make argument 1.*Give kopt.warmup the workload"):
        kopt.warmup(fast)


def test_a_warm_up_with_no_inputs_serves_a_bundle_of_format_1_and_leaves_the_model_s_state(tmp_path):
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
    bundle = bundle_for(model, (X,))
    calls = tuple(structs.replace(call, example=None) for call in bundle.stitch.calls)
    fast = kopt.load(
        model, saved(structs.replace(bundle, stitch=structs.replace(bundle.stitch, calls=calls)), tmp_path)
    )
    assert kopt.warmup(fast).calls["optimised"] == 1
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()


def test_no_sample_data_goes_into_a_bundle(tmp_path):
    def model(x, request, name):
        return x + 1

    request = types.SimpleNamespace(user="Ottoline", card=4929_1234, score=0.987654)
    stored = saved(bundle_for(model, (X, request, "Barnaby")), tmp_path).read_bytes()
    assert not any(text in stored for text in (b"Ottoline", b"Barnaby", b"49291234", b"987654"))


def test_under_cuda_graphs_a_workload_may_keep_its_outputs(tmp_path):
    def replaying(module, inputs, config):
        kept = []

        def run(*args):
            outputs = module(*args)
            kept[:] = [old.copy_(new) for old, new in zip(kept, outputs, strict=True)] if kept else outputs
            return list(kept)

        return run

    model = Net().eval()
    bundle = bundle_for(model, lambda model: model.encode(X), compile={"mode": "reduce-overhead"})
    with (
        mock.patch.object(inductor, "compile_graph", replaying),
        warnings.catch_warnings(action="error", category=kopt.FallbackWarning),
    ):
        fast = kopt.load(model, saved(bundle, tmp_path))
        assert_close([fast.encode(X), fast.encode(-X)], [model(X) + OFFSET, model(-X) + OFFSET])


def test_other_autocast_is_named(tmp_path):
    fast = loaded(Net().eval(), (X,), tmp_path)
    with (
        torch.autocast("cpu"),
        pytest.raises(kopt.IncompatibleBundle, match="bfloat16 on cpu, and the bundle's is off"),
    ):
        fast(X)


class Indirect(Net):
    def __init__(self):
        super().__init__()
        self.steps, self.call = [self.predict], functools.partial(self.predict)
        self.tasks = {"embed": lambda x: self(x)}

    @functools.cached_property
    def first(self):
        return self.encoder

    def change(self):
        self.steps.append(torch.relu)
        self.chosen, self.twin = [(self.first,)], type(self)()
        return self.head

    def each_way(self, x):
        return self.steps[0](x), self.call(x), self.tasks["embed"](x)


def test_a_module_is_reached_through_lists_partials_and_closures_and_writes_go_to_the_model(tmp_path):
    model = Indirect().eval()
    fast = loaded(model, (X,), tmp_path)
    assert_close(fast.each_way(X), (model(X) + OFFSET,) * 3)
    assert fast.change() is model.head and model.steps[1] is torch.relu
    assert model.chosen[0][0] is model.first is model.encoder and type(model.twin) is Indirect


def test_a_module_s_device_is_looked_up_on_the_module_itself(tmp_path):
    class Placed(Net):
        device = property(lambda self: [type(x) for x in self.modules()])

        def placed(self):
            return self.device

    model = Placed().eval()
    assert loaded(model, (X,), tmp_path).placed() == model.device


def test_a_module_in_a_plain_attribute_is_an_entry_point(tmp_path):
    model = Net().eval()
    vars(model)["extra"] = nn.Sigmoid()
    fast = loaded(model, lambda model: model.extra(X), tmp_path)
    assert_close(fast.extra(X), X.sigmoid())
    assert kopt.status(fast).calls["compiled"] == 1


class Keyed(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["x"])


class OwnMapping(collections.abc.MutableMapping):
    def __init__(self, **items):
        self.kept = items

    __getitem__, __setitem__ = (lambda self, key: self.kept[key]), (lambda self, key, x: self.kept.update({key: x}))
    __iter__, __len__, __delitem__ = (lambda self: iter(self.kept)), (lambda self: len(self.kept)), None


@pytest.mark.parametrize("kind", [dict, collections.UserDict, OwnMapping])
def test_any_mapping_takes_a_range_is_left_as_it_was_and_serves_another_kind(tmp_path, kind):
    model, batch = Keyed(6, 4).eval(), kind(x=X)
    bundle = bundle_for(model, (batch,), dynamic_shapes=({"x": {0: torch.export.Dim("rows", min=2, max=5)}},))
    fast, other = kopt.load(model, saved(bundle, tmp_path), on_miss="raise"), collections.UserDict(x=torch.ones(5, 6))
    assert_close(fast(other), model(other) + OFFSET)
    assert batch["x"] is X


def test_a_row_of_a_larger_tensor_and_a_size_that_is_cut_into_parts_are_served(tmp_path):
    class Parts(nn.Linear):
        def forward(self, x):
            return super().forward(x.reshape(len(x), -1, 8, 6).sum(2)[0])

    model, table = Parts(6, 4).eval(), torch.randn(2, 80, 6)
    fast = loaded(model, lambda model: [model(table[:1, :n]) for n in (16, 72)], tmp_path)
    for x in (table[1:, 8:56], table[:1, :32], torch.randn(1, 40, 6)):
        assert_close(fast(x), model(x) + OFFSET)


@dataclasses.dataclass
class Request:
    x: torch.Tensor
    repeats: int
    card: int
    notes: dict


def test_of_a_workload_s_objects_only_the_numbers_that_the_model_reads_are_kept(tmp_path):
    class Reader(nn.Linear):
        def forward(self, request):
            return super().forward(request.x).repeat(request.repeats, 1)

    model = Reader(6, 4).eval()
    requests = [Request(X, n, 4929_1230 + n, {"diagnosis": [31337] * n}) for n in (2, 5)]
    path = saved(bundle_for(model, lambda model: list(map(model, requests))), tmp_path)
    assert not any(text in path.read_bytes() for text in (b"4929123", b"diagnosis", b"31337"))
    other = Request(X, 3, 7, {})
    assert_close(kopt.load(model, path, on_miss="raise")(other), model(other) + OFFSET)


def test_under_cuda_graphs_a_cache_that_the_graph_writes_is_marked_static(tmp_path):
    class Writing(nn.Linear):
        def forward(self, x, request):
            return request.x.add_(super().forward(x)) + 1

    def compile_graph(module, inputs, config):
        marks = [x.meta.get("tensor_dict", {}) for x in module.graph.find_nodes(op="placeholder")]
        static.extend(x.shape for x, mark in zip(inputs, marks, strict=True) if mark.get("_dynamo_static_input_type"))
        return module.forward

    model, request, static = Writing(6, 4).eval(), Request(torch.zeros(3, 4), 0, 0, {}), []
    bundle = bundle_for(model, lambda model: model(X, request), compile={"mode": "reduce-overhead"})
    with mock.patch.object(inductor, "compile_graph", compile_graph):
        kopt.load(model, saved(bundle, tmp_path), on_miss="raise")(X, request)
    assert (3, 4) in static and X.shape not in static
