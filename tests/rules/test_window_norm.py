import random

import pytest
import torch
import torch.nn.functional as F
from proposals import Case, assert_gated, environment

from kopt.graph.cross_compile import cross_compile

RULE = "window_norm"


def windows(size, shift):
    def fn(x, *weights):
        x = torch.roll(F.layer_norm(x, x.shape[-1:], *weights), (-shift, -shift), (1, 2))
        x = F.pad(x, (0, 0, 0, -x.shape[2] % size, 0, -x.shape[1] % size))
        batch, height, width, channels = x.shape
        x = x.view(batch, height // size, size, width // size, size, channels)
        return (x.permute(0, 1, 3, 2, 4, 5) if shift % 2 else x.transpose(2, 3)).reshape(-1, size * size, channels)

    return fn


def tensors(*shape, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(size).to(device, dtype) for size in (shape, shape[-1], shape[-1])]


@pytest.mark.parametrize("seed", range(6))
def test_rows_reach_their_windows_and_padding_stays_zero(seed):
    rng, dtype = random.Random(seed), (torch.float32, torch.float16)[seed % 2]
    x, *weights = tensors(2, rng.randint(5, 9), rng.randint(5, 9), rng.choice([6, 24, 100]), dtype=dtype)
    x[1, 2, 3, 1] = torch.inf
    case = Case(
        RULE, windows(rng.randint(2, 4), seed), [(x + 20)[..., 1:], *(w[1:] for w in weights[: seed % 3])], seed % 3
    )
    bound = 1e-4 if dtype == torch.float32 else 4e-3
    torch.testing.assert_close(case.run().double(), case.exact(), rtol=0, atol=bound, equal_nan=True)


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y.flatten(0, 1).clone(),
        lambda y: y.transpose(0, 1),
        lambda y: y.transpose(1, 2).contiguous(),
        lambda y: y.roll(1, 2),
        lambda y: y.roll(1),
        lambda y: F.pad(y, (1, -1)),
        lambda y: F.pad(y, (0, 0, 1, 1), value=2.0),
        lambda y: y.roll(1, 0) + y,
    ],
)
def test_declines_what_is_no_copy_of_whole_rows(after):
    assert not Case(RULE, lambda x: after(F.layer_norm(x, (4,))), [torch.randn(4, 4, 4)]).proposals


def test_it_passes_the_gates():
    assert_gated(RULE, windows(2, 1), tensors(1, 3, 4, 12, dtype=torch.float16), 2)


@pytest.mark.parametrize("arch", [80, 86, 89])
def test_the_longest_row_compiles_for_every_gpu(arch):
    given = tensors(2, 14, 14, 4096, dtype=torch.bfloat16, device="meta")
    case = Case(RULE, windows(7, 3), given, 2, environment(f"sm_{arch}"))
    (kernel,) = cross_compile(case.replacement(), case.data, case.weights, arch)
    assert kernel.metadata.shared <= 99 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "size", "shift"), [((24, 56, 56, 96), 7, 3), ((2, 64, 64, 768), 14, 0)])
def test_real_sizes_pass_the_gates_on_a_gpu(shape, size, shift):
    assert_gated(RULE, windows(size, shift), tensors(*shape, dtype=torch.bfloat16, device="cuda"), 2)
