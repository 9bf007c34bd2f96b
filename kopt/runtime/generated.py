"""Loading a bundle that was built from a Helion kernel."""

from collections.abc import Callable
from typing import Any

from kopt.bundle.schema import Bundle
from kopt.errors import BundleError, ReplacementError, UsageError
from kopt.graph.generated import function_of, generate, signature_of


def as_triton(kernel: Any, bundle: Bundle) -> Callable[..., Any]:
    """The bundle's own Triton if `kernel` is None. A kernel generates it again, so that an edit is seen."""
    sources = [call.generated for call in bundle.stitch.calls if call.generated]
    if kernel is None and not sources:
        raise UsageError("The model is None, which only a Helion kernel's bundle allows. Call kopt.load(model, path).")
    try:
        if kernel is not None:
            sources = [generate(kernel, signature_of(source)) for source in sources]
        return function_of(sources, kernel)
    except ReplacementError as error:
        raise BundleError(f"The bundle's generated Triton is not allowed to run: {error}") from None
