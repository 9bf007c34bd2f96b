"""Gates 2 and 3 on replacements that write a cache in place."""

import caches
import pytest
import torch
from model_gates import gate_of
from stand_ins import Plain, judge_with, randn
from stitching import trace_of

from kopt._torch.serving import inductor
from kopt.capture import tensor_files
from kopt.capture.schema import Settings, Target
from kopt.gates.numerics import slots
from kopt.gates.region import RegionGate
from kopt.gates.static import check_static
from kopt.graph.convert import allocate
from kopt.graph.environment import environment
from kopt.graph.printing import as_replacement
from kopt.graph.rebuild import to_module
from kopt.graph.regions import Cutter, extract
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import trace_function
from kopt.pipeline.device.device_region import DeviceRegion
from kopt.pipeline.device.schema import RegionInputs
from kopt.spec import Call

pytestmark = pytest.mark.usefixtures("no_gradients")


def region_of(fn, inputs, weights=0):
    graph = trace_function(fn, inputs, weights)
    site = Cutter(graph).cut(i for i in range(len(graph.nodes)) if not graph.stays(i))
    return extract(graph, site), [inputs[i] for i in site.inputs]


def append(x, filled, cache, gain):
    new = cache.index_copy(0, filled + torch.arange(1), x * gain)
    y, count = new.sum(0), filled + 1
    filled.copy_(count), cache.copy_(new)
    return (y,)


def appending(fault=lambda x, filled, cache, gain: None, slot=lambda filled: filled):
    def run(x, filled, cache, gain):
        cache[slot(filled)] = x[0] * gain
        y = cache.sum(0)
        filled += 1
        fault(x, filled, cache, gain)
        return y

    return run


def example():
    """The cache is mostly empty, as a real one is."""
    return [randn(1, 8), torch.tensor(2), randn(16, 8) * (torch.arange(16)[:, None] < 2), randn(8)]


@pytest.fixture(scope="module")
def gate():
    region, inputs = region_of(append, example(), 1)
    return RegionGate(region, inputs, to_module(region), 0, None), inputs


def judged(gate, run):
    return judge_with(gate[0], Plain(lambda filled, x, cache, gain: run(x, filled, cache, gain)), 1)


def test_a_right_write_passes_and_leaves_the_real_inputs_alone(gate):
    result = judged(gate, appending())
    assert (result.status, result.blind) == ("passed", False)
    x, filled, cache, gain = example()
    torch.testing.assert_close(gate[1], [filled, x, cache, gain], rtol=0, atol=0)


WRONG = {
    "no write": (lambda x, n, cache, gain: append(x, n, cache.clone(), gain), "input 2, which it writes,"),
    "the example's slot": (appending(slot=lambda n: 2), "leaves alone"),
    "not the last slot": (appending(slot=lambda n: n.clamp(max=14)), "leaves alone"),
    "not the first slot": (appending(slot=lambda n: n.clamp(min=1)), "leaves alone"),
    "clears an empty slot": (appending(lambda x, n, cache, gain: cache[15].zero_()), "leaves alone"),
    "old slots drift": (appending(lambda x, n, cache, gain: cache[0].mul_(1 + 2**-23)), "leaves alone"),
    "the example's count": (appending(lambda x, n, cache, gain: n.fill_(3)), "input 0, which it writes,"),
    "another input": (appending(lambda x, n, cache, gain: x.neg_()), "it wrote to input 1"),
    "a weight": (appending(lambda x, n, cache, gain: gain.neg_()), "it wrote to input 3"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_write_fails_gate_2(gate, name):
    run, complaint = WRONG[name]
    result = judged(gate, run)
    assert result.status == "failed" and complaint in result.detail


def test_each_row_is_drawn_a_slot_of_its_own_within_the_cache():
    def fn(cache, rows, at, x):
        cache.copy_(cache.index_put((rows, at), x))
        return ()

    region, inputs = region_of(fn, [randn(3, 40, 8), torch.arange(3), torch.full((3,), 5), randn(3, 8)])
    found = {name: drawn[2].tolist() for name, drawn in slots.Slots(region, inputs).positions(0).items()}
    assert (found[slots.FIRST], found[slots.LAST], len(set(found[slots.SCATTERED]))) == ([0] * 3, [39] * 3, 3)


def test_no_draw_has_two_runs_of_tokens_meet():
    def fn(cache, starts, x):
        cache.copy_(cache.index_copy(0, (starts[:, None] + torch.arange(4)).flatten(), x))
        return ()

    region, inputs = region_of(fn, [randn(10, 8), torch.tensor([0, 4]), randn(8, 8)])
    number = next(i for i, x in enumerate(inputs) if x.dtype == torch.int64)
    drawn = [one[number] for seed in range(5) for one in slots.Slots(region, inputs).positions(seed).values()]
    assert len(drawn) >= 15 and all(abs(first - second) >= 4 for first, second in drawn)


def test_a_region_that_advances_its_position_is_timed_from_the_last_slot(tmp_path, monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)
    x, _, cache, gain = example()
    graph, inputs = region_of(append, [x, torch.tensor(15), cache, gain], 1)
    files = tuple(str(tmp_path / str(i)) for i in graph.inputs)
    for tensor, path in zip(inputs, files, strict=True):
        tensor_files.write(tensor_files.raw_bytes(tensor), path)
    cpu = torch.device("cpu")
    region = DeviceRegion(RegionInputs(Target(environment(cpu), 0), Settings({}, 0, None, None), graph, files), cpu)
    timing = region.time_against_baseline(region.compile(LoadedReplacement(as_replacement(graph))))
    assert len(timing.kopt_ms) > 1
    torch.testing.assert_close(region.inputs, inputs, rtol=0, atol=0)


def test_slots_that_move_or_are_added_to_are_not_held_to_their_old_bits():
    def fn(cache, x):
        cache.copy_(cache.slice_scatter(cache[1:3], 0, 0, 2).index_add(0, torch.arange(2, 3), x))
        return ()

    region, inputs = region_of(fn, [randn(5, 8), randn(1, 8)])
    number, wrong = slots.Slots(region, inputs).stray_write(inputs, [inputs[0] + 1])
    assert (number, wrong.all(1).tolist()) == (0, [False] * 3 + [True] * 2)


@pytest.fixture(scope="module")
def attention():
    model = caches.llama(1)
    graph = trace_of(model, [caches.step(model)]).calls[0].graphs[0].graph
    region = extract(graph, next(caches.attention_sites(graph)))
    made = {"float32": lambda shape: randn(*shape), "int64": lambda _: torch.tensor(5)}
    made["bool"] = lambda shape: (torch.arange(16) <= 5).view(shape)
    inputs = [allocate(x).copy_(made[x.dtype](x.shape)) for x in map(region.tensor, region.inputs)]
    return region, inputs, RegionGate(region, inputs, to_module(region), 0, None)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("", "", ""),
        ("values + (head * N + slot) * D", "values + (head * N + slot + 1) * D", "it changed slots of input 6"),
        ("    bias =", "    tl.store(v + head * D + d, key)\n    bias =", "it wrote to input 7"),
    ],
)
def test_a_kernel_for_rotary_the_write_and_attention(attention, old, new, complaint):
    region, inputs, gate = attention
    replacement = LoadedReplacement(caches.DECODE.replace(old, new))
    if not complaint:
        check_static(replacement, region, inputs)
    result = judge_with(gate, replacement)
    assert result.status == ("failed" if complaint else "passed") and complaint in result.detail, result.detail


class Appending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(randn(8))

    def forward(self, x, filled, cache):
        return appending()(x, filled, cache, self.gain)


@pytest.mark.parametrize("name", ["no write", "the example's slot", "another input", "a weight"])
def test_a_wrong_write_fails_gate_3(name):
    model = Appending()

    def fast(*args):
        result = WRONG[name][0](*args, model.gain)
        return result[0] if isinstance(result, tuple) else result

    gate = gate_of(model, Call(*example()[:3]))
    assert (gate.judge(model).status, gate.judge(fast).status) == ("passed", "failed")
