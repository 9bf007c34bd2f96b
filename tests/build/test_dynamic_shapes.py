"""One real build over a range of sizes, served and verified."""

import pytest
import torch
from msgspec.structs import replace
from torch.export import Dim

import kopt
from kopt.bundle.reader import read_bundle
from kopt.bundle.writer import write_bundle
from kopt.runtime.load import bundle_server


class Pooled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).mean(1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_bundle_serves_the_whole_range_with_no_recompile(tmp_path, device):
    with torch.device(device):
        model, other, x = Pooled(32, 48).eval(), Pooled(32, 48).eval(), torch.randn(2, 7, 32)
    path, shapes = tmp_path / "model.kopt", {"x": {1: Dim("length", min=5, max=9)}}
    options = {"speed_gate": False, "quiet": True, "work_dir": tmp_path}
    built = kopt.build(model, (x,), path, dynamic_shapes=shapes, **options)
    assert {gate.sizes["length"] for gate in built.evidence[0].gates if gate.gate == "model"} == {5, 7, 9}
    assert kopt.verify(other, (x[:, :6].contiguous(),), path, accuracy_only=True, quiet=True).passed

    bundle = read_bundle(path).bundle
    calls = tuple(replace(call, least=7) for call in bundle.stitch.calls)
    write_bundle(replace(bundle, stitch=replace(bundle.stitch, calls=calls)), path)
    fast = kopt.load(other, path, on_miss="eager")
    before = kopt.warmup(fast, (x,)).calls
    with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile"), pytest.warns(match="length 4 is under"):
        for length in range(4, 11):
            given = torch.randn(2, length, 32, device=device)
            torch.testing.assert_close(fast(given), other(given))
    paths = {name: count - before[name] for name, count in kopt.status(fast).calls.items()}
    assert paths == {"optimised": 3, "compiled": 2, "eager": 2}
    assert bundle_server(fast).store.nbytes > 0 and vars(x) == {}
