import sys

import pytest
import torch

from kopt.capture.spec_loader import load_spec
from kopt.errors import ResourceError, SpecError
from kopt.spec import SpecRef, as_calls

CONVENTION = """import torch

class Model(torch.nn.Linear):
    pass

def get_inputs():
    return [torch.randn(2, 3)]

def get_init_inputs():
    return [3, 4]
"""
FACTORY = "import torch\ndef make(width):\n    return torch.nn.Linear(width, 1), (torch.ones(width),)\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(content, text="spec.py", seed=0, **args):
        (tmp_path / "spec.py").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_spec(SpecRef(text, "cpu", args), seed)

    return load


def test_the_convention_gives_a_seeded_model_in_eval_mode(load):
    first, again, other = (load(CONVENTION, seed=seed) for seed in (0, 0, 1))
    assert not first.model.training and isinstance(first.inputs, tuple)
    assert torch.equal(first.model(*first.inputs), again.model(*again.inputs))
    assert not torch.equal(first.model.weight, other.model.weight)


def test_a_file_from_windows_loads(load):
    assert load(b"\xef\xbb\xbf" + CONVENTION.replace("\n", "\r\n").encode()).model.out_features == 4


def test_an_edit_of_the_same_size_is_seen(load):
    assert [load(CONVENTION.replace("3, 4", f"3, {n}")).model.out_features for n in (4, 5)] == [4, 5]


def test_a_file_imports_its_neighbour_from_any_folder(load, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "neighbour_of_a_spec.py").write_text(CONVENTION)
    (tmp_path / "deep" / "other.py").write_text("from neighbour_of_a_spec import *\n")
    assert load("", "deep/other.py").model.out_features == 4


def test_a_factory_takes_arguments_and_is_used_as_returned(load, tmp_path):
    (tmp_path / "module_with_a_factory.py").write_text(FACTORY)
    for text in ("spec.py:make", "module_with_a_factory:make"):
        model = load(FACTORY, text, width=5).model
        assert model.in_features == 5 and model.training


@pytest.mark.parametrize(
    ("content", "text", "args", "message"),
    [
        ("", "absent.py", {}, "absent.py does not exist"),
        ("", "no spec", {}, "is not a SPEC"),
        ("", "example:absent", {}, "Known: example:encoder"),
        ("", "absent_module:make", {}, "No module named 'absent_module'"),
        ("Model = 1", "spec.py", {}, "does not define get_inputs, get_init_inputs"),
        ("\ndef broken(:", "spec.py", {}, r"SyntaxError.*spec\.py, line 2"),
        ("\n\n1 / 0", "spec.py", {}, r"ZeroDivisionError.*spec\.py, line 3"),
        ("raise SystemExit(3)", "spec.py", {}, "SystemExit: 3"),
        (CONVENTION, "spec.py", {"width": 1}, "--arg is for a factory"),
        (FACTORY, "spec.py:absent", {}, "no function 'absent'"),
        (FACTORY, "spec.py:make", {}, "missing a required argument: 'width'"),
        (FACTORY, "spec.py:make", {"width": 1, "depth": 2}, "unexpected keyword argument 'depth'"),
        ("def make():\n    return 1", "spec.py:make", {}, r"Return \(model, inputs\)"),
    ],
)
def test_a_bad_spec_gives_one_line(load, content, text, args, message):
    with pytest.raises(SpecError, match=message) as caught:
        load(content, text, **args)
    assert "\n" not in str(caught.value)


def test_cuda_is_never_swapped_for_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ResourceError, match="no GPU"):
        load_spec(SpecRef("example:encoder", "cuda"), 0)


@pytest.mark.parametrize("inputs", [[], torch.ones(1), [torch.ones(1)], {0: 1}])
def test_inputs_that_are_no_calls_are_refused(inputs):
    with pytest.raises(SpecError, match="Give"):
        as_calls(inputs)
