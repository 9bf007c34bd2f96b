import pytest
import torch

from kopt.graph import internals


@pytest.fixture
def without_code_generation(monkeypatch):
    """Routing and weights do not depend on Inductor's C++, which takes seconds a graph."""
    monkeypatch.setattr(internals, "inductor", lambda module, inputs, config: module.forward)
    torch.manual_seed(0)
    with torch.no_grad():
        yield
