"""The SPEC `model.pt2`: a program that torch.export saved, with its own example inputs and ranges."""

import importlib
import logging
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from kopt._torch.serving.ops import tree_leaves, tree_map
from kopt.bundle.sizes import MAX_DIMENSIONS
from kopt.capture.blame import user_error
from kopt.errors import SpecError
from kopt.spec import Call, Spec

_STATIC = "static"


def exported_spec(path: str, device: str | None, args: Mapping[str, Any]) -> Spec:
    """`args` may bound the program's dimensions, and name modules to `import` before it is loaded."""
    bounds = dict(args)
    for module in filter(None, str(bounds.pop("import", "")).split(",")):
        importlib.import_module(module.strip())
    program = _load(path)
    if program.example_inputs is None:
        raise SpecError(
            f"{path} has no example inputs. Set the program's `example_inputs` to (args, kwargs) and save it again, "
            "or write a factory that returns (torch.export.load(path).module(), inputs)."
        )
    call = Call(*program.example_inputs[0], **program.example_inputs[1])
    given = [*call.args, *call.kwargs.values()]
    tensors = [x for x in tree_leaves([given, [*program.state_dict.values()]]) if isinstance(x, torch.Tensor)]
    found = "cuda" if any(x.is_cuda for x in tensors) else "cpu"
    if device not in (None, found):
        raise SpecError(
            f"--device is {device}, and {path} was exported on {found}. A program is used as it was saved, so export "
            f"it on {device}, or save what torch.export.passes.move_to_device_pass returns."
        )
    model = program.module()
    model.training = False  # the mode is fixed in the graph, and torch refuses `eval()`
    return Spec(model, call, dynamic_shapes=_Dimensions(path, program, given).dynamic_shapes(bounds))


def _load(path: str) -> ExportedProgram:
    causes: list[BaseException | None] = []

    def note_cause(record: logging.LogRecord) -> bool:
        causes.append(sys.exception())
        return True

    # torch logs the real error while it handles it, and then raises one that only points to the log.
    log = logging.getLogger("torch.export")
    log.addFilter(note_cause)
    try:
        return torch.export.load(path)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise SpecError(
            f"torch {torch.__version__} cannot load {path}: {user_error(next(filter(None, causes), error))}. If the "
            "program uses a library's types or operators, give --arg import=MODULE. Otherwise export it again here."
        ) from error
    finally:
        log.removeFilter(note_cause)


class _Dimensions:
    """The sizes that vary in a program's inputs.

    The file keeps their bounds but not their names, so each is named for an input and an axis that has it: `x_0`.
    """

    def __init__(self, path: str, program: ExportedProgram, given: list[Any]) -> None:
        self._path, self._given, self._ranges = path, given, program.range_constraints
        nodes = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
        inputs = [node for node, spec in nodes if spec.kind == InputKind.USER_INPUT]
        self._axes: dict[int, dict[int, Any]] = {}  # each tensor's varying sizes, as sympy expressions
        places = []
        for node, example in zip(inputs, tree_leaves(given), strict=True):
            for axis, size in enumerate(node.meta["val"].shape if isinstance(example, torch.Tensor) else ()):
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    self._axes.setdefault(id(example), {})[axis] = size.node.expr
                    places.append((f"{node.name}_{axis}", size.node.expr, example.shape[axis]))
        self._named: dict[str, tuple[Any, int]] = {}  # each name's expression, and its size in the example
        seen: set[Any] = set()
        for name, expression, size in sorted(places, key=lambda place: not place[1].is_symbol):
            if not seen.issuperset(expression.free_symbols):
                self._named[name] = expression, size
                seen |= expression.free_symbols

    def dynamic_shapes(self, bounds: Mapping[str, Any]) -> list[Any] | None:
        if unknown := sorted(set(bounds) - set(self._named)):
            known = f"Its dimensions are {', '.join(self._named)}." if self._named else "Its shapes are all fixed."
            raise SpecError(f"{self._path} has no dimension {unknown[0]!r} for --arg to bound. {known}")
        settled = self._settled(bounds)
        varying = {name: size for name, (size, _) in self._named.items() if size not in settled}
        if len(varying) > MAX_DIMENSIONS:
            raise SpecError(
                f"{self._path} has the dimensions {', '.join(varying)}, and a range has at most {MAX_DIMENSIONS}. "
                f"Keep one at the example's size with --arg NAME={_STATIC}, or tie two with --arg NAME=OTHER."
            )
        if unbounded := [name for name, size in varying.items() if name not in bounds and not self._most(size)]:
            raise SpecError(
                f"{self._path} sets no upper bound on {', '.join(unbounded)}, each named for an input and its axis. "
                f"The gates need one, so give {' '.join(f'--arg {name}=MAX' for name in unbounded)}. "
                "If one always equals another, give --arg NAME=OTHER for it instead."
            )
        dims = {size: self._dim(name, bounds.get(name)) for name, size in varying.items()}

        def entry(leaf: Any) -> dict[int, Any] | None:
            sizes = {axis: size.subs(settled) for axis, size in self._axes.get(id(leaf), {}).items()}
            return {axis: self._derived(x, dims) for axis, x in sizes.items() if x.free_symbols & dims.keys()} or None

        entries = [tree_map(entry, x) if any(map(entry, tree_leaves(x))) else None for x in self._given]
        return entries if dims else None

    def _settled(self, bounds: Mapping[str, Any]) -> dict[Any, Any]:
        """The value of each dimension that is held at the example's size, or is tied to another."""
        settled = {}
        for name, bound in bounds.items():
            size, example = self._named[name]
            if bound == _STATIC:
                settled[size] = example
            elif isinstance(bound, str) and bound in self._named:
                other, its_example = self._named[bound]
                if example != its_example or isinstance(bounds.get(bound), str):
                    raise SpecError(
                        f"--arg {name}={bound} needs sizes that are equal in the example, where they are {example} and "
                        f"{its_example}, and needs {bound} to have bounds of its own. Correct it."
                    )
                settled[size] = other
        return settled

    def _most(self, size: Any) -> int | None:
        upper = self._ranges[size].upper if size in self._ranges else None
        return int(upper) if upper is not None and upper.is_Integer else None

    def _dim(self, name: str, bound: Any) -> Dim:
        symbol, example = self._named[name]
        if not symbol.is_symbol:
            raise SpecError(
                f"In {self._path}, {name} is {symbol}, and no input's size is that dimension by itself, which a range "
                f"needs. Keep it at the example's size with --arg {name}={_STATIC}."
            )
        lower, most = max(int(self._ranges[symbol].lower), 1), self._most(symbol)
        floor = lower if lower > 2 else 1  # Dim.AUTO records 2, but the program does not check a bound so low
        match most if bound is None else bound:
            case int(high):
                low = lower
            case [int(low), int(high)]:
                pass
            case _:
                raise SpecError(
                    f"--arg {name} is {bound!r}. Give an upper bound, [MIN,MAX], another dimension or {_STATIC}."
                )
        if not floor <= low <= example <= high <= (most or high) or low == high:
            allowed = f"{floor} to {most}" if most else f"{floor} or more"
            raise SpecError(
                f"--arg {name} asks for sizes {low} to {high}. Give a range that holds the example's size, {example}, "
                f"and that the program allows ({allowed}), or give {_STATIC}."
            )
        return Dim(name, min=low, max=high)

    def _derived(self, size: Any, dims: Mapping[Any, Any]) -> Any:
        symbol = next(iter(size.free_symbols & dims.keys()))
        offset, rest = size.as_coeff_Add()
        step, root = rest.as_coeff_Mul()
        if root != symbol or step < 1:
            raise SpecError(
                f"In {self._path}, an input's size is {size}, and a range needs sizes of the form a * dimension + b. "
                f"Keep the dimension at the example's size with --arg {dims[symbol].__name__}={_STATIC}."
            )
        scaled = dims[symbol] if step == 1 else int(step) * dims[symbol]
        return scaled + int(offset) if offset else scaled
