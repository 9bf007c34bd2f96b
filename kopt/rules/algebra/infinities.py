"""The statements by which a rewrite gives NaN, as the graph does, where an infinity meets a sum of mixed signs.

kernels/signs.py says when a sum is mixed.
"""

from collections.abc import Collection

from kopt.bundle.schema import Environment


def kernel_file(environment: Environment) -> str:
    """The kernel file that has `fill_product_nans` and `fill_convolution_nans`. A CPU only interprets Triton."""
    return "algebra.kernels.nan_fill_triton" if environment.device == "cuda" else "algebra.kernels.nan_fill_aten"


def product(thin: bool, dtype: str, summed: Collection[str]) -> list[str]:
    """Sets `y` to a[B, M, K] @ b[B, N, K].T in `dtype`. Each of the two that is `summed` has flags, as in `a_mixed`."""
    if thin:
        flags = ", ".join(f"{name}_mixed" if name in summed else "None" for name in "ab")
        return [f"y = multiply_and_sum(a, b, {flags}, {dtype})"]
    meetings = {"a": "a_mixed, b", "b": "a, b_mixed"}
    lines = [f"a, b = a.to({dtype}), b.to({dtype})", "y = a @ b.mT"]
    return lines + [f"y = fill_product_nans(y, {meetings[name]})" for name in sorted(summed)]
