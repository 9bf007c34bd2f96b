import random

import pytest
import torch
from proposals import H100, Case, assert_gated, environment, scattered

from kopt.graph.cross_compile import cross_compile
from kopt.graph.replacement import LoadedReplacement

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def layers(cell, steps, batch, inputs, width, count=1, directions=1, bias=True, make=torch.randn):
    """A function of x, the states and the weights; those tensors; and how many are weights."""
    weights = []
    for lane in range(count * directions):
        rows, columns = GATES[cell] * width, inputs if lane < directions else directions * width
        shapes = [(rows, columns), (rows, width), *[(rows,)] * (2 * bias)]
        weights += [make(*shape) * (0.7 * max(shape[1:], default=width) ** -0.5) for shape in shapes]
    states = [make(count * directions, batch, width) for _ in range(1 + (cell == "lstm"))]

    def fn(x, *others):
        state = others[:2] if cell == "lstm" else others[0]
        settings = bias, count, 0.0, False, directions == 2, False
        return getattr(torch.ops.kopt, cell)(x, state, others[len(states) :], *settings)

    return fn, [make(steps, batch, inputs), *states, *weights], len(weights)


def results(case, **config):
    replacement = case.replacement(case.configs[0] | config)
    return replacement.run(case.data, replacement.prepare(case.weights))


def assert_close(case, found, tolerance=3e-6):
    for result, exact in zip(found, case.exact(), strict=True):
        assert result.shape == exact.shape
        assert (result - exact).abs().max() <= tolerance * max(1, exact.abs().max())


@pytest.mark.parametrize("seed", range(12))
def test_matches_float64_on_odd_shapes_and_strides(seed):
    rng = random.Random(seed)
    sizes = rng.randint(4, 5), rng.choice([1, 3, 17]), rng.choice([1, 7]), rng.choice([1, 5, 13, 19])
    depth = [(1, 1), (2, 2), (3, 1)][seed % 3]
    made = layers(list(GATES)[seed % 4], *sizes, *depth, seed < 9, lambda *shape: scattered(rng, *shape))
    case = Case("resident_rnn", *made)
    assert_close(case, results(case))


@pytest.mark.parametrize(("cell", "count", "directions"), [("lstm", 2, 1), ("gru", 1, 2)])
def test_programs_that_wait_for_each_other_need_no_second_launch(cell, count, directions):
    """The interpreter runs them in turn, so each launch gets one step further, and the last finds every state there."""
    case = Case("resident_rnn", *layers(cell, 4, 3, 5, 19, count, directions))
    source = case.proposal.source.replace("persistent_steps[grid]", "for _ in range(steps): persistent_steps[grid]")
    source = source.replace("        steps_alone[", "        # ")
    replacement = LoadedReplacement(source)
    assert_close(case, replacement.run(case.data, replacement.prepare(case.weights)))


def test_passes_the_gates():
    assert_gated("resident_rnn", *layers("gru", 4, 5, 3, 12))


def test_float16_is_rounded_only_between_launches():
    case = Case("resident_rnn", *layers("gru", 4, 2, 3, 8, 2, 2, make=lambda *shape: torch.randn(shape).half()))
    found = results(case)
    assert {x.dtype for x in found} == {torch.float16}
    assert_close(case, found, 2e-3)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_an_infinite_input_saturates_its_gates(cell):
    fn, tensors, weights = layers(cell, 4, 2, 3, 8, 2)
    tensors[0][1, 0, 0] = torch.inf
    case = Case("resident_rnn", fn, tensors, weights)
    assert_close(case, results(case))


def widened(cell, count, where, make=torch.randn):
    """A huge value in the first state or in a weight of the last layer, which meets only zeros."""
    fn, tensors, weights = layers(cell, 4, 3, 3, 8, count, make=make)
    h, back = tensors[1], tensors[-3]
    if where == "state":
        h[-1, 1, 2], back[:, 2] = -1e30, 0
    else:  # a ReLU unit that never fires
        h[-1, :, 2], tensors[-1][2], back[5, 2] = 0, -1e3, 1e30
    return Case("resident_rnn", fn, tensors, weights)


@pytest.mark.parametrize(
    ("cell", "count", "where"), [("lstm", 1, "state"), ("rnn_tanh", 2, "state"), ("rnn_relu", 2, "weight")]
)
def test_a_huge_value_does_not_spoil_the_rest_of_its_row(cell, count, where):
    """Each launch of `persistent_steps` gets a step further, so only the last one's flag tells of a doubt."""
    case = widened(cell, count, where)
    repeated = "for _ in range(steps): again.zero_(), persistent_steps[grid]"
    replacement = LoadedReplacement(case.proposal.source.replace("persistent_steps[grid]", repeated))
    assert_close(case, replacement.run(case.data, replacement.prepare(case.weights)))


@pytest.mark.parametrize("cell", GATES)
def test_infinities_in_the_state_and_the_weights_land_where_float64_puts_them(cell):
    fn, tensors, weights = layers(cell, 4, 3, 3, 8)
    h, back = tensors[1], tensors[-3]
    h[0, 0, 1], back[3, 1], back[4, 2] = torch.inf, 1e-30, -torch.inf
    case = Case("resident_rnn", fn, tensors, weights)
    torch.testing.assert_close([x.double() for x in results(case)], case.exact(), rtol=0, atol=1e-5, equal_nan=True)


def test_ordinary_values_raise_no_flag():
    fn, tensors, weights = layers("gru", 4, 3, 5, 12)
    tensors[1][0, 1] = 0
    case = Case("resident_rnn", fn, tensors, weights)
    replacement = LoadedReplacement(
        case.proposal.source.replace("        steps_alone[", "        assert not again.any()  # ")
    )
    assert_close(case, replacement.run(case.data, replacement.prepare(case.weights)))


def test_returns_only_what_the_graph_uses():
    fn, tensors, weights = layers("lstm", 4, 2, 3, 8)
    case = Case("resident_rnn", lambda *args: fn(*args)[2], tensors, weights)
    torch.testing.assert_close(case.run(), case.exact().float())


def test_a_layer_that_reads_only_weights_may_give_the_first_state():
    fn, (x, h, *weights), count = layers("gru", 4, 2, 3, 8)

    def prompted(x, prompt, h, *weights):
        return fn(x, fn(prompt, h, *weights)[1], *weights)

    case = Case("resident_rnn", prompted, [x, x.flip(0), h, *weights], count + 2)
    assert_close(case, results(case))


def test_declines_what_does_not_fit_on_the_chip_or_is_too_short():
    def proposes(*sizes, where=H100, known=True, make=torch.empty):
        fn, tensors, weights = layers("lstm", *sizes, make=make)
        return bool(Case("resident_rnn", fn, tensors, weights * known, where).proposals)

    assert proposes(8, 4, 8, 512)
    assert not proposes(8, 4, 8, 513)
    assert not proposes(8, 1024, 8, 256)
    assert not proposes(3, 4, 8, 64)
    assert not proposes(8, 4, 8, 64, known=False)
    assert not proposes(8, 4, 8, 64, where=environment("sm_75"))
    assert not proposes(8, 4, 8, 64, make=lambda *shape: torch.empty(shape, dtype=torch.float64))


def test_declines_a_projection():
    def fn(x, h, c, *weights):
        return torch.ops.kopt.lstm(x, [h, c], weights, False, 1, 0.0, False, False, False)

    shapes = (8, 2, 3), (1, 2, 4), (1, 2, 6), (24, 3), (24, 4), (4, 6)
    assert not Case("resident_rnn", fn, [torch.empty(shape) for shape in shapes], 3).proposals


@pytest.mark.parametrize(("arch", "shared", "width", "count"), [(80, 163, 32, 1), (86, 99, 512, 1), (89, 99, 128, 2)])
def test_a_config_fits_older_gpus(arch, shared, width, count):
    case = Case("resident_rnn", *layers("lstm", 8, 4, 8, width, count, make=torch.empty), environment(f"sm_{arch}"))
    kernels = cross_compile(case.replacement(case.configs[-1]), case.data, case.weights, arch)
    assert max(kernel.metadata.shared for kernel in kernels) <= shared * 1024


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cell", "sizes", "dtype"),
    [
        ("lstm", (40, 19, 24, 200, 3, 1), torch.float32),
        ("gru", (33, 1, 40, 77, 2, 2), torch.float32),
        ("rnn_tanh", (20, 5, 16, 512, 1, 1), torch.float32),
        ("lstm", (24, 8, 32, 64, 2, 2), torch.float16),
    ],
)
def test_passes_the_gates_on_a_gpu(cell, sizes, dtype):
    assert_gated("resident_rnn", *layers(cell, *sizes, make=lambda *shape: torch.randn(shape).to("cuda", dtype)))


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "directions"), [(3, 1), (2, 2)])
def test_programs_that_give_up_waiting_leave_the_same_answer(count, directions):
    made = layers("lstm", 30, 19, 24, 200, count, directions, make=lambda *shape: torch.randn(shape).cuda())
    case = Case("resident_rnn", *made, H100)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_close(case, results(case, PATIENCE=0))


@pytest.mark.gpu
def test_a_huge_value_does_not_spoil_the_rest_of_its_row_on_a_gpu():
    case = widened("rnn_relu", 2, "weight", lambda *shape: torch.randn(shape).cuda())
    assert_close(case, results(case, PATIENCE=16))
