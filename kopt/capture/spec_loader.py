"""Turning a SPEC into a model with its inputs."""

import importlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kopt._torch.serving.ops import tree_map_only
from kopt.capture.blame import user_error
from kopt.capture.exported_program import exported_spec
from kopt.capture.hugging_face import hugging_face_spec
from kopt.errors import KoptError, ResourceError, SpecError
from kopt.spec import Spec, SpecRef, split_spec
from kopt.workers.exclusive import busy_gpu

_CONVENTION = ("Model", "get_inputs", "get_init_inputs")


def load_spec(ref: SpecRef, seed: int) -> Spec:
    if ref.device == "cuda" and not torch.cuda.is_available():
        raise ResourceError("--device cuda was given, and torch finds no GPU. Run `kopt doctor` to see why.")
    device = ref.device or ("cuda" if torch.cuda.is_available() else "cpu")
    where, name = split_spec(ref.text)
    try:
        torch.manual_seed(seed)
        if where == "hf":
            return hugging_face_spec(name, device, ref.args)
        if where.endswith(".pt2"):
            return exported_spec(where, ref.device, ref.args)
        if where == "example":
            module = importlib.import_module(f"kopt.examples.{name}")
            if not hasattr(module, "factory"):
                return _by_convention(module, ref, device, seed)
            with torch.device(device):
                return _from_factory(module, "factory", ref)
        module = _run_file(Path(where)) if where.endswith(".py") else _import(where)
        return _from_factory(module, name, ref) if name else _by_convention(module, ref, device, seed)
    except KoptError:
        raise
    except (Exception, SystemExit) as error:  # the user's code
        fault = SpecError(f"{ref.text} raised {user_error(error)}. Fix the SPEC and run again.")
        raise busy_gpu(error) or fault from error


def _run_file(path: Path) -> types.ModuleType:
    sys.path.insert(0, str(path.resolve().parent))  # so that it can import its neighbours
    spec = importlib.util.spec_from_file_location("kopt_user_spec", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Not through the loader, whose bytecode cache misses an edit of the same size within one second.
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def _import(name: str) -> types.ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(name)


def _by_convention(module: types.ModuleType, ref: SpecRef, device: str, seed: int) -> Spec:
    if missing := [name for name in _CONVENTION if not hasattr(module, name)]:
        raise SpecError(
            f"{ref.text} does not define {', '.join(missing)}. Define {', '.join(_CONVENTION)}, "
            "or name a function that returns (model, inputs), as in file.py:factory."
        )
    if ref.args:
        raise SpecError(f"--arg is for a factory, and {ref.text} names none. Use file.py:factory, or drop --arg.")

    def make(on: str) -> tuple[Any, Any]:
        torch.manual_seed(seed)
        with torch.device(on):
            return module.Model(*module.get_init_inputs()), module.get_inputs()

    try:
        model, inputs = make(device)  # far quicker for large tensors
    except (RuntimeError, TypeError):  # code that needs the CPU as its default device
        model, inputs = make("cpu")
    inputs = (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs) if isinstance(inputs, list) else inputs
    return Spec(model.to(device).eval(), tree_map_only(torch.Tensor, lambda x: x.to(device), inputs))


def _from_factory(module: types.ModuleType, name: str, ref: SpecRef) -> Spec:
    factory: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(factory):
        raise SpecError(f"{ref.text}: the module has no function {name!r}. Name one that returns (model, inputs).")
    try:
        inspect.signature(factory).bind(**ref.args)
    except TypeError as error:
        raise SpecError(f"{ref.text} cannot be called: {error}. Give its arguments as --arg KEY=VALUE.") from None
    made = factory(**ref.args)
    if isinstance(made, tuple) and len(made) == 2:
        made = Spec(*made)
    if not isinstance(made, Spec):
        raise SpecError(f"{ref.text} returned a {type(made).__name__}. Return (model, inputs) or a kopt.Spec.")
    return made
