"""Knowing a graph of Dynamo's again in another process, without tracing it further."""

import hashlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch import fx

from kopt._torch.serving.tensors import storage_id

_ALIGNMENT = 16
_KNOWN_OPS = ("aten", "prims", "kopt")
_SWITCHES = {
    "flash_sdp_enabled": torch.backends.cuda.flash_sdp_enabled,
    "mem_efficient_sdp_enabled": torch.backends.cuda.mem_efficient_sdp_enabled,
    "cudnn_sdp_enabled": torch.backends.cuda.cudnn_sdp_enabled,
    "math_sdp_enabled": torch.backends.cuda.math_sdp_enabled,
    "math_sdp_allow_fp16_bf16_reduction": torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed,
    "cudnn_enabled": lambda: torch.backends.cudnn.enabled,
    "mkldnn_enabled": lambda: torch.backends.mkldnn.enabled,
    "deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
}


class NotPortable(Exception):
    """This graph's code cannot be carried to another process. The message is a clause that says why."""


def graph_key(module: fx.GraphModule, inputs: Sequence[Any], owned: Collection[int]) -> str:
    """Equal where the ops and the inputs' types are. `owned` holds the ids of the model's tensors."""
    from torch._functorch._aot_autograd import autograd_cache

    numbers: dict[fx.Node, Any] = {node: (fx.Node, number) for number, node in enumerate(module.graph.nodes)}
    steps = []
    for node in module.graph.nodes:
        try:
            autograd_cache.check_node_safe(node)
        except autograd_cache.BypassAOTAutogradCache:
            raise NotPortable(f"torch cannot tell from its name what {node.name} does") from None
        # The compiler may build such a number's value in, under a guard that `size_guards` cannot express.
        if isinstance(node.meta.get("example_value"), torch.SymFloat):
            raise NotPortable("it takes a Python float that varies")
        steps.append((node.op, _target(node), fx.map_arg((node.args, node.kwargs), numbers.__getitem__)))
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    if any(type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout != torch.strided for x in tensors):
        raise NotPortable("an input is a tensor subclass or is sparse")
    placeholders = module.graph.find_nodes(op="placeholder")
    types = [(_type(node, x), id(x) in owned) for node, x in zip(placeholders, inputs, strict=True)]
    # With gradients off throughout, it makes no difference which inputs would take them.
    tracked = torch.is_grad_enabled() or any(node.target is torch._C._set_grad_enabled for node in numbers)
    gradients = (torch.is_grad_enabled(), [x.requires_grad for x in tensors]) if tracked else None
    return _digest((steps, types, gradients, _overlaps(tensors)))


def _target(node: fx.Node) -> str:
    target: Any = node.target
    if node.op in ("get_attr", "call_module"):
        raise NotPortable(f"it holds {node.name}, a tensor or a module that is not one of its inputs")
    if node.op != "call_function":
        return target if node.op == "call_method" else ""
    is_op = isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
    # The name of such an op says nothing of the code that the compiler puts in its place.
    if is_op and str(target).partition(".")[0] not in _KNOWN_OPS:
        raise NotPortable(f"it calls {target}, which is not an ATen op")
    return fx.node._get_qualified_name(target)


def _type(node: fx.Node, real: Any) -> object:
    fake = node.meta["example_value"]
    if isinstance(fake, torch.SymInt):
        return str(fake)
    if not isinstance(fake, torch.Tensor):
        raise NotPortable(f"an input is a {type(real).__name__}")
    # Inductor takes a weight's alignment on trust, and CUDA graphs its address.
    aligned = real.storage_offset() * real.element_size() % _ALIGNMENT == 0
    static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    layout = fake.shape, fake.stride(), fake.dtype, fake.device, real.is_conj(), real.is_neg()
    return layout, aligned, static, type(real).__name__


def _overlaps(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int, int]]:
    """Which inputs share memory, and at what distance, since a write to one then shows in another.

    Parameters that only lie side by side do not count, because checkpoints pack them freely.
    """
    spans = sorted((storage_id(x), *_span(x), position) for position, x in enumerate(tensors))
    found = []
    for _, group in itertools.groupby(spans, key=lambda span: span[0]):
        _, starts, ends, positions = zip(*group, strict=True)
        apart = all(end <= start for end, start in zip(ends, starts[1:], strict=False))
        if len(positions) > 1 and not (apart and all(type(tensors[i]) is torch.nn.Parameter for i in positions)):
            found += [(position, positions[0], start) for position, start in zip(positions, starts, strict=True)]
    return sorted(found)


def _span(x: torch.Tensor) -> tuple[int, int]:
    """Where its bytes start and end in its storage."""
    first = int(x.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return first * x.element_size(), (last + 1) * x.element_size()


def settings(config: Mapping[str, Any], precision: Mapping[str, str], on_gpu: bool) -> dict[str, str]:
    """A digest of each setting that the compiled code depends on, by name."""
    inductor: Any = torch._inductor.config
    with inductor.patch(dict(config)):
        if refused := [name for name in ("freezing", "cpp_wrapper", "fx_wrapper") if getattr(inductor, name)]:
            raise NotPortable(f"Inductor's {refused[0]} is on")
        values = inductor.save_config_portable(ignore_private_configs=False)
        values |= {name: getattr(inductor, name) for name in inductor._config if "custom" in name and "." not in name}
    # A server need have no compiler at all.
    found: dict[str, Any] = {f"Inductor's {name}": x for name, x in values.items() if not name.endswith("cxx")}
    found |= {name: read() for name, read in _SWITCHES.items()}
    found |= {f"the flag {name}": value for name, value in precision.items()}
    found["autocast"] = [torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")]
    found["the default dtype"] = torch.get_default_dtype()
    found["the number of threads"] = None if on_gpu else torch.get_num_threads()
    found["torch's commit"] = torch.version.git_version
    return {name: _digest(sorted(x, key=repr) if isinstance(x, set) else x)[:12] for name, x in found.items()}


def size_guards(inputs: Sequence[Any]) -> str:
    """Inside a backend: all that has been assumed so far of the symbolic sizes among its inputs."""
    context = torch._guards.TracingContext.get()
    if context.guards_context.aotautograd_guards:
        raise NotPortable("it writes to inputs that overlap")
    sizes = _sizes(inputs)
    if not sizes:
        return ""
    known = sizes[0].node.shape_env
    return known.produce_guards_expression(sizes, guards=known.get_pruned_guards(sizes)) or ""


def guards_hold(guards: str, inputs: Sequence[Any]) -> bool:
    """If `size_guards` holds for these inputs, Dynamo is made to check it on every call."""
    if not guards:
        return True
    sizes = _sizes(inputs)
    evaluate = sizes[0].node.shape_env.evaluate_guards_expression
    return bool(evaluate(guards, [size.node.hint for size in sizes]) and evaluate(guards, sizes))


def _sizes(inputs: Sequence[Any]) -> list[Any]:
    return [x for x in inputs if isinstance(x, torch.SymInt) and x.node.hint is not None]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
