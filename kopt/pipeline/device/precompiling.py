"""Compiling a bundle's graphs where the model is, as `kopt.load` would, and saving the result."""

import warnings

from kopt._torch.serving import compiled_code
from kopt.bundle.schema import Bundle
from kopt.capture.graphs import own_kernels, user_context
from kopt.capture.model import CapturedModel
from kopt.capture.writes import preserved
from kopt.errors import FallbackWarning
from kopt.graph import kernels
from kopt.pipeline.device.schema import Precompiled
from kopt.runtime.precompiled import Part, Shelf, machine
from kopt.runtime.server import serve_with
from kopt.workers.device import using
from kopt.workers.job import stage


def precompile_graphs(captured: CapturedModel, bundle: Bundle) -> Precompiled:
    spec, device = captured.spec, captured.device
    examples = [run.call for call in captured.calls for run in call.runs]

    def run(shelf: Shelf) -> Shelf:
        fast = serve_with(spec.model, bundle, shelf)
        for call in examples:  # once each: a second run would start from the state that the first left
            with user_context(spec), own_kernels(device), preserved(spec.model, call):
                fast(*call.args, **call.kwargs)
        return shelf

    stage("precompiling")
    with using(device), warnings.catch_warnings(action="ignore", category=FallbackWarning):
        saved = run(Shelf(saving=True))
        graphs = tuple(saved.graphs)
        # Loading what was saved shows that it loads, and which of all the binaries that tuning made are needed.
        kernels.execute.cache_clear()  # or the kernels in `prepare` would not look on disk
        with compiled_code.collecting(device) as binaries:
            loaded = run(Shelf(Part(graphs))) if graphs else saved
        here = machine(device, cpu_code=bool(binaries.libraries))
    code = Part(graphs, binaries).encode() if loaded.counts["precompiled"] else b""
    return Precompiled(here, code, tuple(saved.reasons or loaded.reasons))
