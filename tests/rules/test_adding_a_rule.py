"""The example in docs/rules.md."""

import re
from pathlib import Path

import pytest
import torch
from proposals import range_proposals
from torch.export import Dim

from kopt import Spec
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.gates.static import gate_open_sizes
from kopt.rules import RULES
from kopt.rules.reductions import kernels

PAGE = (Path(__file__).parents[2] / "docs/rules.md").read_text()
FILES = dict(re.findall(r"^```python\n# \S+/(\w+\.py)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))


def defined(file, name):
    exec(FILES[file], names := {})
    return names[name]


@pytest.fixture(autouse=True)
def added(tmp_path, monkeypatch):
    (tmp_path / "relu_rows.py").write_text(FILES["relu_rows.py"])
    monkeypatch.setattr(kernels, "__path__", [*kernels.__path__, str(tmp_path)])
    monkeypatch.setitem(RULES, "relu_sum", defined("relu_sum.py", "relu_sum"))


def test_the_example_passes_its_own_test():
    defined("test_relu_sum.py", "test_relu_sum")()


def test_the_example_serves_a_range():
    shapes = [{0: Dim("rows", min=2, max=9), 1: Dim("columns", min=2, max=50)}]
    spec = Spec(lambda x: x.relu().sum(-1), (torch.ones(3, 7),), dynamic_shapes=shapes)
    captured = CapturedModel(spec, Settings({}, 0, None, None))
    trace = captured.trace()
    (proposal,) = range_proposals(trace.calls[0], trace.target.environment)
    assert gate_open_sizes(captured, 0, proposal.source, ({"BLOCK": 256}, {}), [proposal.site]).status == "passed"
