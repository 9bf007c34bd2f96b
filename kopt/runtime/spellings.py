"""The same call, with other arguments given by position.

The user's call is never rewritten, since a hook or a decorator may tell the two apart. Dynamo traces it as it is, and
the graph's fingerprint decides whether the bundle applies.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import structs
from torch.nn import Module

from kopt.bundle.schema import Argument, CoveredCall


def respelled(calls: Sequence[CoveredCall], target: Callable[..., Any], positional: int) -> list[CoveredCall]:
    """The calls that change if just the first `positional` arguments of `target` go by position."""
    try:
        parameters = inspect.signature(target.forward if isinstance(target, Module) else target).parameters
    except (TypeError, ValueError):  # a built-in function
        return []
    named = [(str(i), x.name) for i, x in enumerate(parameters.values()) if x.kind is x.POSITIONAL_OR_KEYWORD]
    heads = dict((name, place) if int(place) < positional else (place, name) for place, name in named)

    def renamed(argument: Argument) -> Argument:
        head, dot, rest = argument.path.partition(".")
        return structs.replace(argument, path=heads.get(head, head) + dot + rest)

    changed = (structs.replace(call, arguments=tuple(map(renamed, call.arguments))) for call in calls)
    return [new for new, old in zip(changed, calls, strict=True) if new != old]
