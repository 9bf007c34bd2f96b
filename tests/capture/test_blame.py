"""An error names the party at fault."""

import pytest
import torch
from stitching import trace_of
from torch import nn

from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.errors import InternalError, ResourceError, SpecError
from kopt.profile.launches import profile_model
from kopt.spec import Spec

INPUTS = (torch.ones(3, 6),)


def failing(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def profile(model, **arguments):
    return profile_model(CapturedModel(Spec(model, INPUTS), Settings(arguments, 0, None)))


@pytest.mark.parametrize(
    ("step", "doing"),
    [
        ("kopt.capture.graphs.read_graph", "tracing"),  # inside Dynamo
        ("kopt.profile.launches._time", "profiling"),
        ("kopt.profile.launches.measure_ceilings", "profiling"),
    ],
)
def test_a_fault_in_kopt_s_own_step_is_reported_as_kopt_s(monkeypatch, step, doing):
    monkeypatch.setattr(step, failing(IndexError("a slip")))
    with pytest.raises(InternalError, match=f"kopt failed while {doing} the model: .*a slip.*bug in kopt"):
        profile(nn.Linear(6, 6).eval())


def test_saving_the_state_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setattr("kopt.runtime.snapshot.Snapshot.restore", failing(IndexError("a slip")))
    with pytest.raises(InternalError, match="a slip"):
        trace_of(nn.Linear(6, 6).eval(), INPUTS)


def test_torch_compile_is_blamed_for_what_it_fails_at_without_kopt():
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    with pytest.raises(SpecError, match=r"torch\.compile fails on the model: Unsupported"):
        profile(broken, fullgraph=True)


def test_torch_compile_is_not_tried_on_a_device_that_kopt_has_broken(monkeypatch):
    monkeypatch.setattr("kopt.capture.graphs.read_graph", failing(RuntimeError("device-side assert")))
    monkeypatch.setattr("kopt.capture.blame.is_usable", lambda device: False)
    monkeypatch.setattr(torch, "compile", failing(RuntimeError("device-side assert")))
    with pytest.raises(InternalError, match="left the GPU unusable"):
        trace_of(nn.Linear(6, 6).eval(), INPUTS)


def test_a_lack_of_memory_is_nobody_s_fault():
    with pytest.raises(ResourceError, match="ran out of memory"):
        trace_of(failing(torch.OutOfMemoryError("Tried to allocate 9 GiB")), INPUTS)
