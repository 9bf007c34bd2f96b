"""A float64 convolution by the quicker of two libraries.

cuDNN has few float64 kernels, and on some shapes they are many times slower than ATen's unfolding and product.
Both are exact to float64's rounding, so the choice changes no verdict.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_WORTH_SECONDS = 0.002
_UNFOLDED_SHARE = 1 / 24  # of the device's memory
_MOST_UNFOLDED = 2**30  # ATen counts them in 32 bits
# How many channels ATen takes at a time, or 0 for cuDNN. A shape keeps its choice, since runs are compared bit for bit.
_channels: dict[str, int] = {}


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """Takes the arguments of `aten.convolution`."""
    if not x.is_cuda or not torch.backends.cudnn.enabled:
        return torch.ops.aten.convolution.default(x, weight, bias, *settings)
    room = min(_MOST_UNFOLDED, int(torch.cuda.get_device_properties(x.device).total_memory * _UNFOLDED_SHARE / 8))

    def run(channels: int) -> Tensor:
        return unfolded(x, weight, bias, settings, channels) if channels else _run(x, weight, bias, settings, True)

    key = repr((x.device, x.shape, x.stride(), weight.shape, settings))
    if key not in _channels:
        transposed, groups = settings[3], settings[5]
        channels = room // max(1, math.prod((x if transposed else run(0)).shape[2:]) * math.prod(weight.shape[2:]))
        fits = channels >= (1 if groups == 1 else weight.shape[1])
        unfolds = fits and not _is_quicker(lambda cudnn: run(0 if cudnn else channels), x.device)
        _channels[key] = channels if unfolds else 0
    return run(_channels[key])


def unfolded(x: Tensor, weight: Tensor, bias: Tensor | None, settings: Sequence[Any], channels: int) -> Tensor:
    """By ATen, over so many of the weight's second dimension at a time, since it unfolds a whole sample for each.

    Those are a transposed convolution's output channels, and else the input's. A grouped one must fit whole.
    """
    if channels >= weight.shape[1]:
        return _run(x, weight, bias, settings, False)
    weights = weight.split(channels, 1)
    if settings[3]:
        biases = [None] * len(weights) if bias is None else bias.split(channels)
        return torch.cat([_run(x, w, b, settings, False) for w, b in zip(weights, biases, strict=True)], 1)
    first, *others = zip(x.split(channels, 1), weights, strict=True)
    total = _run(*first, bias, settings, False)
    for part, w in others:
        total += _run(part, w, None, settings, False)
    return total


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, settings: Sequence[Any], cudnn: bool) -> Tensor:
    flags = {"benchmark": False, "deterministic": False, "cudnn_enabled": cudnn, "allow_tf32": False}
    return torch.ops.aten._convolution.default(x, weight, bias, *settings, **flags)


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
