"""Work that several sites of one replacement would repeat."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.rehearsal import full
from kopt._torch.serving.tracing import trace_ops
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.stitch import Patch, stitch
from kopt.rules import propose
from kopt.runtime.stitching import PlacedReplacement
from kopt.spec import Spec
from tests.proposals import H100


def from_the_table(x, table):
    return x * table.exp().add_(1)


def written_with_data(x, table):
    made = table.exp()
    made[:2] += x[:2]
    return x * made


def written_after_a_read(x, table):
    made = table.exp()
    return x * made + made.add_(1)


def returned(x, table):
    return table.exp()


@pytest.mark.parametrize(
    ("run", "count"), [(from_the_table, 2), (written_with_data, 4), (written_after_a_read, 4), (returned, 4)]
)
def test_only_what_no_site_changes_is_computed_once_for_each_table(run, count):
    def model(x, first, second):
        return [x := torch.add(x, table) for table in (first, second, first, second)]

    tensors = torch.randn(3, 4).unbind()
    module, traced = make_fx(model)(*tensors), trace_ops(lambda *x: (run(*x),), tensors[:2])
    sites = module.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
    stitched = stitch(module, [Patch(traced, site.args, [site], 0) for site in sites])
    assert len(stitched.graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default)) == count
    x = tensors[0]
    torch.testing.assert_close(stitched(*tensors), [x := run(x, table) for table in tensors[1:] * 2])


class Layers(torch.nn.Module):
    def forward(self, x, keep):
        for _ in range(2):
            x = (x @ x.sin().mT * 0.1).masked_fill(keep, -1e9).softmax(-1) @ x
        return x


def test_a_mask_is_surveyed_once_and_keys_are_stored_once_for_both_launches():
    x, keep = torch.empty(2, 4, 512, 16, dtype=torch.float16, device="meta"), torch.empty(512, 512, device="meta") > 0
    (source,) = full.sources_of(Spec(Layers(), (x, keep)))
    found = propose(source.graph, H100, only=["flash_attention"])
    replacements = {one.source: LoadedReplacement(one.source) for one in found}
    placed = [PlacedReplacement(replacements[one.source], one.site.inputs, one.site.outputs) for one in found]
    calls = full._stitched(source, placed, False, str).rpartition("def call(")[2].splitlines()
    launches = [line.strip() for line in calls if ".run(" in line]
    counts = [sum(line.startswith(name) for line in launches) for name in ("survey_mask", "survey_keys", "flash")]
    assert counts == [1, 2, 2]
    assert [line.count("buf") for line in launches if "sin" in line.partition(".")[0]] == [1, 2]
