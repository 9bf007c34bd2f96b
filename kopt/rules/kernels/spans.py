"""Which keys each row of an attention mask [..., M, N] needs, found from the mask's values.

A row's span is (first, end, clear first, clear end). Keys outside the first range add nothing to the row, and the mask
leaves the scores in the second range as they are. A finite mask value hides a key only if the row has a key that it
does not hide. A value of -1e30 or less is taken to outweigh any score; for a smaller one, the kernel bounds the scores.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl


def key_spans(hidden, clear):
    n = hidden.shape[-1]
    at = torch.arange(n, dtype=torch.int32, device=hidden.device)
    first, end = torch.where(hidden, n, at).amin(-1), torch.where(hidden, 0, at + 1).amax(-1)
    clear_first = torch.where(clear, at, n).amin(-1)
    clear_end = torch.where(clear | (at < clear_first[..., None]), n, at).amin(-1)
    return torch.stack([first, end, clear_first, clear_end], -1)


def spans_of_flags(keep, finite):
    return key_spans(~keep & keep.any(-1, keepdim=True) if finite else ~keep, keep)


def spans_of_bias(bias, finite):
    """Unless `finite`, only -inf hides a key."""
    bias = bias.float()
    deep = (bias <= -1e30) & (bias.amax(-1, keepdim=True) > -1e20) & finite
    return key_spans(deep | (bias == float("-inf")), bias == 0)


@triton.jit
def block_spans(spans, BN: tl.constexpr):
    """The span of a block of rows, in blocks of keys."""
    first, end = tl.min(spans[0]) // BN, tl.cdiv(tl.max(spans[1]), BN)
    return first, end, tl.cdiv(tl.max(spans[2]), BN), tl.min(spans[3]) // BN


@triton.jit
def score_bound(q, q_scale, peaks, N):
    """No product of these queries with a key is larger. `peaks` holds each key's largest magnitude."""
    largest = tl.zeros((512,), tl.float32)
    for start in range(0, N, 512):
        n = start + tl.arange(0, 512)
        largest = tl.maximum(largest, tl.load(peaks + n, n < N, 0.0).to(tl.float32))
    norms = tl.zeros_like(q_scale)
    for i in tl.static_range(len(q)):
        norms += tl.sum(tl.abs(q[i].to(tl.float32)), 1)
    return tl.max(norms * q_scale) * tl.max(largest)
