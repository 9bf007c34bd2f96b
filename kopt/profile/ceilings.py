"""Measuring a device's roofline."""

import torch

from kopt.profile.roofline import Ceilings
from kopt.profile.timing import back_to_back_ms, device_times, smallest_launch

# Typical sizes, since not every system reports them: of the last cache, and of what one core's own holds with ease.
_CPU_CACHE, _CPU_CORE_CACHE = 2**25, 2**17


def measure_ceilings(device: torch.device) -> Ceilings:
    gpu = device.type == "cuda"
    size, side = (2**29, 4096) if gpu else (2**26, 512)
    source, target = torch.ones(2, size // 4, device=device)
    generator = torch.Generator(device).manual_seed(0)  # zeros multiply faster than real data does
    matrix = torch.randn(side, side, device=device, dtype=torch.half if gpu else torch.float, generator=generator)
    fns = [lambda: target.copy_(source), lambda: matrix @ matrix]
    for fn in fns:
        fn()
    copy, product = map(min, device_times(device, fns, seconds=0.0, least=7))
    launch = back_to_back_ms(device, smallest_launch(device))
    cache = torch.cuda.get_device_properties(device).L2_cache_size if gpu else _CPU_CACHE
    read, written = (x[: (cache // 8 if gpu else _CPU_CORE_CACHE) // 4] for x in (source, target))
    warm = back_to_back_ms(device, lambda: torch.neg(read, out=written))
    rate, cached = 2 * size / copy, 2 * read.nbytes / max(warm - launch, warm / 2)
    return Ceilings(rate, 2 * side**3 / product, launch, cache, max(cached, rate))
