"""A loaded model's methods, entry points and warm-up."""

import copy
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
    with pytest.raises(kopt.IncompatibleBundle, match="the module encoder, which this model lacks"):
        kopt.load(nn.Linear(6, 4), path, strict=True)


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
        assert quick_key(cache_of(5, later), inner=True) == quick_key(cache_of(5, 5), inner=True)
        with pytest.raises(kopt.IncompatibleBundle):
            fast(X, cache_of(5, later))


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
