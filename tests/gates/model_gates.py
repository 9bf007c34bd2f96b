"""Gate 3 with the model itself in the place of torch.compile."""

from kopt.gates.model import ModelGate


def gate_of(model, call, draw=None, baseline=None):
    return ModelGate(model, call, baseline or model, seed=1, tolerance=None, draw=draw)
