"""A replacement's source, loaded: `prepare` and `run`, to be called or traced."""

import ast
import functools
import hashlib
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from kopt._torch.serving import tracing
from kopt._torch.serving.ops import NEEDS_VALUES
from kopt._torch.serving.tensors import storage_id, version
from kopt._torch.serving.tracing import autocast_off
from kopt.bundle.parsing import parsed
from kopt.bundle.schema import ASSUMED_MULTIPROCESSORS, Setting
from kopt.errors import ReplacementError
from kopt.graph import kernels
from kopt.graph.convert import allocate, tensor_type, with_strides
from kopt.graph.ir import Tensor
from kopt.graph.tensors import is_dense
from kopt.graph.traced_prepare import TracedPrepare, analyse

FILE_PREFIX = kernels.FILE_PREFIX
_MULTIPROCESSORS = "MULTIPROCESSORS"

Tensors = tuple[torch.Tensor, ...]


class LoadedReplacement:
    """A source with one config, and one choice for each autotuned kernel (by default its first).

    `sizes` are keywords of `run` that are added to each of its CONFIGS.
    """

    def __init__(
        self,
        source: str,
        config: Mapping[str, Setting] | None = None,
        autotune: Mapping[str, int] | None = None,
        sizes: Mapping[str, int] = {},
    ) -> None:
        self.source = source
        self._module = kernels.execute(source)
        self.configs = [{**one, **sizes} for one in _configs(self._module)]
        self.config = dict(config or self.configs[0])
        self._kernels = {name: value for name, value in self._module.items() if kernels.is_kernel(value)}
        self.choices = {name: n for name, kernel in self._kernels.items() if (n := kernels.autotune_choices(kernel))}
        self.autotune = dict.fromkeys(self.choices, 0) | dict(autotune or {})
        self._taken = inspect.signature(self._module["run"]).parameters
        self._eager = self.launching_with(kernels.launch_now)
        self._traced: dict[tuple[Tensor, ...], TracedPrepare] = {}

    @property
    def prepares(self) -> bool:
        return "prepare" in self._module

    @functools.cached_property
    def preparation(self) -> str:
        """Equal for replacements whose `prepare` is the same code, which can then share what it makes."""
        bound = [(_names(statement), statement) for statement in parsed(self.source).body]
        needed: dict[ast.stmt, None] = {}
        wanted = {"prepare"}
        while fresh := [statement for names, statement in bound if names & wanted and statement not in needed]:
            needed |= dict.fromkeys(fresh)
            wanted |= {node.id for statement in fresh for node in ast.walk(statement) if isinstance(node, ast.Name)}
        tuned = {name: choice for name, choice in self.autotune.items() if name in wanted}
        return hashlib.sha256(repr((sorted(map(ast.dump, needed)), tuned)).encode()).hexdigest()

    @property
    def uses_triton(self) -> bool:
        return bool(self._kernels)

    def prepare(self, weights: Sequence[torch.Tensor]) -> Tensors:
        with torch.inference_mode(False), torch.no_grad(), autocast_off():
            return call_prepare(self._eager, [weight.detach() for weight in weights])

    def run(self, data: Sequence[torch.Tensor], prepared: Sequence[torch.Tensor]) -> Tensors:
        """Runs it outside any compiler, as the gates do. Serving uses `trace`."""
        with torch.no_grad(), autocast_off():
            return _results(self._eager["run"](*data, *prepared, **self.keywords([*data, *prepared])))

    def traced_prepare(self, weights: tuple[Tensor, ...]) -> TracedPrepare:
        def prepare(*args: torch.Tensor) -> Tensors:
            results = call_prepare(self._recording(args), args)
            if any(map(version, args)):
                raise ReplacementError("`prepare` writes to a weight. Write to a new tensor.")
            return results

        if weights not in self._traced:
            try:
                module = tracing.trace_ops(prepare, [functools.partial(allocate, tensor) for tensor in weights])
            except NEEDS_VALUES as error:
                raise ReplacementError(
                    "`prepare` depends on the weights' values in its shapes or its Python, so it cannot run inside a "
                    "live model's graph. Use only tensor ops of fixed shapes there, or build and load frozen."
                ) from error
            self._traced[weights] = analyse(module)
        return self._traced[weights]

    def constants(self, weights: Sequence[torch.Tensor], prepared: Sequence[torch.Tensor]) -> Tensors:
        """Those of `prepare`'s results that depend on no weight."""
        traced = self.traced_prepare(tuple(filter(None, map(tensor_type, weights))))
        return tuple(prepared[i] for i in traced.constants)

    def trace(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        *,
        weights: tuple[Tensor, ...] | None = None,
        written: Sequence[int] = (),
    ) -> fx.GraphModule:
        """`run` as a graph from data and prepared tensors to the region's outputs, with the region's strides.

        With `weights`, `prepare` is in the graph too. `inputs` are then the data, those weights, and the constants
        among `prepare`'s results. The last outputs are the new values of the inputs at `written`.
        """
        prepare = None if weights is None else self.traced_prepare(weights)
        likes = [functools.partial(allocate, tensor) for tensor in inputs]
        return tracing.trace_ops(lambda *args: self.record(args, outputs, prepare, written), likes)

    def record(
        self,
        args: Sequence[torch.Tensor],
        outputs: Sequence[Tensor],
        prepare: TracedPrepare | None,
        written: Sequence[int],
        sizes: Mapping[str, Any] = {},
    ) -> Tensors:
        """Adds `run` to the trace in progress. `sizes` are keywords that it gets if it names them.

        It is given copies of the inputs that it writes, so the graph stays functional and other readers see the old
        values. Inductor drops a copy, and the one back, wherever no later op needs the old value.
        """
        args = prepare.arguments(args) if prepare else args
        given = [x.clone() if i in written else x for i, x in enumerate(args)]
        taken, versions = set(map(storage_id, (*args, *given))), list(map(version, args))
        results = _results(self._recording(args)["run"](*given, **self.keywords(args, sizes)))
        if versions != list(map(version, args)):
            which = "an input that the region does not write" if written else "one of its inputs"
            raise ReplacementError(f"`run` writes to {which}. Write to a new tensor.")
        if any(storage_id(result) in taken for result in results):
            remedy = "Do not return what it writes in place" if written else "Return a new tensor"
            raise ReplacementError(f"`run` returns an input or a view of one. {remedy}.")
        if len(results) != (count := len(outputs) - len(written)):
            besides = f" It also writes {len(written)} of its inputs in place." * bool(written)
            raise ReplacementError(f"`run` returns {len(results)} tensors, and the region has {count}.{besides}")
        made = (*results, *(given[i] for i in written))
        return _apart([_conform(i, *pair) for i, pair in enumerate(zip(made, outputs, strict=True))])

    def keywords(
        self, tensors: Sequence[torch.Tensor], sizes: Mapping[str, Any] = {}, multiprocessors: int = 0
    ) -> dict[str, Any]:
        """The config, with those of the sizes and of the GPU's facts that `run` names."""
        given = {name: size for name, size in sizes.items() if name in self._taken}
        if _MULTIPROCESSORS in self._taken:
            given[_MULTIPROCESSORS] = multiprocessors or _multiprocessors(tensors)
        return self.config | given

    def _recording(self, inputs: Sequence[torch.Tensor]) -> dict[str, Any]:
        """A copy of the module whose launches join the trace in progress."""
        read_only = set(map(storage_id, inputs))
        return self.launching_with(functools.partial(kernels.record, source=self.source, read_only=read_only))

    def launching_with(self, launch: Callable[[kernels.KernelCall], None]) -> dict[str, Any]:
        """A copy of the module whose launches go to `launch`. Kernels keep the original, to find their helpers."""
        copy = dict(self._module)
        for name, value in self._module.items():
            if name in self._kernels:
                copy[name] = kernels.Launcher(value, self.autotune.get(name, 0), launch)
            elif isinstance(value, types.FunctionType) and value.__globals__ is self._module:
                copy[name] = types.FunctionType(value.__code__, copy, name, value.__defaults__, value.__closure__)
                copy[name].__kwdefaults__ = value.__kwdefaults__
        return copy


def _multiprocessors(tensors: Sequence[torch.Tensor]) -> int:
    gpu = next((x.device for x in tensors if x.is_cuda), None)
    return torch.cuda.get_device_properties(gpu).multi_processor_count if gpu else ASSUMED_MULTIPROCESSORS


def _names(statement: ast.stmt) -> set[str]:
    """Those that a module-level statement binds."""
    if isinstance(statement, ast.FunctionDef):
        return {statement.name}
    found = list(ast.walk(statement))
    stored = {node.id for node in found if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {(node.asname or node.name).partition(".")[0] for node in found if isinstance(node, ast.alias)}


def _configs(module: dict[str, Any]) -> list[dict[str, Setting]]:
    configs = module.get("CONFIGS") or [{}]
    if not isinstance(configs, list | tuple) or not all(
        isinstance(config, dict) and all(isinstance(k, str) and isinstance(v, Setting) for k, v in config.items())
        for config in configs
    ):
        raise ReplacementError("CONFIGS must be a list of dicts from `run`'s keywords to numbers, strings or booleans.")
    return list(configs)


def call_prepare(module: dict[str, Any], weights: Sequence[torch.Tensor]) -> Tensors:
    return _tensors(module["prepare"](*weights), "prepare") if "prepare" in module else tuple(weights)


def _results(result: Any) -> Tensors:
    """A region that only writes returns nothing."""
    return () if result is None else _tensors(result, "run")


def _tensors(result: Any, name: str) -> Tensors:
    values = tuple(result) if isinstance(result, list | tuple) else (result,)
    for value in values:
        if not isinstance(value, torch.Tensor):
            raise ReplacementError(f"`{name}` returned a {type(value).__name__}. Return a tensor or a tuple of them.")
    return values


def _apart(results: Sequence[torch.Tensor]) -> Tensors:
    """A write to one output must not show in another. Inductor drops these copies unless the model returns both."""
    storages = [storage_id(result) for result in results]
    return tuple(
        result.clone() if storages[i] in storages[:i] and is_dense(result) else result
        for i, result in enumerate(results)
    )


def _conform(position: int, result: torch.Tensor, expected: Tensor) -> torch.Tensor:
    found = tensor_type(result, lambda size: size)
    if found is None or (found.shape, found.dtype, found.device) != (expected.shape, expected.dtype, expected.device):
        raise ReplacementError(f"Output {position} is {_describe(found)}, and the region's is {_describe(expected)}.")
    return with_strides(result, expected.stride)  # later views rely on eager's


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "not a dense tensor"
    return f"{tensor.dtype}{list(tensor.shape)} stride {list(tensor.stride)} on {tensor.device}"
