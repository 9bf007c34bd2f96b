"""Whether a rewrite is worth a trial in a live model, which repeats its work on weights on every call."""

from kopt.bundle.schema import Environment

# The arithmetic that takes as long as moving a byte. These are rough: they only choose what is measured.
_ON_TENSOR_CORES, _OTHERWISE = 150, 10


def product_bytes(environment: Environment, dtype: str, flops: float, kind: str = "matmul") -> float:
    """The bytes that could be moved in the time of a product or a convolution."""
    narrow = dtype in ("float16", "bfloat16") or (dtype == "float32" and environment.precision[kind] == "tf32")
    return flops / (_ON_TENSOR_CORES if narrow and environment.device == "cuda" else _OTHERWISE)


def pays(environment: Environment, saved_bytes: float, weight_bytes: float) -> bool:
    """`weight_bytes` is what `prepare` moves, beyond the one reading of the weights that the graph needs too."""
    return environment.frozen or saved_bytes > weight_bytes
