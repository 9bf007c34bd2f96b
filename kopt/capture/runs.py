"""Running the user's model so that it leaves no trace."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from kopt._torch.serving.interpreter import interpreting
from kopt.capture.index_checks import IndexChecker
from kopt.capture.writes import preserved
from kopt.errors import KoptError
from kopt.spec import Call, Spec


def user_context(spec: Spec) -> contextlib.AbstractContextManager[Any]:
    """What the user wants each call to run in, such as autocast."""
    return spec.context() if spec.context else contextlib.nullcontext()


@contextlib.contextmanager
def isolated(spec: Spec, call: Call, seed: int, device: torch.device) -> Iterator[None]:
    """A run inside the block starts from the seed, and leaves no trace in the model or the call."""
    with own_kernels(device), preserved(spec.model, call), seeded(seed, device):
        yield


def can_run(spec: Spec, call: Call, seed: int, device: torch.device) -> bool:
    """Whether the model takes a call that kopt has made up."""
    try:
        with IndexChecker(trusting=True), user_context(spec), isolated(spec, call, seed, device):
            spec.model(*call.args, **call.kwargs)
    except (KoptError, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception:  # noqa: BLE001 - the model's own refusal
        return False
    return True


def own_kernels(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Lets a model that launches Triton kernels run on the device."""
    return interpreting() if device.type == "cpu" else contextlib.nullcontext()


@contextlib.contextmanager
def seeded(seed: int, *devices: torch.device) -> Iterator[None]:
    """Seeds Python's, NumPy's and torch's generators, with those of these devices, and restores them on leaving."""
    states, gpus = (random.getstate(), numpy.random.get_state()), [x.index for x in devices if x.type == "cuda"]
    try:
        with torch.random.fork_rng(gpus):
            random.seed(seed)
            numpy.random.seed(seed)
            for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
                generator.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
