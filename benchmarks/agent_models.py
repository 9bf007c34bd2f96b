"""Models that the rules leave far from their floor, for measuring what the agents add. Each function is a SPEC."""

import torch
from torch import nn


class LateInteraction(nn.Module):
    """A reranker's scores: each query token takes its best match in a document, and the matches add up."""

    def forward(self, queries: torch.Tensor, documents: torch.Tensor) -> torch.Tensor:
        return torch.einsum("qid,njd->qinj", queries, documents).amax(-1).sum(1)


class Sparsemax(nn.Module):
    """The nearest point of the simplex: like a softmax, but most entries are exactly 0."""

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        totals = scores.sort(-1, descending=True).values.cumsum(-1)
        counts = torch.arange(1, scores.shape[-1] + 1, device=scores.device)
        return (scores - ((totals - 1) / counts).amax(-1, keepdim=True)).clamp(min=0)


class MedianFilter(nn.Module):
    """Each pixel becomes the median of the 5 x 5 around it."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        windows = nn.functional.pad(images, (2, 2, 2, 2), mode="reflect").unfold(2, 5, 1).unfold(3, 5, 1)
        return windows.flatten(-2).median(-1).values


class ForwardStep(nn.Module):
    """One step of a hidden Markov model's forward algorithm, in log space."""

    def __init__(self, states: int) -> None:
        super().__init__()
        self.transitions = nn.Parameter(torch.randn(states, states).log_softmax(-1))

    def forward(self, beliefs: torch.Tensor, emissions: torch.Tensor) -> torch.Tensor:
        return (beliefs[:, :, None] + self.transitions).logsumexp(1) + emissions


def reranker(device: str = "cuda") -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    """32 queries of 32 tokens against 2,000 documents of 180, in bf16."""
    tokens = (torch.randn(shape, device=device) for shape in ((32, 32, 128), (2000, 180, 128)))
    return LateInteraction().eval(), tuple(nn.functional.normalize(x, dim=-1).bfloat16() for x in tokens)


def router(device: str = "cuda") -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    """16,000 rows of 1,000 scores, in float32."""
    return Sparsemax().eval(), (torch.randn(16_000, 1000, device=device),)


def denoiser(device: str = "cuda") -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    """Four colour images of 360 x 640, in float32."""
    return MedianFilter().eval(), (torch.rand(4, 3, 360, 640, device=device),)


def tagger(device: str = "cuda") -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    """500 sequences and 1,000 states, in float32."""
    with torch.device(device):
        return ForwardStep(1000).eval(), (torch.randn(500, 1000).log_softmax(-1), torch.randn(500, 1000))
