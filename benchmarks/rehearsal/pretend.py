"""An H100 that is not there: models on fake CUDA tensors, and the code that Inductor would run on them."""

import ast
import contextlib
import math
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._inductor.scheduler
import triton
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget

from kopt._torch.serving.ops import tree_leaves, tree_map_only
from kopt.graph import kernels
from kopt.graph.replacement import LoadedReplacement
from kopt.runtime.prepared import WeightStore

aten = torch.ops.aten
SHARED_BYTES = 232_448


class Done(BaseException):
    """Passes through torch's handlers."""


def _complain(message: str, *args: Any, **kwargs: Any) -> None:
    """Where torch cannot tell what a kernel writes, it only warns, and then copies every argument on every call."""
    raise RuntimeError(message) from sys.exception()


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """Without a GPU to ask, torch would spell attention out."""
    q, k, v = query, key, value
    if attn_mask is not None:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(q.dtype) if attn_mask.dtype == torch.bool else attn_mask
        attn_mask = attn_mask.expand(*q.shape[:-1], k.shape[-2])
    if q.dtype == torch.float32:
        return aten._scaled_dot_product_efficient_attention(q, k, v, attn_mask, False, 0.0, is_causal, scale=scale)[0]
    return aten._scaled_dot_product_cudnn_attention(q, k, v, attn_mask, False, 0.0, is_causal, scale=scale)[0]


@contextlib.contextmanager
def h100() -> Iterator[None]:
    facts: dict[str, Any] = {"major": 9, "multi_processor_count": 132, "warp_size": 32}
    card = types.SimpleNamespace(**facts, minor=0, name="H100", gcnArchName="", total_memory=80 << 30)
    stand_ins: list[tuple[Any, str, Any]] = [
        (DeviceProperties, "create", lambda device: DeviceProperties("cuda", 0, cc=90, **facts)),
        (CudaInterface, "raise_if_triton_unavailable", staticmethod(lambda *args: None)),
        (torch.cuda, "get_device_properties", lambda *args: card),
        (CudaInterface, "get_device_properties", staticmethod(lambda *args: card)),
        (CudaInterface, "is_bf16_supported", staticmethod(lambda *args, **kwargs: True)),
        (torch.nn.functional, "scaled_dot_product_attention", _attention),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "device", lambda device: contextlib.nullcontext()),
        (torch.utils._triton, "triton_hash_with_backend", lambda: ""),
        (torch._inductor.scheduler, "has_triton", lambda: True),
        (torch.utils._triton, "has_triton_tensor_descriptor_host_tma", lambda: True),
        (triton_kernel_wrap.log, "warning", _complain),
        (triton.runtime.driver, "_active", types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))),
    ]
    settings = {"trace.provenance_tracking_level": 1, "fx_graph_cache": False, "pattern_matcher": False}
    settings["joint_graph_constant_folding"] = False  # it makes real tensors
    with contextlib.ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(mock.patch.object(*stand_in))
        stack.enter_context(torch._inductor.config.patch(settings | {"compile_threads": 1}))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        yield


def code_of(compile_graph: Callable[[], object], read: Callable[[str], Any] = str, quoted: bool = True) -> Any:
    """What Inductor writes, which is never loaded. `read` gets it while Inductor's settings hold.

    With `quoted`, each kernel is a string that can be loaded alone. Torch 2.16 would write it as a function.
    """
    as_code = mock.patch.object(
        PythonWrapperCodegen, "defines_triton_kernels_as_code", lambda _: not quoted, create=True
    )

    def write(lowering: GraphLowering) -> None:
        raise Done(read(lowering.codegen()[0].value))

    try:
        with h100(), as_code, mock.patch.object(GraphLowering, "compile_to_module", write):
            compile_graph()
    except Done as done:
        return done.args[0]
    raise RuntimeError("Inductor wrote no code")


def on_fake_gpu(model: Any, inputs: Any) -> tuple[FakeTensorMode, Any]:
    """Moves a model from the meta device. Returns the mode that it runs in, and its inputs."""
    mode, moved = fake_mode(), dict[int, tuple[torch.Tensor, torch.Tensor]]()

    def move(x: torch.Tensor) -> torch.Tensor:
        if id(x) not in moved:
            with mode:
                fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")
            moved[id(x)] = x, fake
        return moved[id(x)][1]

    for module in model.modules():
        for table in (module._parameters, module._buffers, vars(module)):
            table.update({name: move(x) for name, x in table.items() if isinstance(x, torch.Tensor)})
        if isinstance(module, torch.nn.RNNBase):
            with mock.patch.object(module, "flatten_parameters"):
                module._update_flat_weights()
    for cache in tree_leaves(inputs):
        for layer in getattr(cache, "layers", ()):
            vars(layer).update({name: move(x) for name, x in vars(layer).items() if isinstance(x, torch.Tensor)})
            layer.device = torch.device("cuda:0")
    return mode, tree_map_only(torch.Tensor, move, inputs)


def fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True)


class Store(WeightStore):
    """Prepares fake weights, and launches nothing."""

    def __init__(self, mode: FakeTensorMode, frozen: bool) -> None:
        super().__init__(frozen=frozen)
        self._mode = mode

    def get(self, replacement: LoadedReplacement, weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
        with self._mode, mock.patch.object(kernels, "launch_now", lambda call: None):
            made = LoadedReplacement(replacement.source, replacement.config).prepare(weights)
        return made if self.frozen else replacement.constants(weights, made)


def own_kernels(code: str) -> list[Any]:
    """The replacements' kernels in Inductor's code, compiled as its workers would, and launched up to the driver."""
    made, nodes = list[Any](), list(ast.walk(ast.parse(code)))
    counts = {ast.unparse(node.func): len(node.args) for node in nodes if isinstance(node, ast.Call)}
    with mock.patch.object(triton_helpers, "set_driver_to_gpu"), mock.patch("triton.compile", _keeping(made)):
        for node in nodes:
            match node:
                case ast.Assign(
                    [ast.Name(variable)], ast.Call(args=[ast.Constant(str(name)), ast.Constant(str(text))])
                ):
                    if "user_autotune" in text:
                        tuner = getattr(PyCodeCache.load(text), name)
                        tuner.precompile(warm_cache_only=True)
                        _launch(tuner.compile_results[0], counts[f"{variable}.run"])
    return made


def _launch(result: Any, count: int) -> None:
    """Inductor writes a launcher in Python, with the kernel's constants and the names of its parameters in it."""
    vars(result.kernel).update(dict.fromkeys(("C_impl", "load_kernel", "_init_handles", "_run"), mock.Mock()))
    vars(result.kernel).update(function=1, n_regs=0, n_spills=0)
    result.make_launcher()(*[1] * count, stream=0)


def _keeping(made: list[Any]) -> Callable[..., Any]:
    def compile(*args: Any, **kwargs: Any) -> Any:
        made.append(triton.compiler.compile(*args, **kwargs))
        return made[-1]

    return compile


def outline(kernel: Any) -> tuple[int, ...]:
    """Shared memory, and the counts of the instructions that move memory or use tensor cores."""
    kinds = (r"ld\.global", r"st\.global", r"cp\.async", r"\bw?g?mma\.")
    return kernel.metadata.shared, *(len(re.findall(kind, kernel.asm["ptx"])) for kind in kinds)
