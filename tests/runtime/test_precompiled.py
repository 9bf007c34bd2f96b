"""Precompiled code serves where it fits, under the same rules as code compiled from source, and says so where not.

All but one of the models are matrix products alone, for which Inductor needs no C++ compiler.
"""

import contextlib
import inspect
import json
import logging
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from msgspec import structs
from stitching import OFFSET, bundle_for, saved
from torch import nn

import kopt
from kopt._torch.building import saving
from kopt._torch.serving import compiled_code, graph_identity, inductor
from kopt._torch.serving.dynamo import compile_isolated
from kopt.bundle.precompiled import parts, with_part
from kopt.bundle.reader import read_bundle
from kopt.bundle.signing import Signer
from kopt.bundle.writer import write_bundle
from kopt.capture.schema import Settings
from kopt.errors import FallbackWarning
from kopt.pipeline.device.jobs import Precompile
from kopt.pipeline.device.models import holding
from kopt.runtime import compiler
from kopt.spec import Spec
from kopt_cli.text.bundles import inspected

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def precompiled(model, inputs, bundle):
    with holding(Spec(model, inputs), Settings(bundle.stitch.compile, 0, None)) as subject:
        made = Precompile(subject, bundle).execute()
    assert made.left_out == ()
    return with_part(bundle, made.machine, made.code)


@pytest.fixture(scope="module")
def bundle():
    model = nn.Linear(8, 6).eval()
    return precompiled(model, (X,), bundle_for(model, (X,)))


def pinned(model, bundle, folder, **arguments):
    return kopt.load(model, folder / "model.kopt", sha256=write_bundle(bundle, folder / "model.kopt"), **arguments)


@pytest.mark.parametrize("frozen", [False, True])
def test_precompiled_code_serves_only_the_mode_of_its_build(bundle, tmp_path, frozen):
    fast = pinned(model := nn.Linear(8, 6).eval(), bundle, tmp_path, frozen=frozen)
    torch.testing.assert_close(fast(X), model(X) + OFFSET)
    status = kopt.status(fast)
    assert (status.graphs["from_source"], len(status.not_precompiled)) == (frozen, frozen)


PRUNING = """
import torch

def prepare(weight, bias):
    live = torch.arange(8)[weight.any(0)]
    return weight[:, live].T.contiguous(), live, bias

def run(x, weight, live, bias):
    return x[:, live] @ weight + bias
"""


def test_a_checkpoint_that_prepares_into_other_shapes_than_the_codes_is_refused(tmp_path):
    pruned, dense = nn.Linear(8, 6).eval(), nn.Linear(8, 6).eval()
    pruned.weight[:, 4:] = 0
    bundle = precompiled(pruned, (X,), bundle_for(pruned, (X,), source=PRUNING, frozen=True))
    fast = pinned(dense, bundle, tmp_path, frozen=True)
    with pytest.raises(kopt.IncompatibleBundle, match=r"\[8, 6\].* compiled for .*\[4, 6\]"):
        fast(X)


@contextlib.contextmanager
def no_compiler():
    with mock.patch.object(inductor, "compile_graph", None), mock.patch.object(compiler, "trace", None):
        yield


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_another_checkpoint_is_served_without_a_trace_or_a_compiler(bundle, tmp_path, mode):
    model = nn.Linear(8, 6).eval().requires_grad_(False)
    fast = pinned(model, bundle, tmp_path, strict=True)
    with no_compiler(), mode():
        torch.testing.assert_close(fast(X), model(X) + OFFSET)
    status = kopt.status(fast)
    assert (status.applied, status.graphs) == (("r0",), {"precompiled": 1, "from_source": 0})
    assert status.not_precompiled == ()


def test_precompiled_code_follows_the_weights(bundle, tmp_path):
    model = nn.Linear(8, 6).eval()
    fast = pinned(model, bundle, tmp_path)
    with no_compiler():
        kopt.warmup(fast, (X,))
        for assign in (False, True):
            model.load_state_dict(nn.Linear(8, 6).state_dict(), assign=assign)
            torch.testing.assert_close(fast(X), model(X) + OFFSET)


def test_no_pickle_is_read_without_a_pin_or_a_trusted_key(bundle, tmp_path, without_code_generation):
    model = nn.Linear(8, 6).eval()
    with mock.patch.object(compiled_code, "pickle") as pickle, mock.patch.object(compiled_code, "install") as install:
        fast = kopt.load(model, saved(bundle, tmp_path))
        torch.testing.assert_close(fast(X), model(X) + OFFSET)
    assert pickle.mock_calls == install.mock_calls == []
    assert "sha256= or trusted_keys=" in kopt.status(fast).not_precompiled[0]


def test_a_trusted_key_unlocks_the_code_of_a_signed_bundle(bundle, tmp_path):
    ed25519 = pytest.importorskip("cryptography.hazmat.primitives.asymmetric.ed25519")
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

    key = ed25519.Ed25519PrivateKey.generate()
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
    write_bundle(bundle, tmp_path / "model.kopt", Signer(private))
    fast = kopt.load(nn.Linear(8, 6).eval(), tmp_path / "model.kopt", trusted_keys=[public])
    assert kopt.warmup(fast, (X,)).graphs == {"precompiled": 1, "from_source": 0}


def changed_part(bundle, code=None, **changes):
    [(machine, own)] = parts(bundle)
    return with_part(structs.replace(bundle, precompiled={}), structs.replace(machine, **changes), code or own)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"python": "2.7"}, "2.7 there. To renew it: kopt verify"),
        ({"processor": "another"}, "the CPU's features"),
        ({"code": b"junk"}, "cannot read it"),
    ],
)
def test_a_part_that_does_not_fit_gives_way_to_the_source(bundle, tmp_path, without_code_generation, changes, words):
    model = nn.Linear(8, 6).eval()
    fast = pinned(model, changed_part(bundle, **changes), tmp_path, strict=True)
    torch.testing.assert_close(fast(X), model(X) + OFFSET)
    assert kopt.status(fast).graphs == {"precompiled": 0, "from_source": 1}
    assert words in kopt.status(fast).not_precompiled[0]


def test_code_is_not_used_for_a_source_that_it_was_not_made_from(bundle, tmp_path, without_code_generation):
    model = nn.Linear(8, 6).eval()
    edited = structs.replace(bundle, sources={"r0": bundle.sources["r0"].replace(str(OFFSET), "7.0")})
    fast = pinned(model, edited, tmp_path)
    torch.testing.assert_close(fast(X), model(X) + 7)
    assert "other replacements" in kopt.status(fast).not_precompiled[0]


def test_an_excluded_replacement_does_not_come_back_precompiled(bundle, tmp_path, without_code_generation):
    model = nn.Linear(8, 6).eval()
    fast = pinned(model, bundle, tmp_path, exclude="r0")
    torch.testing.assert_close(fast(X), model(X))
    assert "exclude" in kopt.status(fast).not_precompiled[0]


def test_an_edited_model_falls_back(bundle, tmp_path, without_code_generation):
    model = nn.Linear(8, 6).eval()
    model.register_forward_hook(lambda module, args, y: y * 2)
    fast = pinned(model, bundle, tmp_path)
    with pytest.warns(FallbackWarning, match="not among the bundle's"):
        torch.testing.assert_close(fast(X), model(X))


def key_of(fn, *args, dynamic=False):
    keys = []

    def backend(module, inputs):
        try:
            keys.append(graph_identity.graph_key(module, inputs, ()))
        except graph_identity.NotPortable as error:
            keys.append(str(error))
        return module.forward

    compile_isolated(fn, backend, dynamic)(*args)
    return keys[-1]


def test_a_key_tells_apart_all_that_compiled_code_builds_in():
    def add(a, b, alpha=2):
        return a.add_(b, alpha=alpha)

    def parameters(*tensors):
        return [nn.Parameter(x, requires_grad=False) for x in tensors]

    a, b, flat = torch.ones(4), torch.ones(4), torch.ones(12)
    others = [(a, b, 3), (a, b, 2.0), (a, b.double()), (a, flat[::3]), (a, flat[1:5]), (flat[:4], flat[:4])]
    others += [parameters(a, b), parameters(flat[:4], flat[:4])]
    keys = [key_of(add, *args) for args in [(a, b), *others]]
    assert len(set(keys)) == len(keys)
    assert key_of(lambda x, y: x.add_(y, alpha=2), b, a) == keys[0]
    assert key_of(add, *parameters(flat[:4], flat[4:8])) == keys[-2]
    assert "float that varies" in key_of(lambda x, scale: x * scale, a, 0.5, dynamic=True)


def test_kernels_are_loaded_under_the_launch_settings_that_they_were_gated_with(tmp_path):
    from torch._inductor.output_code import CompiledFxGraph

    model, name, seen = nn.Linear(8, 6).eval(), "static_launch_user_defined_triton_kernels", []
    with mock.patch.object(inductor, "_launch_settings", return_value={name: True}):
        fast = pinned(model, precompiled(model, (X,), bundle_for(model, (X,))), tmp_path)
    load = CompiledFxGraph.after_deserialization

    def watched(*args):
        seen.append(getattr(torch._inductor.config, name))
        return load(*args)

    with mock.patch.object(CompiledFxGraph, "after_deserialization", watched), no_compiler():
        fast(X)
    assert seen == [True]


@pytest.mark.filterwarnings("ignore::kopt.errors.FallbackWarning")
@pytest.mark.parametrize(
    ("context", "words"),
    [
        (lambda: torch.autocast("cpu"), "autocast"),
        (lambda: torch._inductor.config.patch(epilogue_fusion=False), "Inductor's epilogue_fusion"),
        (lambda: mock.patch.object(compiled_code, "restore", side_effect=OSError("no room")), "no room"),
        (lambda: mock.patch.object(graph_identity, "graph_key", side_effect=KeyError("moved")), "moved"),
        (lambda: mock.patch.object(graph_identity, "guards_hold", side_effect=NameError("t3")), "t3"),
    ],
)
def test_status_names_what_kept_a_graph_from_its_code(bundle, tmp_path, without_code_generation, context, words):
    fast = pinned(nn.Linear(8, 6).eval(), bundle, tmp_path)
    with context():
        status = kopt.warmup(fast, (X,))
    assert status.graphs["precompiled"] == 0
    assert words in status.not_precompiled[0]


def test_a_range_is_precompiled_whole_with_the_baseline_for_its_small_sizes(tmp_path):
    model = nn.Linear(8, 6).eval()
    ranged = bundle_for(model, (X,), dynamic_shapes=({0: torch.export.Dim("batch", min=2, max=40)},))
    calls = tuple(structs.replace(call, least=4) for call in ranged.stitch.calls)
    ranged = structs.replace(ranged, stitch=structs.replace(ranged.stitch, calls=calls))
    fast = pinned(model, precompiled(model, (X,), ranged), tmp_path, on_miss="eager")
    with no_compiler():
        for batch in (17, 2, 3, 4, 40):
            x = torch.randn(batch, 8)
            torch.testing.assert_close(fast(x), model(x) + OFFSET * (batch >= 4))
        with pytest.warns(FallbackWarning):
            fast(torch.randn(41, 8))
    assert kopt.status(fast).graphs == {"precompiled": 2, "from_source": 0}


class Stateful(nn.Linear):
    """It has a constant, writes a buffer, and returns a view of its input, which needs AOTAutograd's wrapper."""

    def __init__(self):
        super().__init__(8, 2)
        self.register_buffer("total", torch.zeros(4, 2))

    def forward(self, x):
        self.total += super().forward(x) * torch.tensor([1.0, 2.0])
        return self.total * 2, x[1:]


def test_a_new_process_needs_no_cache_and_no_cpp_compiler(tmp_path):
    model = Stateful().eval()
    digest = write_bundle(precompiled(model, (X,), bundle_for(model, (X,))), tmp_path / "model.kopt")
    assert not model.total.any()
    script = f"""
import torch, kopt
from torch import nn
{inspect.getsource(Stateful)}
model, x = Stateful().eval().requires_grad_(False), torch.randn(4, 8)
fast = kopt.load(model, {str(tmp_path / "model.kopt")!r}, sha256={digest!r})
with torch.no_grad():
    _, (y, view) = fast(x), fast(x)
torch.testing.assert_close(y, 4 * (nn.Linear.forward(model, x) + {OFFSET}) * torch.tensor([1.0, 2.0]))
assert view.data_ptr() == x[1:].data_ptr()
print(kopt.status(fast).to_json())
"""
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty"), "CXX": str(tmp_path / "absent")}
    with mock.patch.dict("os.environ", env):
        done = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True)
    assert json.loads(done.stdout) == {
        "applied": ["r0"],
        "fallbacks": [],
        "calls": {"optimised": 2, "compiled": 0, "eager": 0},
        "sha256": digest,
        "graphs": {"precompiled": 1, "from_source": 0},
        "not_precompiled": [],
        "frozen": False,
        "replayed": 0,
        "replay_bytes": 0,
        "not_replayed": [],
    }


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_new_process_compiles_and_tunes_nothing_on_a_gpu(tmp_path, mode):
    make = "nn.Sequential(nn.Linear(64, 512), nn.LayerNorm(512), nn.Softmax(-1), nn.Linear(512, 8)).cuda().eval()"
    model, x = eval(make), torch.randn(256, 64, device="cuda")
    source = (Path(__file__).parents[2] / "benchmarks/replacements/softmax.py").read_text()
    bundle = bundle_for(model, (x,), "_softmax", source, {"mode": mode})
    digest = write_bundle(precompiled(model, (x,), bundle), tmp_path / "model.kopt")
    script = f"""
import torch, kopt
from torch import nn
from torch._inductor.runtime.benchmarking import benchmarker
from triton.backends.nvidia.compiler import CUDABackend
benchmarker.benchmark_gpu = CUDABackend.add_stages = None
model, x = {make}, torch.randn(256, 64, device="cuda")
fast = kopt.load(model, {str(tmp_path / "model.kopt")!r}, sha256={digest!r}, strict=True)
with torch.no_grad():
    for _ in range(4):
        torch.testing.assert_close(fast(x), model(x))
assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
print(kopt.status(fast).to_json())
"""
    env = {name: str(tmp_path / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    with mock.patch.dict("os.environ", env):
        done = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True)
    status = json.loads(done.stdout)
    assert (status["graphs"], status["not_precompiled"]) == ({"precompiled": 1, "from_source": 0}, [])


def test_triton_s_files_are_found_again_in_another_cache(tmp_path, monkeypatch):
    from triton.runtime.cache import get_cache_manager

    key, cpu = "ab" * 32, torch.device("cpu")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "build"))
    get_cache_manager("cd" * 32).put(b"a config that lost", "other.cubin")
    with saving.collecting(cpu) as binaries:
        cache = get_cache_manager(key)
        cache.put_group("kernel.json", {"kernel.cubin": cache.put(b"binary", "kernel.cubin")})
    assert len(binaries.triton) == 2
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "server"))
    with mock.patch.object(compiled_code, "threading"):
        compiled_code.install(binaries, cpu)
    [found] = (tmp_path / "server").glob("*/kernel.cubin")
    assert get_cache_manager(key).get_group("kernel.json") == {"kernel.cubin": str(found)}
    assert found.read_bytes() == b"binary"


@pytest.fixture
def stamped(bundle, tmp_path):
    """Stamps a bundle that has another machine's part and no replacements, which would need a worker."""
    model = nn.Linear(8, 6).eval()
    baseline = structs.replace(bundle_for(model, (X,), op="none"), precompiled=bundle.precompiled)
    old, new = saved(changed_part(baseline, python="2.7"), tmp_path), tmp_path / "new.kopt"

    def stamp(stamp_to=new):
        assert kopt.verify(model, (X,), old, accuracy_only=True, stamp_to=stamp_to, precompile=True, workers=1).passed
        assert read_bundle(old).bundle.precompiled.items() <= read_bundle(new).bundle.precompiled.items()
        return kopt.inspect(new)

    return stamp


def test_a_stamp_adds_this_machine_s_part_to_the_others(stamped):
    with pytest.raises(kopt.KoptError, match="--stamp"):
        stamped(stamp_to=None)
    new, model = stamped(), nn.Linear(8, 6).eval()
    assert len(new.precompiled) == 2
    assert "Python 2.7" in "".join(inspected(new))
    with no_compiler():
        torch.testing.assert_close(kopt.load(model, new.path, sha256=new.sha256)(X), model(X))


@pytest.mark.parametrize(
    ("module", "name", "fault", "words"),
    [
        (compiled_code, "restore", {"return_value": lambda *args: [torch.zeros(4, 6)]}, "failed the model gate"),
        (saving, "collecting", {"side_effect": KeyError("moved")}, "KeyError: 'moved'"),
    ],
)
def test_code_that_is_wrong_or_cannot_be_saved_is_left_out_and_nothing_else_is_lost(
    stamped, capfd, module, name, fault, words
):
    with mock.patch.object(module, name, **fault):
        assert len(stamped().precompiled) == 1
    assert words in capfd.readouterr().err


def test_loads_compiles_and_fallbacks_are_logged(bundle, tmp_path, caplog, without_code_generation):
    with caplog.at_level(logging.INFO, "kopt"), pytest.warns(FallbackWarning):
        fast = kopt.load(nn.Linear(8, 6).eval(), saved(structs.replace(bundle, precompiled={}), tmp_path))
        kopt.warmup(fast, [(X,), (X[:3],), (X[:3],)])
    logged = [(one.levelname, one.message.split()[0]) for one in caplog.records if one.name == "kopt"]
    assert logged == [("INFO", "Loaded"), ("INFO", "Compiled"), ("WARNING", "argument"), ("INFO", "Compiled")]


def test_no_call_goes_uncounted_under_threads(bundle, tmp_path):
    fast = pinned(nn.Linear(8, 6).eval(), bundle, tmp_path)
    call = torch.no_grad()(lambda: [fast(X) for _ in range(300)])
    threads = [threading.Thread(target=call) for _ in range(4)]
    interval = sys.getswitchinterval()
    call()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert kopt.status(fast).calls == {"optimised": 1500, "compiled": 0, "eager": 0}
