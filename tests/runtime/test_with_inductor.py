"""What only Inductor's real output shows."""

import dataclasses
import os
import random
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
from stitching import MARKED_LINEAR, OFFSET, bundle_for, saved
from torch import nn
from torch.testing import assert_close

import kopt
from kopt._torch.building.provenance import recording_output
from kopt._torch.serving import inductor, tracing
from kopt._torch.serving.ops import tree_leaves
from kopt.runtime.compiler import Compiler
from kopt.runtime.load_options import LoadOptions
from kopt.runtime.server import BundleServer


@dataclasses.dataclass
class Step:
    y: torch.Tensor
    past: None = None


class Decoder(nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
        self.register_buffer("cache", torch.zeros(5, 4))

    def forward(self, x, position, mask=None):
        self.cache[position] = super().forward(x)
        return Step(self.cache.sum(0))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_a_cache_written_in_place_an_unaligned_input_and_a_replaced_bundle(tmp_path):
    x = torch.randn(7)[1:].view(1, 6)
    for sign in "+-":  # the second finds the first's code in Inductor's cache
        model, offset = Decoder().eval(), float(f"{sign}{OFFSET}")
        call = kopt.Call(x.clone(), torch.tensor([0]), mask=None)
        source = MARKED_LINEAR.replace(f" + {OFFSET}", "").replace("weight)\n", f"weight) {sign} {OFFSET}\n")
        fast = kopt.load(model, saved(bundle_for(model, call, source=source), tmp_path), on_miss="raise")
        row = nn.Linear.forward(model, x)[0] + offset
        for position in range(3):
            assert_close(fast(x, torch.tensor([position]), mask=None).y, row * (position + 1))
        assert_close(model.cache[:3], row.expand(3, 4))


@pytest.mark.parametrize(("frozen", "weight"), [(False, (4, 6)), (True, (6, 4))])
def test_weights_prepared_weights_and_caches_stay_static_for_cuda_graphs(tmp_path, monkeypatch, frozen, weight):
    seen = []

    def record(module, inputs, config):
        marks = (node.meta.get("tensor_dict", {}) for node in module.graph.find_nodes(op="placeholder"))
        seen.extend(
            (tuple(x.shape), "_dynamo_static_input_type" in mark) for x, mark in zip(inputs, marks, strict=True)
        )
        return module.forward

    model, call = Decoder().eval(), (torch.randn(1, 6), torch.tensor([0]))
    fast = kopt.load(model, saved(bundle_for(model, call), tmp_path), frozen=frozen)
    monkeypatch.setattr(inductor, "compile_graph", record)
    fast(*call)
    assert dict(seen) == {(1, 6): False, (1,): False, (5, 4): True, weight: True, (4,): True}


def test_a_server_writes_only_to_the_temporary_folder_and_opens_no_socket(tmp_path):
    script = """
        import os, sys, tempfile

        def forbid(event, args):
            writes = event == "os.mkdir" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
            if writes and isinstance(args[0], str | os.PathLike):
                path = os.path.abspath(args[0])
                assert path.startswith((folder, os.devnull)) or os.path.isdir(path), path
            assert event != "socket.connect", args

        folder = tempfile.gettempdir()
        sys.addaudithook(forbid)
        import torch, kopt

        fast = kopt.load(Decoder().eval(), sys.argv[1], on_miss="raise")
        assert kopt.warmup(fast, (torch.randn(1, 6), torch.tensor([0]))).applied
    """
    script = textwrap.dedent(script).replace(
        "import torch, kopt", "import torch, kopt\nfrom test_with_inductor import Decoder"
    )
    path = saved(bundle_for(Decoder().eval(), (torch.randn(1, 6), torch.tensor([0]))), tmp_path)
    folders = os.pathsep.join(map(str, Path(__file__).parents[:3]))
    env = os.environ | {"PYTHONPATH": folders, "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([sys.executable, "-c", script, path], cwd="/", env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("fn", "wrapped"), [(torch.neg, False), (torch.Tensor.neg_, True), (lambda x: (x.neg(), x[1:]), True)]
)
def test_the_wrapper_around_compiled_code_stays_where_it_has_writes_or_aliases_to_mend(fn, wrapped, monkeypatch):
    from torch._functorch._aot_autograd import runtime_wrappers

    made = mock.Mock(wraps=runtime_wrappers._create_runtime_wrapper)
    monkeypatch.setattr(runtime_wrappers, "_create_runtime_wrapper", made)
    x = torch.randn(4)
    module = tracing.trace_ops(lambda x: tree_leaves(fn(x)), [x])
    expected = tree_leaves(fn(x.clone()))
    assert_close(list(inductor.compile_aten(module, [x], (), {})(x)), expected)
    assert made.called == wrapped
    bundle = bundle_for(lambda x: fn(x), (x,))
    made.reset_mock()
    with torch.no_grad():  # a graph without replacements too
        expected = fn(x.clone())
        assert_close(
            BundleServer(model := lambda x: fn(x), Compiler(model, bundle, LoadOptions())).serve((x,), {}), expected
        )
    assert made.called == wrapped


SHRINKING = """
import torch

def prepare(weight, bias):
    return weight.T.contiguous(), bias[bias > 0]

def run(x, weight, bias):
    return x @ weight + bias.sum(0)
"""


def test_prepared_weights_are_checked_when_they_change_and_not_on_each_call(tmp_path):
    model, x = nn.Linear(8, 6).eval(), torch.randn(4, 8)
    model.bias.fill_(1)
    fast = kopt.load(model, saved(bundle_for(model, (x,), source=SHRINKING), tmp_path), on_miss="raise", frozen=True)
    with recording_output() as outputs:
        fast(x)
    assert len(re.findall(r"assert_size_stride\w*\(\(?arg", Path(outputs[-1].module.__file__).read_text())) == 1
    model.bias.data = -model.bias
    with pytest.raises(kopt.IncompatibleBundle, match="compiled for"):
        fast(x)


def test_a_stride_that_addresses_nothing_may_change_with_the_weights(tmp_path):
    source = "def prepare(w, b):\n    return w.contiguous(), b\ndef run(x, w, b):\n    return x @ w.T + b"
    model, x = nn.Linear(8, 1).eval(), torch.randn(4, 8)
    fast = kopt.load(model, saved(bundle_for(model, (x,), source=source), tmp_path), on_miss="raise")
    fast(x)
    model.weight.data = torch.randn(8, 1).T
    assert_close(fast(x), model(x))


def test_a_view_op_in_place_changes_only_the_name_that_it_is_called_on(tmp_path):
    source = "import torch\ndef run(x, w, b):\n    y = x @ w.T\n    z = y.detach()\n    z.t_()\n    return y @ z"
    model, x = nn.Linear(8, 4).eval(), torch.randn(4, 8)
    fast = kopt.load(model, saved(bundle_for(model, (x,), source=source), tmp_path), on_miss="raise")
    assert_close(fast(x), (y := x @ model.weight.T) @ y.T)


def test_a_range_serves_a_slice_at_any_offset_of_a_larger_tensor(tmp_path):
    model, table = torch.nn.Linear(6, 4).eval(), torch.randn(40, 6)
    bundle = bundle_for(model, (table[:5],), dynamic_shapes=({0: torch.export.Dim("rows", min=2, max=9)},))
    fast = kopt.load(model, saved(bundle, tmp_path), on_miss="raise")
    with torch.no_grad():
        for rows in (table[3:10], table[20:22], table[:9]):
            assert_close(fast(rows), model(rows) + OFFSET)


def test_a_random_number_from_python_reaches_the_kernels_as_it_was_drawn(tmp_path):
    """torch.compile itself reads half of this number's bytes."""

    class Jitter(nn.Linear):
        def forward(self, x):
            return super().forward(x) + random.uniform(1, 2) * x + random.randint(3, 9)

    model, x = Jitter(4, 4).eval(), torch.randn(3, 4)
    fast = kopt.load(model, saved(bundle_for(model, (x,), op="none"), tmp_path), on_miss="raise")
    fast(x)
    random.seed(0)
    found = fast(x)
    random.seed(0)
    assert_close(found, model(x))


class Growing(nn.Linear):
    def forward(self, x, cache):
        cache["keys"] = torch.cat([cache["keys"], super().forward(x).unflatten(1, (-1, 2)).transpose(0, 1)], -2)[:, -9:]


@pytest.mark.parametrize(("heads", "exclude"), [(2, ()), (1, ("r0",))])
def test_a_cache_that_a_call_fills_has_the_strides_that_the_next_call_was_recorded_with(tmp_path, heads, exclude):
    def steps(model, lengths=(3,)):
        for length in lengths:
            cache = {"keys": torch.empty(0)}
            model(torch.ones(length, 6), cache)
        return cache["keys"]

    model = Growing(6, 2 * heads).eval()
    bundle = bundle_for(model, lambda m: steps(m, (2, 5)))
    keys = steps(kopt.load(model, saved(bundle, tmp_path), on_miss="raise", exclude=exclude))
    assert_close(keys, steps(model) + OFFSET * (not exclude), check_stride=True)


def test_a_result_that_is_transposed_in_place_keeps_its_memory_order():
    def fn(x):
        return (x.t() * 2).t_().as_strided((4, 4), (2, 1)), torch.cat([x.new_empty(0), x.t()]).t_()

    x = torch.randn(5, 16)
    compiled = torch.compile(fn, backend=lambda module, inputs: inductor.compile_graph(module, inputs, {}))
    assert_close(compiled(x), fn(x), check_stride=True)
