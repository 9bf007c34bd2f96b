"""Measuring a device's roofline."""

import torch

from kopt.profile.roofline import Ceilings
from kopt.profile.timing import device_times


def measure_ceilings(device: torch.device) -> Ceilings:
    gpu = device.type == "cuda"
    size, side = (2**29, 4096) if gpu else (2**26, 512)
    source, target = torch.ones(2, size // 4, device=device)
    generator = torch.Generator(device).manual_seed(0)  # zeros multiply faster than real data does
    matrix = torch.randn(side, side, device=device, dtype=torch.half if gpu else torch.float, generator=generator)
    fns = [lambda: target.copy_(source), lambda: matrix @ matrix, lambda: target[:1].zero_()]
    for fn in fns:
        fn()
    copy, product, launch = map(min, device_times(device, fns, seconds=0.0, least=7))
    return Ceilings(2 * size / copy, 2 * side**3 / product, launch)
