import pytest
import torch

from kopt.gates import convolution


@pytest.mark.gpu
@pytest.mark.parametrize("cudnn", [True, False])
@pytest.mark.parametrize(("dims", "transposed", "groups"), [(1, False, 1), (2, True, 2), (3, False, 2), (3, True, 1)])
def test_either_library_gives_the_float64_answer(monkeypatch, cudnn, dims, transposed, groups):
    monkeypatch.setattr(convolution, "_uses_cudnn", {})
    monkeypatch.setattr(convolution, "_is_quicker", lambda *_: cudnn)
    shapes = (3, 4, *[9] * dims), (4, 4 // groups, *[3] * dims), (4,)
    operands = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    settings = [2] * dims, [1] * dims, [2] * dims, transposed, [int(transposed)] * dims, groups
    found = convolution.convolve(*(x.cuda() for x in operands), *settings)
    torch.testing.assert_close(found.cpu(), torch.convolution(*operands, *settings), rtol=1e-13, atol=1e-13)
    assert list(convolution._uses_cudnn.values()) == [cudnn]


def test_cudnn_stays_where_the_other_library_has_no_kernel(monkeypatch):
    def run(cudnn):
        if not cudnn:
            raise RuntimeError("not implemented")

    monkeypatch.setattr(convolution, "_WORTH_SECONDS", 0)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    assert convolution._is_quicker(run, torch.device("cuda"))
