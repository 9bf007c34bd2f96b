"""`ast.parse`, for a process with threads."""

import ast
import contextlib
from typing import Any

_RETRIES = 20


def parsed(source: str, *args: Any, **kwargs: Any) -> Any:
    """Up to Python 3.11.7, a parse fails if another thread starts one while this one is collecting garbage."""
    for _ in range(_RETRIES):
        with contextlib.suppress(SystemError):
            return ast.parse(source, *args, **kwargs)
    return ast.parse(source, *args, **kwargs)
