"""Every use of torch's private APIs, so that a new torch version is checked in one place."""

import concurrent.futures
import contextlib
import copy
import functools
import itertools
import operator
import os
import shlex
import sys
import threading
import types
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._inductor.config
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.source import ConstantSource, GlobalStateSource
from torch._dynamo.types import ConvertFrameReturn
from torch._higher_order_ops import triton_kernel_wrap
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _python_dispatch, _pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from kopt.graph.internals.launches import launching_on_cpu, mutating_launch, own_launch, tracing_kernels

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]
Around = Callable[[Any, Any], contextlib.AbstractContextManager[Any]]
OpOverload = torch._ops.OpOverload
TorchDispatchMode = _python_dispatch.TorchDispatchMode
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

# Static compilation needs one entry for each shape that a shared frame meets, so Dynamo's 8 would be too few.
_STATIC_COMPILE_LIMIT = 64
_version = operator.attrgetter("_version")
_serial = itertools.count()


def compile_apart(
    model: Callable[..., Any],
    backend: Backend,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    around: Around | None = None,
) -> Callable[..., Any]:
    """Like torch.compile, with a limit on recompilation and a history of shapes that no other caller shares.

    A call's first graph is compiled inside `around(args, kwargs)`.
    """

    def forward(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    code = forward.__code__.replace(co_name=f"forward_{next(_serial)}")
    own = types.FunctionType(code, forward.__globals__, closure=forward.__closure__)
    turn, kept = _Turn() if around else None, _Kept(backend)
    context: Any = torch._dynamo.optimize(
        _held_weakly(weakref.ref(kept), turn), nopython=fullgraph, dynamic=dynamic or None
    )
    if hasattr(context, "callback"):  # absent under TORCHDYNAMO_DISABLE
        callback = context.callback
        arounds = {code: around} if around else {}
        callback._torchdynamo_orig_backend = _OwnLimit(callback._torchdynamo_orig_backend, dynamic is False, arounds)
    compiled = context(own)
    compiled._kopt_kept = kept
    return functools.partial(turn.take, compiled) if turn else compiled


class _Kept:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.graphs: list[Callable[..., Any]] = []


def _held_weakly(kept: Callable[[], Any], turn: "_Turn | None") -> Backend:
    """Dynamo's caches are never collected, and would keep a dropped model's weights alive through its backend."""

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        kept().graphs.append(compiled := kept().backend(module, inputs))
        graph: Any = weakref.ref(compiled)

        def run(*args: Any) -> Any:
            if turn:
                turn.end()
            return graph()(*args)

        return run

    return backend


class _Turn:
    """One thread at a time looks for its graph. Dynamo reorders a frame's graphs on every hit, so a thread that is
    searching them meanwhile can miss its own, and compile it again."""

    def __init__(self) -> None:
        self._lock, self._holder = threading.Lock(), 0

    def take(self, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.end()  # a model may call itself
        self._lock.acquire()
        self._holder = threading.get_ident()
        try:
            return compiled(*args, **kwargs)
        finally:
            self.end()

    def end(self) -> None:
        if self._holder == threading.get_ident():
            self._holder = 0
            self._lock.release()


class _OwnLimit:
    """Stands in front of Dynamo's frame compiler, where patching its config costs nothing on a cache hit.

    Dynamo counts compilations per code object, across models. Past its limit a frame runs any cached graph whose
    guards pass, whichever backend made it.
    """

    def __init__(self, compile_frame: Any, static: bool, arounds: Mapping[types.CodeType, Around]) -> None:
        self._torchdynamo_orig_backend = compile_frame
        self.static, self.arounds = static, arounds
        self.counts: weakref.WeakKeyDictionary[types.CodeType, int] = weakref.WeakKeyDictionary()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torchdynamo_orig_backend, name)

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        count = self.counts.get(frame.f_code, 0)
        if count >= max(torch._dynamo.config.recompile_limit, _STATIC_COMPILE_LIMIT if self.static else 0):
            return ConvertFrameReturn(apply_to_code=False)
        patch: dict[str, Any] = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
        if self.static:
            patch |= {"automatic_dynamic_shapes": False, "assume_static_by_default": True}
        around = self.arounds.get(frame.f_code)
        inside = around(frame.f_locals["args"], frame.f_locals["kwargs"]) if around else contextlib.nullcontext()
        with torch._dynamo.config.patch(patch), inside, tracing_kernels():
            result = self._torchdynamo_orig_backend(frame, *args, **kwargs)
        self.counts[frame.f_code] = count + 1
        return result


@contextlib.contextmanager
def dynamic_axes(tensor: torch.Tensor, axes: Sequence[int]) -> Iterator[None]:
    """What Dynamo compiles inside the block leaves these sizes open. The tensor keeps no mark."""
    with mock.patch.dict(vars(tensor), _dynamo_weak_dynamic_indices=set()):
        torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
        yield


def symbol_of(size: Any) -> Any:
    """The symbol that a symbolic size is; None for a number or a formula."""
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


def evaluator(symbols: Mapping[Any, Any]) -> Callable[[Any], Any]:
    """Gives a symbolic number's value, which is symbolic if the symbols' are. An unknown symbol is a KeyError."""
    value = functools.cache(functools.partial(sympy_interp, PythonReferenceAnalysis, dict(symbols)))
    return lambda x: value(x.node.expr) if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) else x


def state_bound(size: torch.SymInt, most: int) -> None:
    torch._check(size <= most)


def recompile_unless(holds: Callable[[], bool], description: str) -> None:
    """Inside a backend: adds a guard to the frame that is being compiled."""

    def install(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    torch._guards.TracingContext.get().guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))


def untraced(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, hidden from a Dynamo trace that encloses it."""
    return torch._dynamo.disable(fn)


def inductor_config(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's settings for these torch.compile arguments. Raises RuntimeError for an unknown mode or option."""
    wrapper = torch._TorchCompileInductorWrapper(arguments.get("mode"), arguments.get("options"), None)
    return dict(wrapper.config)


def inductor(module: fx.GraphModule, inputs: Sequence[Any], config: Mapping[str, Any]) -> Callable[..., Any]:
    from torch._inductor import compile_fx

    with launching_on_cpu(module, inputs):
        compiled: Any = compile_fx.compile_fx(module, list(inputs), config_patches=dict(config))
    return compiled


def inductor_for_aten(
    module: fx.GraphModule, inputs: Sequence[Any], static: Iterable[int], config: Mapping[str, Any]
) -> Callable[..., Any]:
    """Compiles an ATen graph. CUDA graphs would copy every input that is not marked static on each call."""
    static = set(static)
    module.meta["dynamo_compile_id"] = torch._guards.CompileContext.current_compile_id()
    constants = itertools.chain(module.named_parameters(), module.named_buffers())
    module._param_name_to_source = {name: ConstantSource(name) for name, _ in constants}  # type: ignore[assignment]
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        node._dynamo_source = None
        if position in static:
            node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}
    _keep_layouts(module)
    with autocast_off():
        compiled = inductor(module, inputs, _launch_settings(module) | dict(config))
    # Dynamo hides whatever a backend returns from itself, so the wrapper that does the same here only costs time.
    compiled = getattr(compiled, "_torchdynamo_orig_callable", compiled)
    # Inductor reads these again when it loads the kernels, so `portable.save` keeps them.
    vars(compiled)["_kopt_settings"] = _launch_settings(module)
    return compiled


def _launch_settings(module: fx.GraphModule) -> dict[str, Any]:
    launches = module.graph.find_nodes(op="call_function", target=mutating_launch)
    theirs = module.graph.find_nodes(op="call_function", target=own_launch)
    settings: dict[str, Any] = {}
    if any(isinstance(value, float) for node in launches for value in node.kwargs["kwargs"].values()):
        # Triton passes a Python float as float32. Inductor's float64 would change the kernel that was gated.
        settings["_use_fp64_for_unbacked_floats"] = False
    if launches and not any(node.kwargs["tma_descriptor_metadata"] for node in (*launches, *theirs)):
        # The quick launcher that Inductor uses for its own kernels. It cannot pass descriptors.
        settings["static_launch_user_defined_triton_kernels"] = True
    elif launches:
        # A descriptor needs 16-byte alignment. Inductor copies an input that lacks it, but by default only if the
        # input that it compiled for had it.
        settings["assume_aligned_inputs"] = True
    return settings


def _fused_convolution_type(x: torch.Tensor, weight: torch.Tensor, *args: Any) -> torch.Tensor:
    *_, stride, padding, dilation, groups = args
    shape = torch.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups).shape
    layouts = set(map(suggest_memory_format, (x, weight))) - {torch.contiguous_format}
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=next(iter(layouts), None))


# torch cannot trace these, because nothing tells it their results' shapes.
_FUSED_CONVOLUTIONS = (torch.ops.aten.cudnn_convolution_relu.default, torch.ops.aten.cudnn_convolution_add_relu.default)
_shapes = torch.library.Library("aten", "IMPL", "Meta")
for _op in _FUSED_CONVOLUTIONS:
    if not _op.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta):
        _shapes.impl(_op, _fused_convolution_type)


def _keep_layouts(module: fx.GraphModule) -> None:
    """Inductor would hand a fused convolution contiguous operands, which it would then copy."""
    from torch._inductor import lowering

    for op in _FUSED_CONVOLUTIONS:
        if module.graph.find_nodes(op="call_function", target=op):
            lowering.make_fallback(op, lowering.constrain_to_fx_strides, warn=False)


def autocast_off() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def autocast_on() -> bool:
    return torch._C._is_any_autocast_enabled()


@dataclass
class Functionalized:
    """AOTAutograd's view of a Dynamo graph. `wrapper` runs `slot[0]` with whatever the ATen graph leaves out."""

    module: fx.GraphModule
    fakes: list[Any]
    static: list[int]
    plain: bool  # the ATen graph takes and returns exactly what Dynamo's does, so `wrapper` adds nothing
    wrapper: Callable[..., Any]
    slot: list[Callable[..., Any]]


def functionalize(module: fx.GraphModule, inputs: Sequence[Any]) -> Functionalized:
    slot: list[Callable[..., Any]] = []
    seen: list[Any] = []

    def keep(aten: fx.GraphModule, fakes: list[Any]) -> Callable[..., Any]:
        seen.extend([aten, list(fakes), torch._guards.TracingContext.get().fw_metadata])

        def boxed(args: list[Any]) -> Any:
            return slot[0](*args)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    wrapper = aot_autograd(fw_compiler=keep, keep_inference_input_mutations=True)(module, list(inputs))
    aten, fakes, meta = seen
    plain = (
        len(fakes) == len(inputs)
        and all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in inputs if isinstance(x, torch.Tensor))
        and len(tree_leaves(aten.graph.output_node().args)) == len(tree_leaves(module.graph.output_node().args))
        and not (meta.num_mutated_inp_runtime_indices or meta.num_outputs_aliased or meta.tokens)
        and meta.grad_enabled_mutation is None
    )
    return Functionalized(aten, fakes, list(meta.static_input_indices), plain, wrapper, slot)


def as_fakes(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Inside a backend, stand-ins that belong to its trace; elsewhere the tensors themselves."""
    context = torch._guards.TracingContext.try_get()
    if context is None or context.fake_mode is None:
        return list(tensors)
    # One each: a tensor that comes twice today would be traced as one input, and may be two after weights change.
    return [context.fake_mode.from_tensor(tensor.detach(), static_shapes=True) for tensor in tensors]


def trace_ops(fn: Callable[..., Any], likes: Sequence[torch.Tensor | Callable[[], torch.Tensor]]) -> fx.GraphModule:
    """The ATen ops that `fn` runs, on stand-ins for tensors, or for what tensor factories would make."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with torch._guards.tracing(None), torch.inference_mode(False), torch.no_grad(), autocast_off(), mode:
        fakes = [x() if callable(x) else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
                 for x in likes]  # fmt: skip
        return make_fx(lambda *args: fn(*args))(*fakes)


def trace_open(
    fn: Callable[..., Any], ranges: Mapping[str, tuple[int, int, int]], make: Callable[..., Sequence[torch.Tensor]]
) -> tuple[fx.GraphModule, list[str]]:
    """The ops of `fn(*sizes, *make(*sizes))`, and what they assume of the sizes besides (example, least, most)."""
    known = ShapeEnv()
    mode, sizes, names = FakeTensorMode(allow_non_fake_inputs=True, shape_env=known), [], {}
    for name, (example, least, most) in ranges.items():
        symbol = known.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        known.constrain_symbol_range(symbol, least, most)
        sizes.append(known.create_symintnode(symbol, hint=example))
        names[symbol] = type(symbol)(name)
    with torch._guards.tracing(None), torch.inference_mode(False), torch.no_grad(), autocast_off(), mode:
        module = make_fx(lambda *args: fn(*args), tracing_mode="symbolic")(*sizes, *make(*sizes))
    return module, [str(guard.expr.xreplace(names)) for guard in known.guards]


def record_launch(
    kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any], descriptors: dict[str, list[int]]
) -> None:
    """Adds a Triton launch to the trace in progress. This is `wrap_triton`'s last step, which drops descriptors."""
    in_graph = {name: value for name, value in arguments.items() if isinstance(value, fx.node.base_types)}
    others = {name: value for name, value in arguments.items() if name not in in_graph}
    table = triton_kernel_wrap.kernel_side_table
    triton_kernel_wrap.triton_kernel_wrapper_mutation(
        kernel_idx=table.add_kernel(kernel),
        constant_args_idx=table.add_constant_args(others),
        grid=[grid],  # type: ignore[list-item]
        tma_descriptor_metadata={
            name: triton_kernel_wrap.create_tma_stable_metadata(list(block)) for name, block in descriptors.items()
        },
        kwargs=in_graph,
    )


def schema_of(op: Any) -> Any:
    return op._schema


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake ones included."""
    return tensor.untyped_storage()._cdata


def version(tensor: torch.Tensor) -> int:
    """Counts in-place writes. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """`version` of each, quickly enough for every call. A tensor that is `volatile` never has the same one twice."""
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return [next(_serial) if volatile(tensor) else version(tensor) for tensor in tensors]


def volatile(tensor: torch.Tensor) -> bool:
    """Whether it may be state, such as a cache, whose writes leave no trace."""
    return tensor.is_inference() and not isinstance(tensor, torch.nn.Parameter)


@dataclass
class InductorOutput:
    """The Python module that Inductor wrote, and the `stack_trace` of the nodes behind each provenance handle."""

    module: types.ModuleType
    origins: dict[str, list[str]]


@contextlib.contextmanager
def recording_output() -> Iterator[list[InductorOutput]]:
    """Collects what Inductor generates inside the block; the last entry is the graph that was asked for."""
    from torch._inductor import debug
    from torch._inductor.graph import GraphLowering

    outputs: list[InductorOutput] = []
    generate = GraphLowering.compile_to_module

    def record(lowering: GraphLowering) -> Any:
        module: Any = generate(lowering)
        outputs.append(InductorOutput(module, dict(debug._inductor_kernel_stack_trace)))
        return module

    settings = {"trace.provenance_tracking_level": 1, "fx_graph_cache": False, "fx_graph_remote_cache": False}
    with (
        mock.patch.object(GraphLowering, "compile_to_module", record),
        torch._inductor.config.patch(settings),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield outputs


@contextlib.contextmanager
def around_compiler(
    compiling: Callable[[], contextlib.AbstractContextManager[Any]],
    timing: Callable[[], contextlib.AbstractContextManager[Any]],
) -> Iterator[None]:
    """Inside the block, Dynamo, Inductor and Triton compile within `compiling()`, and autotune within `timing()`."""
    import triton
    from torch._dynamo import convert_frame
    from torch._inductor import compile_fx
    from torch._inductor.runtime.benchmarking import benchmarker
    from triton.runtime import build

    def within(context: Callable[[], Any], fn: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with context():
                return fn(*args, **kwargs)

        return call

    hooks = [(compiling, convert_frame, "_compile"), (compiling, compile_fx, "compile_fx")]
    hooks += [(compiling, triton, "compile"), (compiling, triton.compiler, "compile"), (compiling, build, "_build")]
    hooks += [(compiling, sys.modules[__name__], "trace_ops"), (compiling, sys.modules[__name__], "trace_open")]
    with contextlib.ExitStack() as stack:
        for context, owner, name in [*hooks, (timing, benchmarker, "benchmark_gpu")]:
            stack.enter_context(mock.patch.object(owner, name, within(context, getattr(owner, name))))
        stack.enter_context(_compiling_neighbours(compiling))
        stack.enter_context(whole_cache_files())
        yield


@contextlib.contextmanager
def whole_cache_files() -> Iterator[None]:
    """Inductor writes these in place and trusts any that exist, so a kill or a full disk would spoil its cache."""
    from torch._inductor import cpp_builder
    from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedTritonKernel as Kernel

    run, reload = cpp_builder.run_compile_cmd, Kernel.reload_cubin_from_raw

    @contextlib.contextmanager
    def renamed_to(target: str) -> Iterator[str]:
        partial = f"{target}.{uuid.uuid4().hex}.part"
        try:
            yield partial
            os.replace(partial, target)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)

    def run_compiler(cmd_line: str, cwd: str) -> None:
        words = shlex.split(cmd_line)
        if "-o" not in words:
            return run(cmd_line, cwd)
        at = words.index("-o") + 1
        with renamed_to(os.path.join(cwd, words[at])) as words[at]:
            return run(shlex.join(words), cwd)

    def reload_cubin(kernel: Any, filepath: str) -> str:
        if kernel.cubin_path is None:
            with renamed_to(filepath) as partial:
                reload(kernel, partial)
            kernel.cubin_path = filepath
        return kernel.cubin_path

    with (
        mock.patch.object(cpp_builder, "run_compile_cmd", run_compiler),
        mock.patch.object(Kernel, "reload_cubin_from_raw", reload_cubin),
    ):
        yield


def _compiling_neighbours(compiling: Callable[[], contextlib.AbstractContextManager[Any]]) -> Any:
    """Coordinate descent compiles one config at a time. This fills Triton's cache with its next steps, in threads."""
    from torch._inductor.runtime import coordinate_descent_tuner as descent
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    tune = CachingAutotuner._coordinate_descent_tuning

    def neighbours(tuner: Any, best: Any) -> Iterator[Any]:
        for name in tuner.tunable_fields:
            now = descent.get_field(best, name)
            for value in () if now is None else tuner.get_neighbour_values(name, now):
                descent.set_field(config := copy.deepcopy(best), name, value)
                if tuner.is_valid_config(config) and tuner.lookup_in_cache(config) is None:
                    yield config

    def tune_ahead(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        tuner, seen = kernel.coordesc_tuner, set()
        compare = tuner.compare_config

        def compare_ahead(measure: Any, candidate: Any, best: Any, timing: float) -> Any:
            if str(best) not in seen:
                seen.add(str(best))
                with compiling(), concurrent.futures.ThreadPoolExecutor() as threads:
                    for config in neighbours(tuner, best):
                        threads.submit(kernel._precompile_config, config)  # the tuner meets any error again itself
            return compare(measure, candidate, best, timing)

        with mock.patch.object(tuner, "compare_config", compare_ahead):
            return tune(kernel, *args, **kwargs)

    return mock.patch.object(CachingAutotuner, "_coordinate_descent_tuning", tune_ahead)


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)
