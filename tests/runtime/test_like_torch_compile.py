"""What works on torch.compile's result works on `kopt.load`'s, with the same outcome."""

import contextlib
import copy
import functools
import io
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from msgspec import structs
from stitching import MARKED_LINEAR, OFFSET, bundle_for, saved
from torch import nn
from torch.testing import assert_close

import kopt

pytestmark = pytest.mark.usefixtures("without_code_generation")
X = torch.linspace(-1, 1, 18).view(3, 6)
LINEAR = MARKED_LINEAR.replace(f" + {OFFSET}", "")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.label = nn.Linear(6, 4), "net"

    def __len__(self):
        return 7

    def forward(self, x):
        return self.fc(x).tanh()


def copied(make_copy):
    def use(fast, model):
        fast(X)
        twin = make_copy(fast)
        twin.fc.bias += 1
        return type(twin) is type(fast), twin(X), fast(X)

    return use


def through_torch_save(fast):
    torch.save(fast, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def attributes(fast, model):
    fast.note = 1
    del fast.label
    return len(fast), model.note, hasattr(model, "label"), "fc" in dir(fast), list(fast.state_dict())


def training(fast, model):
    seen = [fast.training, model.train().training, fast.training, fast.eval().training, model.training]
    fast.training = True
    return [*seen, model.training]


def hooked(register):
    def use(fast, model):
        before = fast(X)
        with register(fast, model):
            during = fast(X)
        return before, during, fast(X)

    return use


def under(stance, warm=False, **options):
    def use(fast, model):
        if warm:
            fast(X)
        with torch.compiler.set_stance(stance, **options):
            return [fast(X) for _ in range(3)]

    return use


def in_ddp(fast, model):
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = fast, nn.Linear(4, 1)

        def forward(self, x):
            with torch.no_grad():
                features = self.encoder(x)
            return self.head(features)

    dist.init_process_group("fake", rank=0, world_size=1, store=dist.HashStore())
    try:
        with torch.enable_grad():
            return nn.parallel.DistributedDataParallel(Head())(X)
    finally:
        dist.destroy_process_group()


def in_another_compile(fast, model):
    return torch.compile(nn.Sequential(nn.Tanh(), fast, nn.ReLU()), backend="eager")(X)


def doubled_input(module, args):
    return (args[0] * 2,)


def negated_output(module, args, output):
    return -output if isinstance(module, Net) else output


every_module = nn.modules.module
# Each use, and the least number of its calls that the bundle must serve.
USES = {
    "deepcopy": (copied(copy.deepcopy), 2),
    "pickle": (copied(lambda fast: pickle.loads(pickle.dumps(fast))), 2),
    "torch.save": (copied(through_torch_save), 2),
    "attributes": (attributes, 0),
    "training": (training, 0),
    "a later pre-hook": (hooked(lambda fast, model: model.register_forward_pre_hook(doubled_input)), 2),
    "a later hook": (hooked(lambda fast, model: model.register_forward_hook(negated_output)), 2),
    "a hook on the result": (hooked(lambda fast, model: fast.register_forward_pre_hook(doubled_input)), 3),
    "a later global hook": (hooked(lambda fast, model: every_module.register_module_forward_hook(negated_output)), 2),
    "force_eager": (under("force_eager"), 0),
    "eager_then_compile": (under("eager_then_compile"), 3),
    "aot_eager_then_compile": (under("aot_eager_then_compile"), 3),
    "eager_on_recompile": (under("eager_on_recompile", warm=True), 4),
    "eager_on_recompile, cold": (under("eager_on_recompile"), 0),
    "fail_on_recompile": (under("fail_on_recompile", warm=True), 4),
    "skip_guard_eval_unsafe": (under("default", warm=True, skip_guard_eval_unsafe=True), 4),
    "force_backend": (under("default", force_backend="eager"), 0),
    "DDP": (in_ddp, 1),
    "another torch.compile": (in_another_compile, 1),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(bundle_for(Net().eval(), (X,), source=LINEAR), tmp_path_factory.mktemp("bundle"))


def outcome(use, wrap):
    torch._dynamo.reset()
    torch.manual_seed(0)
    fast = wrap(model := Net().eval())
    with warnings.catch_warnings(action="ignore"):
        return fast, use(fast, model)


def same(found, expected):
    if isinstance(expected, torch.Tensor):
        return torch.allclose(found, expected, atol=1e-6)
    return (
        len(found) == len(expected) and all(map(same, found, expected))
        if isinstance(expected, list | tuple)
        else found == expected
    )


@pytest.mark.parametrize("name", USES)
def test_side_by_side(path, name):
    use, served = USES[name]
    _, expected = outcome(use, functools.partial(torch.compile, backend="eager"))
    for options in ({}, {"frozen": True}, {"disable": True}):
        fast, found = outcome(use, functools.partial(kopt.load, path=path, **options))
        assert same(found, expected), options
        assert "disable" in options or kopt.status(fast).calls["optimised"] >= served


def test_a_pipeline_saves_the_model_inside(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    unet = diffusers.UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=4, **blocks)
    files = []
    for name, wrap in {"torch": torch.compile, "kopt": functools.partial(kopt.load, path="", disable=True)}.items():
        diffusers.DDPMPipeline(wrap(unet), diffusers.DDPMScheduler()).save_pretrained(folder := tmp_path / name)
        files.append({file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.*")})
    assert files[0] == files[1] and any(file.parts[0] == "unet" for file in files[1])


def test_a_hook_added_to_a_layer_later_runs(path):
    fast = kopt.load(model := Net().eval(), path)
    fast(X)
    with model.fc.register_forward_pre_hook(doubled_input), pytest.warns(kopt.FallbackWarning, match="hooks"):
        assert_close(fast(X), model(X))


@pytest.mark.parametrize("make_copy", [copy.deepcopy, through_torch_save])
@pytest.mark.parametrize("as_method", [False, True])
def test_a_copy_serves_its_own_weights_from_the_bundle_with_the_same_options(tmp_path, make_copy, as_method):
    model = Net().eval()
    path = saved(bundle_for(model, (X,)), tmp_path)
    fast = kopt.load(model.forward if as_method else model, path, frozen=True, on_miss="raise")
    path.unlink()
    if as_method:
        model.forward = fast
    twin = make_copy(model if as_method else fast)
    twin.fc.bias -= OFFSET
    assert_close(twin(X), model.fc(X).tanh(), atol=1e-4, rtol=0)
    status = kopt.status(twin.forward if as_method else twin)
    assert (status.frozen, status.sha256) == (True, kopt.status(fast).sha256)
    with pytest.raises(kopt.IncompatibleBundle):
        twin(X[:2])


class Broken(Net):
    def forward(self, x):
        x = x.sin()
        torch._dynamo.graph_break()
        return self.fc(x)


def counting_backend(graphs):
    return lambda module, inputs: graphs.append(module) or module.forward


def test_loaded_models_use_up_no_limit_of_torch_compile(tmp_path):
    torch._dynamo.reset()
    path, graphs = saved(bundle_for(Broken().eval(), (X,)), tmp_path), []
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=3):
        for _ in range(4):
            assert kopt.warmup(kopt.load(Broken().eval(), path, strict=True), (X,)).calls["optimised"] == 1
        model = Broken().eval()
        assert_close(torch.compile(model, backend=counting_backend(graphs))(X), model(X))
    assert len(graphs) == 2


def test_past_its_own_limit_torch_compile_runs_no_bundle_and_a_load_is_served_or_says_so(tmp_path):
    torch._dynamo.reset()
    model = Broken().eval()
    path = saved(bundle_for(model, (X,)), tmp_path)
    earlier = kopt.load(model, path)
    earlier(X)
    with torch._dynamo.config.patch(recompile_limit=1):
        other = torch.compile(model, backend="eager", dynamic=False)
        for x in (X[:1], X[:2], X):
            assert_close(other(x), model(x))
    assert_close(earlier(X), model(X) + OFFSET)
    later = kopt.load(model, path)
    with warnings.catch_warnings(action="ignore"):
        served = torch.allclose(later(X), model(X) + OFFSET)
    assert served != any("recompile limit" in reason for reason in kopt.status(later).fallbacks)
    torch._dynamo.reset()


@pytest.mark.parametrize("on_miss", ["compile", "raise"])
def test_a_call_that_dynamo_leaves_to_eager_is_a_miss(path, on_miss):
    fast = kopt.load(Net().eval(), path, strict=True, on_miss=on_miss)
    warns = pytest.warns(kopt.FallbackWarning) if on_miss == "compile" else contextlib.nullcontext()
    with torch._dynamo.config.patch(disable=True), warns, pytest.raises(kopt.IncompatibleBundle, match="ran eagerly"):
        kopt.warmup(fast, (X,))
    assert kopt.status(fast).calls == {"optimised": 0, "compiled": 0, "eager": 1}


def test_a_stance_that_forces_eager_shows_in_the_status_and_raises_nothing(path):
    fast = kopt.load(Net().eval(), path, on_miss="raise")
    with torch.compiler.set_stance("force_eager"), pytest.warns(kopt.FallbackWarning, match="force_eager"):
        fast(X)
    assert kopt.status(fast).calls["eager"] == 1


WAYS_OUT = """
import copy, os, sys, torch, kopt
model, x = torch.nn.Linear(6, 4).eval(), torch.randn(3, 6)
loaded = [kopt.load(model, "absent.kopt", disable=True), kopt.load(model, sys.argv[1])]
os.environ["KOPT_DISABLE"] = "1"
for fast in [*loaded, kopt.load(model, "absent.kopt"), copy.deepcopy(loaded[1])]:
    assert kopt.warmup(fast, (x,)).calls["compiled"] == 1
    kopt.refresh(fast)
assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
private = {name.rpartition(".")[2] for name in sys.modules if name.startswith("kopt._torch.")}
assert private <= {"serving", "compiled_module", "tensors"}, private
"""


def test_the_ways_out_never_import_the_code_that_patches_torch(tmp_path):
    bundle = bundle_for(nn.Linear(6, 4).eval(), (X,))
    evidence = bundle.evidence[0]
    elsewhere = structs.replace(evidence, environment=structs.replace(evidence.environment, torch="2.1.0"))
    path = saved(structs.replace(bundle, evidence=(elsewhere,)), tmp_path)
    subprocess.run([sys.executable, "-W", "ignore", "-c", WAYS_OUT, path], check=True)
