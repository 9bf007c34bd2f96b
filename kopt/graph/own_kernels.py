"""Between torch's form of a model's own Triton launch, which points into this process, and `launch.OwnLaunch`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kopt._torch.serving.triton_launches import kernel_table
from kopt.bundle.allowlist import check_source
from kopt.errors import ReplacementError
from kopt.graph.ir import LAUNCH, Arg, Atom, Const, Node, Ref
from kopt.graph.kernel_source import kernel_source, refused_line, spelling
from kopt.graph.kernels import OPTIONS
from kopt.graph.launch import Config, OwnLaunch

ENTRY = "\n\ndef run():\n    pass\n"


def read(call: Mapping[str, Any], convert: Callable[[Any], Atom], nodes: Sequence[Node]) -> Node:
    """The LAUNCH for the keywords of torch's form."""

    def atom(value: Any) -> Atom:
        value = value.value if isinstance(value, tl.constexpr) else value
        if isinstance(value, JITFunction):
            return Const("opaque", kernel_source(value).source)
        if type(value) is tl.dtype and (name := spelling(value)):
            return Const("triton", name.removeprefix("tl."))
        return Const("opaque", repr(list(map(atom, value)))) if isinstance(value, tuple | list) else convert(value)

    outer: Any = kernel_table.get_kernel(call["kernel_idx"])
    kernel = outer
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    found = kernel_source(kernel)
    given = {**kernel_table.get_constant_args(call["constant_args_idx"]), **call["kwargs"]}
    atoms = {name: atom(given[name]) for name in (*kernel.arg_names, *sorted(given)) if name in given} | found.lifted
    tensors = {name: x for name, x in atoms.items() if isinstance(x, Ref)}
    chosen = [config.all_kwargs() for config in outer.configs] if isinstance(outer, Autotuner) else [{}]
    chosen = [{name: x for name, x in (OPTIONS | one).items() if (name, x) != ("num_ctas", 1)} for one in chosen]
    configs = tuple(
        Config({name: atom(value) for name, value in sorted(one.items())}, tuple(map(atom, grid)))
        for one, grid in zip(chosen, call["grid"] * (len(chosen) // len(call["grid"])), strict=True)
    )
    scalars = {name: x for name, x in atoms.items() if name not in tensors}
    written = tuple(name for name in tensors if name in call["tensors_to_clone"])
    launch = OwnLaunch(found.name, found.source, tuple(tensors), written, scalars, configs)
    sizes = [x for config in configs for x in config.grid if isinstance(x, Ref)]
    # A Size is written as its plain value.
    args = (msgspec.json.encode(launch, enc_hook=int).decode(), (*tensors.values(), *sizes))
    if descriptors := call["tma_descriptor_metadata"]:
        blocks: dict[str, Arg] = {"descriptors": repr(sorted(descriptors.items()))}
        return Node(LAUNCH, "fixed", None, args, blocks, "it takes a TMA descriptor")
    if sizes or not all(nodes[x.node].tensor for x in tensors.values()):
        return Node(LAUNCH, "fixed", None, args, obstacle="its grid or an argument depends on values")
    return Node(LAUNCH, "fixed", None, args, obstacle=_obstacle(launch, (*kernel.arg_names, *OPTIONS, *found.lifted)))


def _obstacle(launch: OwnLaunch, parameters: Sequence[str]) -> str:
    for name, value in (item for config in launch.configs for item in (launch.scalars | config.settings).items()):
        if name not in parameters:
            return f"it sets {name}, and a replacement can set only {' and '.join(OPTIONS)}"
        if isinstance(value, Const) and value.kind not in ("float", "triton"):
            return f"its argument {name} is not a tensor, a number, a string or a Triton type"
    return _refusal(launch.source) if launch.written else "it writes nothing"


@functools.lru_cache(maxsize=128)
def _refusal(source: str) -> str:
    try:
        check_source(source + ENTRY)
    except ReplacementError as error:
        return f"its source cannot go in a bundle: {refused_line(source, error)}"
    return ""
