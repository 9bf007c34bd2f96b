"""A covered call in words."""

from collections.abc import Sequence

from kopt.bundle.schema import Argument


def describe_call(arguments: Sequence[Argument]) -> str:
    def one(argument: Argument) -> str:
        if tensor := argument.tensor:
            return f"{argument.path}={tensor.dtype}{list(tensor.shape)} stride {list(tensor.stride)} on {tensor.device}"
        return f"{argument.path}={argument.value}"

    return "(" + ", ".join(map(one, arguments)) + ")"
