"""y[M, N] = softmax(x + mask) along N, with a running maximum. ROWS divides M, and BLOCK divides N."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl


@triton.jit
def masked_softmax(x, mask, y, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    first = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * N
    peak, total = tl.full((ROWS, 1), float("-inf"), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, N, BLOCK):
        at = first + start + tl.arange(0, BLOCK)[None, :]
        scores = tl.load(x + at) + tl.load(mask + at)
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shift = tl.where(higher == float("-inf"), 0.0, higher)
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(scores - shift), 1, keep_dims=True)
        peak = higher
    whole = first + tl.arange(0, N)[None, :]
    tl.store(y + whole, tl.exp(tl.load(x + whole) + tl.load(mask + whole) - peak) / total)


def run(x, mask):
    y = x.new_empty(x.shape)
    masked_softmax[(len(x) // 16,)](x, mask, y, x.shape[1], ROWS=16, BLOCK=32)
    return y
