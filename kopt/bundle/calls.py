"""A covered call in words."""

from collections.abc import Sequence

from kopt.bundle.schema import Argument, Bound


def describe_bounds(bounds: Sequence[Bound]) -> str:
    return ", ".join(f"{bound.min} <= {bound.name} <= {bound.max}" for bound in bounds)


def describe_call(arguments: Sequence[Argument], bounds: Sequence[Bound] = ()) -> str:
    def one(argument: Argument) -> str:
        if tensor := argument.tensor:
            shape, stride = (", ".join(map(str, sizes)) for sizes in (tensor.shape, tensor.stride))
            return f"{argument.path}={tensor.dtype}[{shape}] stride [{stride}] on {tensor.device}"
        return f"{argument.path}={argument.size or argument.value}"

    outer = (argument for argument in arguments if not argument.inner)
    return "(" + ", ".join(map(one, outer)) + ")" + (f" with {describe_bounds(bounds)}" if bounds else "")


def is_mask(path: str) -> bool:
    """Also for one of several, such as `attention_mask.sliding_attention`."""
    return "mask." in f"{path}."
