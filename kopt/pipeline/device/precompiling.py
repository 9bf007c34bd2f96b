"""Compiling a bundle's graphs where the model is, as `kopt.load` would, and saving the result."""

import warnings

from kopt._torch.building import saving
from kopt.bundle.schema import Bundle
from kopt.capture.model import CapturedModel
from kopt.capture.runs import own_kernels, user_context
from kopt.capture.writes import preserved
from kopt.errors import FallbackWarning
from kopt.graph import kernels
from kopt.pipeline.device.saving_compiler import SavingCompiler
from kopt.pipeline.device.schema import Precompiled
from kopt.runtime.compiler import Compiler
from kopt.runtime.precompiled import Part, PrecompiledCompiler, machine
from kopt.runtime.server import BundleServer
from kopt.workers.device import using
from kopt.workers.job import stage


def precompile_graphs(captured: CapturedModel, bundle: Bundle) -> Precompiled:
    device, owner = captured.device, captured.owner
    examples = [(call.group, run.call) for call in captured.calls for run in call.runs]

    def run(compiler: Compiler) -> Compiler:
        server = BundleServer(captured.spec.model, compiler)
        for group, call in examples:  # once each: a second run would start from the state that the first left
            with user_context(group.spec), own_kernels(device), preserved(group.spec.model, call):
                server.routers[group.range.entry].serve(call.args, call.kwargs)
        return compiler

    stage("precompiling")
    with using(device), warnings.catch_warnings(action="ignore", category=FallbackWarning):
        run(saver := SavingCompiler(owner, bundle))
        graphs = tuple(saver.saved)
        # Loading what was saved shows that it loads, and which of all the binaries that tuning made are needed.
        kernels.execute.cache_clear()  # or the kernels in `prepare` would not look on disk
        with saving.collecting(device) as binaries:
            loader = run(PrecompiledCompiler(owner, bundle, saver.options, Part(graphs))) if graphs else saver
        here = machine(device, cpu_code=bool(binaries.libraries))
    code = Part(graphs, binaries).encode() if loader.counts["precompiled"] else b""
    return Precompiled(here, code, tuple(saver.not_precompiled or loader.not_precompiled))
