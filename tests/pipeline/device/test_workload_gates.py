"""Gate 4's report on a whole workload."""

from types import SimpleNamespace

import pytest

from kopt.pipeline.device import workload_gates


@pytest.mark.parametrize(("given_ms", "frozen", "advice"), [(9.9, False, 0), (8.0, True, 1), (8.0, False, 2)])
def test_it_says_when_the_model_is_faster_without_the_bundle(monkeypatch, given_ms, frozen, advice):
    monkeypatch.setattr(workload_gates, "bundle_server", lambda fast: SimpleNamespace(uses_cuda_graphs=False))
    model = SimpleNamespace(spec=SimpleNamespace(model=given_ms), settings=SimpleNamespace(frozen=frozen))
    model.device = SimpleNamespace(type="cuda")
    runs = SimpleNamespace(model=model, sampler=lambda ms: lambda: ms)
    result = workload_gates._speed(runs, 10.0, 12.0)
    assert result.timing.speedup == 1.2 and f"takes {given_ms} ms" in result.detail
    assert ("faster than with this bundle" in result.detail) + ("try frozen" in result.detail) == advice
