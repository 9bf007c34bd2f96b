import pytest
import torch

from kopt._torch.serving import inductor


@pytest.fixture
def without_code_generation(monkeypatch):
    """Routing and weights do not depend on Inductor's C++, which takes seconds a graph."""
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)
    torch.manual_seed(0)
    with torch.no_grad():
        yield
