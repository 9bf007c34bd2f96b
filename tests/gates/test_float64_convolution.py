import pytest
import torch

from kopt.gates.numerics import float64_convolution as convolution


@pytest.mark.gpu
@pytest.mark.parametrize("cudnn", [True, False])
@pytest.mark.parametrize(("dims", "transposed", "groups"), [(1, False, 1), (2, True, 2), (3, False, 2), (3, True, 1)])
def test_either_library_gives_the_float64_answer(monkeypatch, cudnn, dims, transposed, groups):
    monkeypatch.setattr(convolution, "_channels", {})
    monkeypatch.setattr(convolution, "_is_quicker", lambda *_: cudnn)
    shapes = (3, 4, *[9] * dims), (4, 4 // groups, *[3] * dims), (4,)
    operands = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    settings = [2] * dims, [1] * dims, [2] * dims, transposed, [int(transposed)] * dims, groups
    found = convolution.convolve(*(x.cuda() for x in operands), *settings)
    torch.testing.assert_close(found.cpu(), torch.convolution(*operands, *settings), rtol=1e-13, atol=1e-13)
    assert [not channels for channels in convolution._channels.values()] == [cudnn]


def test_cudnn_stays_where_the_other_library_has_no_kernel(monkeypatch):
    def run(cudnn):
        if not cudnn:
            raise RuntimeError("not implemented")

    monkeypatch.setattr(convolution, "_WORTH_SECONDS", 0)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    assert convolution._is_quicker(run, torch.device("cuda"))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_a_few_channels_at_a_time_give_the_whole(transposed, biased, dims):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 7, *[9] * dims).double(), torch.randn(7, 7, *[3] * dims).double()
    bias = torch.randn(7).double() if biased else None
    settings = [2] * dims, [1] * dims, [2] * dims, transposed, [int(transposed)] * dims, 1
    whole = torch.ops.aten.convolution(x, weight, bias, *settings)
    for channels in (1, 3, 7, 8):
        torch.testing.assert_close(convolution.unfolded(x, weight, bias, settings, channels), whole, atol=1e-12, rtol=0)
