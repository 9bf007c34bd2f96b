"""y[M, N] = x[M, K] @ w[N, K].T + bias in float32, for M and N up to BLOCK."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl


@triton.jit
def linear(x, w, bias, y, M, N, K: tl.constexpr, BLOCK: tl.constexpr):
    m, n, steps = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BLOCK):
        k = start + steps
        a = tl.load(x + m * K + k[None, :], (m < M) & (k[None, :] < K), 0.0)
        b = tl.load(w + n * K + k[:, None], (n < N) & (k[:, None] < K), 0.0)
        total += tl.dot(a, b, input_precision="ieee")
    total += tl.load(bias + n, n < N)
    tl.store(y + m * N + n, total, (m < M) & (n < N))


def run(x, w, bias):
    y = x.new_empty((len(x), len(w)))
    linear[(1,)](x, w, bias, y, len(x), len(w), x.shape[1], BLOCK=32)
    return y
