"""Keeping the GPU busy while the host queues the launches that are to be timed."""

import torch


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)
