import pytest
import torch
import torch.nn.functional as F
from stand_ins import randn

from kopt._torch.serving import tracing
from kopt.gates.numerics.float64 import Float64, Jitter


@torch.library.custom_op("kopt_tests::first_in_memory", mutates_args=())
def first_in_memory(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype == torch.float32
    return x.as_strided((4,), (1,)).clone()


first_in_memory.register_fake(lambda x: x.new_empty(4))


def in_float64(fn, *inputs, **options):
    return Float64(tracing.trace_ops(lambda *args: (fn(*args),), inputs), **options)(*inputs)[0]


def assert_exact(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-13)


def test_casts_factories_and_integer_arithmetic_are_promoted():
    x, n = randn(8), torch.arange(8)
    found = in_float64(lambda x, n: x.bfloat16().float() / 3 + torch.full((8,), 0.1) + n / 7, x, n)
    assert_exact(found, x.double() / 3 + 0.1 + n.double() / 7)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", ["causal", "masked", "grouped"])
def test_attention_takes_its_math_form(form, device, monkeypatch):
    monkeypatch.setattr("kopt.gates.numerics.float64._SCORES_AT_ONCE", 3 * 16 * 16)
    shapes = [(2, 16, 4, 8), *[(2, 16, 2 if form == "grouped" else 4, 8)] * 2, (16, 16)]
    inputs = [randn(*shape, seed=i).to(device, torch.bfloat16) for i, shape in enumerate(shapes)]
    inputs[3][5] = -torch.inf

    def attend(q, k, v, mask):
        options = {"causal": {"is_causal": True}, "masked": {"attn_mask": mask}, "grouped": {"enable_gqa": True}}
        heads = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads, scale=0.2, **options[form]).transpose(1, 2).reshape(2, 16, 32)

    assert_exact(in_float64(attend, *inputs).cpu(), attend(*(x.cpu().double() for x in inputs)))


def test_an_op_without_a_float64_form_gets_its_own_dtype_and_strides():
    x = randn(4, 4)
    assert_exact(in_float64(lambda x: first_in_memory(x.T * 2) / 3, x), x[0].double() * 2 / 3)
    assert torch.equal(in_float64(lambda x: x.view(torch.int32) + 1, x), x.view(torch.int32) + 1)


def test_defaults_that_depend_on_the_dtype_keep_their_values():
    x = torch.tensor([torch.inf, 1.0])
    assert_exact(in_float64(torch.nan_to_num, x), x.nan_to_num().double())
    small = randn(2, 8) / 10_000
    assert_exact(in_float64(lambda x: F.rms_norm(x, (8,)), small), F.rms_norm(small.double(), (8,), eps=2.0**-23))


def test_a_weight_is_promoted_when_first_read_and_only_once():
    promoted = []
    inputs = [randn(4, seed=i) for i in range(3)]
    in_float64(lambda a, b, c: c.exp() * a + a, *inputs, promote=lambda x: promoted.append(x) or x.double())
    assert [id(x) for x in promoted] == [id(inputs[2]), id(inputs[0])]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_jitter_is_at_most_one_rounding_and_spares_masks(dtype):
    x = randn(4096, dtype=dtype)
    moved = (Jitter(0)(x) / x - 1).abs().max() / (torch.finfo(dtype).eps / 2)
    assert 0.99 < moved <= 1.0001
    mask = torch.tensor([0, 1, -torch.inf], dtype=dtype)
    assert torch.equal(Jitter(0)(mask), mask.double())


def test_jitter_by_value_keeps_exact_ties():
    moved = Jitter(3, by_value=True)(torch.tensor([0.3, 0.7, 0.3]))
    assert moved[0] == moved[2] != torch.tensor(0.3).double()
