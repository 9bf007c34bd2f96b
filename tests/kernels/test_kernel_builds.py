"""Whole builds of a standalone kernel."""

import launchers
import pytest
import torch
from scripted_server import call, scripted_server
from stand_ins import randn
from torch.testing import assert_close

import kopt
from kopt.capture.spec_loader import load_spec
from kopt.spec import SpecRef

# A library call, which Inductor runs with no C++ to compile.
PRODUCT = "import torch\n\ndef run(a, b):\n    return a @ b\n"


def test_agents_are_shown_the_kernel_and_what_they_write_is_served(tmp_path):
    inputs, path = (randn(16, 16), randn(16, 16, seed=1)), tmp_path / "product.kopt"
    with scripted_server(lambda request: call("submit", {"source": PRODUCT, "summary": "one product"})) as server:
        options = {"llm_url": server.url, "llm_model": "m", "iterations": 0, "memory": False}
        built = kopt.build(launchers.product, inputs, path, work_dir=str(tmp_path / "work"), workers=1, **options)
    assert any("def product_kernel(" in request.text for request in server.requests)
    assert [gate.status for gate in built.evidence[0].gates] == ["passed"] * 4
    (placement,) = built.stitch.calls[0].graphs[0].placements
    assert [(launch.kind, launch.ops) for launch in placement.displaces] == [("triton", ("product_kernel",))]
    assert_close(kopt.load(launchers.product, path, on_miss="raise")(*inputs), inputs[0] @ inputs[1])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["matmul", "softmax", "helion_norm"])
def test_an_example_kernel_builds_loads_and_verifies_with_no_llm(name, tmp_path):
    if name == "helion_norm":
        pytest.importorskip("helion")
    spec, path = load_spec(SpecRef(f"example:{name}", device="cuda"), 0), tmp_path / "kernel.kopt"
    built = kopt.build(spec.model, spec.inputs, path, work_dir=str(tmp_path / "work"))
    assert [one.origin for one in built.stitch.replacements] in (["rule:block_sizes"], ["rule:launch_options"])
    for model in (spec.model, None) if name == "helion_norm" else (spec.model,):
        fast = kopt.load(model, path, strict=True, on_miss="raise")
        assert kopt.warmup(fast, spec.inputs).applied
        assert_close(fast(*spec.inputs), spec.model(*spec.inputs), rtol=2e-3, atol=2e-3 if name == "matmul" else 1e-7)
    assert kopt.verify(spec.model, spec.inputs, path, accuracy_only=True).passed


@pytest.mark.gpu
def test_a_model_with_an_autotuned_kernel_and_one_that_writes_in_place_builds(tmp_path):
    linear = torch.nn.Linear(512, 512).cuda().requires_grad_(False)

    def model(x):
        return launchers.add_in_place(launchers.autotuned(linear(x)), x)

    x, path = torch.randn(4096, 512, device="cuda"), tmp_path / "model.kopt"
    built = kopt.build(model, (x,), path, work_dir=str(tmp_path / "work"), speed_gate=False)
    displaced = {x.ops for p in built.stitch.calls[0].graphs[0].placements for x in p.displaces}
    assert {("leaky_kernel",), ("add_kernel",)} <= displaced
    assert_close(kopt.load(model, path, on_miss="raise")(x), model(x), rtol=1e-4, atol=1e-4)
