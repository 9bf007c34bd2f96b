import pytest


@pytest.fixture(autouse=True)
def quick_assembly(request, monkeypatch):
    """A kernel that will not run need not be optimised. ptxas still checks it against the architecture."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("DISABLE_PTXAS_OPT", "1")
        monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
