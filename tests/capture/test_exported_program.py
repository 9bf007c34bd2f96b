import zipfile

import pytest
import stitching
import torch
from torch.export import Dim

import kopt
from kopt._torch.serving import inductor
from kopt.capture.dynamic_shapes import range_from_shapes
from kopt.capture.spec_loader import load_spec
from kopt.errors import SpecError
from kopt.spec import SpecRef, spec_name, spec_origin


class Pooled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).mean(1)


class Nested(torch.nn.Module):
    def forward(self, more, scale, x, *, mask):
        return x.sum() * scale + more["twice"].sum() + more["fixed"].sum() + mask.sum()


def saved(path, model, args, kwargs=None, shapes=None):
    torch.export.save(torch.export.export(model.eval(), args, kwargs, dynamic_shapes=shapes), path)
    return str(path)


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    """Its length has no upper bound."""
    batch, length = Dim("batch", min=1, max=16), Dim("length")
    args = {"twice": torch.ones(8), "fixed": torch.ones(3)}, 3, torch.ones(4, 5)
    shapes = {
        "more": {"twice": {0: 2 * batch}, "fixed": None},
        "scale": None,
        "x": (batch, length),
        "mask": [length + 1],
    }
    return saved(tmp_path_factory.mktemp("nested") / "m.pt2", Nested(), args, {"mask": torch.ones(6)}, shapes)


def range_of(path, **args):
    spec = load_spec(SpecRef(path, None, args), 0)
    found = range_from_shapes(spec.dynamic_shapes, spec.model, spec.inputs)
    shapes = {argument.path: argument.tensor.shape for argument in found.arguments if argument.tensor}
    return shapes, {bound.name: (bound.min, bound.max) for bound in found.bounds}


def rewritten(path, to, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(to, "w") as new:
        for name in old.namelist():
            new.writestr(*change(name, old.read(name)))
    return str(to)


def test_a_bundle_serves_the_loaded_program_over_its_range(tmp_path, monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)  # it is slow
    path = saved(tmp_path / "m.pt2", Pooled(32, 48), (torch.randn(2, 7, 32),), shapes=[{1: Dim("n", min=5, max=9)}])
    spec = load_spec(SpecRef(path), 0)
    bundle = stitching.bundle_for(spec.model, spec.inputs, dynamic_shapes=spec.dynamic_shapes)

    model = torch.export.load(path).module()
    fast = kopt.load(model, stitching.saved(bundle, tmp_path), strict=True, on_miss="raise")
    with torch.no_grad():
        for x in (torch.randn(2, length, 32) for length in (5, 9)):
            torch.testing.assert_close(fast(x), model(x) + stitching.OFFSET)


def test_dimensions_are_named_for_an_input_and_keep_their_relations(nested):
    shapes, bounds = range_of(nested, x_1=40)
    assert shapes == {"0.fixed": (3,), "0.twice": ("2*x_0",), "2": ("x_0", "x_1"), "mask": ("x_1+1",)}
    assert bounds == {"x_0": (1, 16), "x_1": (1, 40)}


def test_a_dimension_can_be_narrowed_or_held_at_the_example_s_size(nested):
    shapes, bounds = range_of(nested, x_0=[2, 8], x_1="static")
    assert (shapes["2"], shapes["mask"], bounds) == (("x_0", 5), (6,), {"x_0": (2, 8)})
    assert load_spec(SpecRef(nested, None, {"x_0": "static", "x_1": "static"}), 0).dynamic_shapes is None


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, "no upper bound on x_1.*--arg x_1=MAX"),
        ({"length": 9}, "no dimension 'length'.*are x_0, x_1"),
        ({"x_1": 4}, "holds the example's size, 5"),
        ({"x_1": 9, "x_0": 17}, r"allows \(1 to 16\)"),
        ({"x_1": "long"}, r"upper bound, \[MIN,MAX\], another dimension or static"),
        ({"x_1": "x_0"}, "equal in the example, where they are 5 and 4"),
        ({"import": "absent_library"}, "No module named 'absent_library'"),
    ],
)
def test_bad_bounds_say_what_to_give(nested, args, message):
    with pytest.raises(SpecError, match=message):
        load_spec(SpecRef(nested, None, args), 0)


def test_a_size_that_is_only_a_multiple_must_be_held(tmp_path):
    shapes = [{0: Dim.AUTO, 1: 2 * Dim("half", min=2, max=8)}]
    path = saved(tmp_path / "m.pt2", Pooled(4, 4), (torch.ones(3, 6, 4),), shapes=shapes)
    with pytest.raises(SpecError, match="--arg x_1=static"):
        range_of(path, x_0=8)
    assert range_of(path, x_0=[1, 8], x_1="static") == ({"0": ("x_0", 6, 4)}, {"x_0": (1, 8)})


def test_dimensions_that_torch_left_apart_can_be_tied(tmp_path):
    args, auto = ({"twice": torch.ones(8), "fixed": torch.ones(3)}, 3, torch.ones(4, 5)), {0: Dim.AUTO}
    shapes = {"more": {"twice": None, "fixed": None}, "scale": None, "x": auto, "mask": auto}
    path = saved(tmp_path / "m.pt2", Nested(), args, {"mask": torch.ones(4)}, shapes)
    shapes, bounds = range_of(path, x_0=8, mask_0="x_0")
    assert (shapes["2"], shapes["mask"], bounds) == (("x_0", 5), ("x_0",), {"x_0": (2, 8)})


def test_a_program_stays_on_its_own_device(nested, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "manual_seed", lambda seed: None)
    with pytest.raises(SpecError, match="was exported on cpu"):
        load_spec(SpecRef(nested, "cuda", {"x_1": 9}), 0)


def test_a_program_without_example_inputs_is_refused(nested, tmp_path):
    program = torch.export.load(nested)
    program.example_inputs = None
    torch.export.save(program, tmp_path / "bare.pt2")
    with pytest.raises(SpecError, match="has no example inputs"):
        load_spec(SpecRef(str(tmp_path / "bare.pt2")), 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name, data: (name, data[:50] if name.endswith("model.json") else data), "cannot load.*JSONDecodeError"),
        (lambda name, data: (name, data.replace(b"builtins.dict", b"library.Output")), r"library\.Output.*import="),
        (lambda name, data: (name.replace("models/", "data/aotinductor/"), data), "only code that AOTInductor"),
    ],
)
def test_a_program_that_torch_cannot_load_gives_the_cause(nested, tmp_path, change, message):
    with pytest.raises(SpecError, match=message) as caught:
        load_spec(SpecRef(rewritten(nested, tmp_path / "bad.pt2", change)), 0)
    assert "\n" not in str(caught.value)


def test_a_file_that_is_cut_short_or_absent_is_refused(nested, tmp_path):
    with open(nested, "rb") as file:
        (tmp_path / "cut.pt2").write_bytes(file.read(2000))
    for name, message in (("cut.pt2", "is damaged"), ("absent.pt2", "does not exist")):
        with pytest.raises(SpecError, match=message):
            load_spec(SpecRef(str(tmp_path / name)), 0)


def test_a_program_is_known_by_its_content_wherever_it_lies(nested, tmp_path):
    same, moved = (rewritten(nested, tmp_path / name, lambda *member: member) for name in ("a.pt2", "b.pt2"))
    with open(same, "rb") as source, open(moved, "wb") as copy:
        copy.write(source.read())
    assert spec_origin(same) == spec_origin(moved) != spec_origin(nested)
    assert spec_name(moved) == "b.pt2"
