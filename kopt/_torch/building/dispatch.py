"""The base class of the modes in which the gates watch each op."""

from torch.utils import _python_dispatch

TorchDispatchMode = _python_dispatch.TorchDispatchMode
