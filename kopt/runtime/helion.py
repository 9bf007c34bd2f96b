"""A Helion kernel as the plain Triton that it generates: one source for each call.

A source defines `run`, and `CALL`, which says what it was generated for. Helion writes shapes into its kernels, so a
source serves no other call. Nothing here imports Helion.
"""

import ast
import itertools
import linecache
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from kopt.bundle.allowlist import check_source
from kopt.bundle.compat import mismatch
from kopt.bundle.parsing import parsed
from kopt.bundle.schema import Bundle
from kopt.errors import BundleError, IncompatibleBundle, ReplacementError, SpecError, UsageError
from kopt.graph.environment import environment
from kopt.graph.kernel_source import launcher_source, refused_line, spelling
from kopt.runtime.bundle_choice import device_of

# For each argument: its keyword or position, and then a tensor's shape, strides, dtype and device, or a plain value.
Signature = tuple[tuple[Any, ...], ...]

_CPU_PROGRAMS = 2  # of a persistent kernel in the interpreter
_serial = itertools.count()


def is_helion(model: Any) -> bool:
    return type(model).__module__.startswith("helion.") and type(model).__name__ == "Kernel"


def as_triton(kernel: Any, bundles: Sequence[Bundle]) -> Callable[..., Any]:
    """What to load: a bundle's own Triton if `kernel` is None. A kernel generates it again, so that an edit is seen."""
    fits = [one for one in bundles if not mismatch(one.evidence, environment(device_of(kernel, one)))]
    if kernel is not None and not (fits and is_helion(kernel)):
        return kernel
    bundle = (fits or bundles)[0]
    sources = [call.generated for call in bundle.stitch.calls if call.generated]
    if kernel is None and not sources:
        raise UsageError("The model is None, which only a Helion kernel's bundle allows. Call kopt.load(model, path).")
    try:
        if kernel is not None:
            sources = [generate(kernel, signature_of(source)) for source in sources]
        return function_of(sources, kernel)
    except ReplacementError as error:
        raise BundleError(f"The bundle's generated Triton is not allowed to run: {error}") from None


def signature(args: Sequence[Any], kwargs: dict[str, Any]) -> Signature:
    """Dynamo traces this."""
    return tuple(
        (key, tuple(x.shape), x.stride(), x.dtype, x.device.type) if isinstance(x, torch.Tensor) else (key, x)
        for key, x in (*enumerate(args), *((name, kwargs[name]) for name in sorted(kwargs)))
    )


def signature_of(source: str) -> Signature:
    return _checked(source).CALL


def generate(kernel: Any, call: Signature) -> str:
    name = kernel.fn.__name__
    if (written := spelling(call)) is None:
        raise SpecError(f"The Helion kernel {name} gets an argument that is no tensor, number or string. Remove it.")
    if len(kernel.configs) > 1 or not (kernel.configs or kernel.settings.autotune_effort == "none"):
        raise SpecError(
            f"The Helion kernel {name} has {len(kernel.configs)} configs, so Helion would tune it anew in each "
            "process. Give @helion.kernel the one `config=` to beat, such as the one that its autotuner prints."
        )
    code = helion_code(kernel, call)
    plain = _PlainLaunches(any(rest[3:] == ["cuda"] for _, *rest in call)).visit(parsed(code))
    launcher = getattr(_module(ast.unparse(plain)), name)
    source = f"{launcher_source(launcher)}\n\nCALL = {written}\n"
    try:
        check_source(source)
    except ReplacementError as error:
        raise SpecError(
            f"The Triton that Helion generates for {name} cannot go in a bundle: {refused_line(source, error)}. "
            "Change the kernel or its config."
        ) from None
    return source


def helion_code(kernel: Any, call: Signature) -> str:
    """The Triton as Helion writes it."""
    given = {key: rest[0] if len(rest) == 1 else _blank(*rest) for key, *rest in call}
    args = [given.pop(key) for key in list(given) if isinstance(key, int)]
    return kernel.bind(kernel.normalize_args(*args, **given)).to_triton_code(next(iter(kernel.configs), None))


def function_of(sources: Iterable[str], otherwise: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Runs the source that was generated for each call, or else `otherwise`."""
    known = tuple((module.CALL, module.run) for module in map(_checked, sources))

    def generated(*args: Any, **kwargs: Any) -> Any:
        call = signature(args, kwargs)
        for wanted, run in known:
            if call == wanted:
                return run(*args, **kwargs)
        if otherwise is None:
            raise IncompatibleBundle(
                f"The bundle holds no kernel for the call {call}, only for {' and '.join(str(x) for x, _ in known)}. "
                "Add this call to the build's example inputs."
            )
        return otherwise(*args, **kwargs)

    return generated


class _PlainLaunches(ast.NodeTransformer):
    """`_launcher(kernel, grid, ...)` becomes `kernel[grid](...)`, and a persistent kernel's grid a number."""

    def __init__(self, on_gpu: bool) -> None:
        self._multiprocessors = torch.cuda.get_device_properties().multi_processor_count if on_gpu else _CPU_PROGRAMS

    def visit_arguments(self, node: ast.arguments) -> ast.arguments:
        kept = [pair for pair in zip(node.kwonlyargs, node.kw_defaults, strict=True) if pair[0].arg != "_launcher"]
        node.kwonlyargs, node.kw_defaults = [name for name, _ in kept], [default for _, default in kept]
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if ast.unparse(node.func) == "helion.runtime.get_num_sm":
            reserved = sum(ast.literal_eval(x.value) for x in node.keywords if x.arg == "reserved_sms")
            return ast.Constant(max(self._multiprocessors - reserved, 1))
        if ast.unparse(node.func) != "_launcher":
            return node
        kernel, grid, *args = node.args
        return ast.Call(ast.Subscript(kernel, grid), args, node.keywords)


def _blank(shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, device: str) -> torch.Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


def _checked(source: str) -> types.ModuleType:
    check_source(source)
    if not hasattr(module := _module(source), "CALL"):
        raise ReplacementError("It does not define CALL. Build the bundle again.")
    return module


def _module(source: str) -> types.ModuleType:
    """Dynamo imports a function's module by name, and Triton reads a kernel's text back."""
    name = f"kopt_generated_{next(_serial)}"
    module, filename = types.ModuleType(name), f"<{name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    sys.modules[name] = module
    return module
