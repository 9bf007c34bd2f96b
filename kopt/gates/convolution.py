"""A float64 convolution by the quicker of two libraries.

cuDNN has few float64 kernels, and on some shapes they are many times slower than ATen's unfolding and product.
Both are exact to float64's rounding, so the choice changes no verdict.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_WORTH_SECONDS = 0.002
_UNFOLDED_SHARE = 1 / 24  # of the device's memory
_MOST_UNFOLDED = 2**30  # ATen counts them in 32 bits
_uses_cudnn: dict[str, bool] = {}  # a shape keeps its choice, since runs are compared bit for bit


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """Takes the arguments of `aten.convolution`."""

    def run(cudnn: bool) -> Tensor:
        flags = {"benchmark": False, "deterministic": False, "cudnn_enabled": cudnn, "allow_tf32": False}
        return torch.ops.aten._convolution.default(x, weight, bias, *settings, **flags)

    if not x.is_cuda or not torch.backends.cudnn.enabled:
        return torch.ops.aten.convolution.default(x, weight, bias, *settings)
    key = repr((x.device, x.shape, x.stride(), weight.shape, settings))
    if key not in _uses_cudnn:
        transposed = settings[3]
        places = math.prod((x if transposed else run(True)).shape[2:])
        _uses_cudnn[key] = not _fits(places * weight[0].numel(), x.device) or _is_quicker(run, x.device)
    return run(_uses_cudnn[key])


def _fits(values: int, device: torch.device) -> bool:
    return values <= min(_MOST_UNFOLDED, torch.cuda.get_device_properties(device).total_memory * _UNFOLDED_SHARE / 8)


def _is_quicker(run: Callable[[bool], Tensor], device: torch.device) -> bool:
    """Whether cuDNN is."""

    def seconds(cudnn: bool) -> float:
        run(cudnn)
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        run(cudnn)
        torch.cuda.synchronize(device)
        return time.perf_counter() - start

    usual = seconds(True)
    try:
        return usual < _WORTH_SECONDS or usual <= seconds(False)
    except torch.AcceleratorError:
        raise
    except RuntimeError:  # or the caller would conclude that there is no float64 kernel at all
        return True
