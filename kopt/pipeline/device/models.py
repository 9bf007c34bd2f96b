"""The models that this process holds for its jobs, which name them by a ModelRef."""

import contextlib
import itertools
from collections.abc import Iterator

import torch

from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.capture.spec_loader import load_spec
from kopt.errors import SpecError
from kopt.pipeline.device.model_gates import ModelGates
from kopt.pipeline.device.schema import MOST_AHEAD, ModelRef
from kopt.spec import Spec, SpecRef, spec_name, split_spec
from kopt.workers.device import lock_for, start

_models: dict[str, CapturedModel] = {}
_gates: dict[CapturedModel, dict[int, ModelGates]] = {}
_tokens = itertools.count()


@contextlib.contextmanager
def holding(spec: Spec, settings: Settings) -> Iterator[ModelRef]:
    """Lets jobs that run in this process work on a user's model."""
    token = f"held-{next(_tokens)}"
    _models[token] = CapturedModel(spec, settings)
    try:
        yield ModelRef(token, settings)
    finally:
        _gates.pop(_models.pop(token), None)


def model_for(ref: ModelRef) -> CapturedModel:
    """A SPEC is loaded by the first job that names it."""
    if isinstance(ref.spec, str):
        return _models[ref.spec]
    if (key := repr(ref)) not in _models:
        _models[key] = _load(ref.spec, ref.settings)
    return _models[key]


def gates_for(ref: ModelRef, call: int, ahead: bool = False) -> ModelGates:
    """They hold memory on the device. So those of other calls are kept only while they wait for their turn."""
    model = model_for(ref)
    known = _gates.get(model, {})
    waiting = sorted(n for n, one in known.items() if n != call and (ahead or n > call) and not one.has_stitched)
    kept = {n: one for n, one in known.items() if n == call or n in waiting[: MOST_AHEAD - 1]}
    _gates[model] = kept
    if call not in kept:
        kept[call] = ModelGates(model, call)
    return kept[call]


def _load(ref: SpecRef, settings: Settings) -> CapturedModel:
    gpu = ref.device != "cpu" and torch.cuda.is_available()
    where, name = split_spec(ref.text)
    if gpu and (where == "hf" or (where.endswith(".py") and not name)):  # the others may choose another device
        start(torch.device("cuda", 0))
    with lock_for(torch.device("cuda", 0)).shared() if gpu else contextlib.nullcontext():
        spec = load_spec(ref, settings.seed)
    model = CapturedModel(spec, settings, spec_name(ref.text))
    if ref.device and ref.device != model.device.type:
        raise SpecError(
            f"--device is {ref.device}, and the factory's model is on {model.device}. "
            "A factory's model is used as returned, so move it there in the factory."
        )
    return model
