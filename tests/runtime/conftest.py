import fake_graphs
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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """For tests of replay. On a CPU, CUDA graphs are faked and Inductor is left out."""
    if request.param == "cpu":
        fake_graphs.install(monkeypatch)
    torch.manual_seed(0)
    with torch.no_grad():
        yield request.param
