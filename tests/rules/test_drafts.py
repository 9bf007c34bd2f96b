"""Rendering drafts, and nesting one in another."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from proposals import H100, whole_region

from kopt import rules
from kopt.bundle.allowlist import check_source
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import trace_function
from kopt.rules import kernel_files
from kopt.rules.draft import RETURN, Call, Draft, Function, Hook, Role, Variant
from kopt.rules.render import render

ROOT = Path(rules.__file__).parent
FILES = sorted(path for path in ROOT.glob("**/kernels/[!_]*.py") if path.stem != "hooks")


@pytest.fixture(scope="module")
def region():
    """Its inputs are the data `x0` and the weight `w1`."""
    return whole_region(trace_function(torch.mul, [torch.ones(3), torch.ones(3)], 1))


def result_of(draft, x, weight):
    replacement = LoadedReplacement(render(draft))
    return replacement.run([torch.tensor(x)], replacement.prepare([torch.tensor(weight)]))[0].item()


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parts[-3]}.{path.stem}")
def test_a_kernel_file_passes_the_allow_list_with_its_header_kept(region, path):
    name, own = ".".join(path.relative_to(ROOT).with_suffix("").parts), path.read_text()
    names = [name for name in kernel_files.HOOK_NAMES if f"def {name}(" not in own]
    plain = [Hook(x, [Function(x, ["v"], ["return v"])], [f"{x}_0"]) for x in names]
    text = render(Draft(region, "A test", kernels=[name], hooks=plain, run=["return x0 + 1"]))
    check_source(text)
    assert own.splitlines()[0].strip('"') in text


@pytest.mark.parametrize(("operands", "parameters"), [([], "out, slab"), (["e0", "e1"], "out, e0, e1, slab")])
def test_a_kernel_gets_a_parameter_for_each_operand_and_its_launcher_one_for_all(region, operands, parameters):
    hook = Hook("epilogue", [Function("epilogue", ["v"], ["return v"])], operands)
    text = render(Draft(region, "A test", kernels=["kernels.split_tiles"], hooks=[hook], run=["return x0"]))
    assert f"def finish(\n    total, bias, {parameters}, top" in text
    assert "*epilogue_args" in text


def stepping(region, step):
    """x * 2 * weight + step, with a generated function and a `prepare`."""
    function = Function("stepped", ["x"], [f"return x + {step}"], jit=False)
    draft = Draft(region, "A step", functions=[function], run=[Call("stepped", ["x0 * doubled"], RETURN)])
    draft.keep("doubled", "2 * w1")
    return draft


def test_nested_drafts_keep_their_own_functions_and_equal_ones_share_theirs(region):
    outer = Draft(region, "Three steps")
    for x, y, step in (("x0", "a", 1), ("a", "b", 100), ("b", "c", 1)):
        outer.add(stepping(region, step).nested([x], ["w1"], y, "{}"))
    outer.run.append("return c")
    assert result_of(outer, 1.0, 5.0) == ((1 * 10 + 1) * 10 + 100) * 10 + 1
    assert render(outer).count("_stepped(x):") == 2


def test_a_variant_differs_in_its_constants_even_where_it_is_nested(region):
    inner = Draft(region, "Adding", constants={"STEP": 1}, run=["return x0 + STEP"])
    outer = Draft(region, "Nesting", variant=Variant("with more", {"STEP": 7}))
    outer.add(inner.nested(["x0"], ["w1"], "y", "{}"))
    outer.run.append("return y")
    assert (result_of(outer, 1.0, 0.0), result_of(outer.varied(), 1.0, 0.0)) == (2, 8)
    assert outer.varied().summary == "Nesting, with more"


def test_a_draft_displaces_only_those_of_the_role_and_nodes_that_it_names(monkeypatch):
    def rule(graph):
        for number, role in ((1, Role.PRODUCT), (1, Role.LAYER), (2, Role.PRODUCT)):
            yield Draft(graph.region([number]), f"{role.name} at {number}", role=role, run=["return x0"])
        yield Draft(graph.region([1]), "better", displaces={Role.PRODUCT: [1]}, run=["return x0"])

    monkeypatch.setattr(rules, "RULES", {"test": rule})
    found = rules.propose(trace_function(lambda x: x.sin().cos(), [torch.ones(3)]), H100)
    assert [proposal.summary for proposal in found] == ["LAYER at 1", "PRODUCT at 2", "better"]


def test_rules_import_neither_torch_nor_triton():
    code = "import sys, kopt.rules; sys.exit('torch' in sys.modules or 'triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
