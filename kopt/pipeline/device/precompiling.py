"""Compiling a bundle's graphs where the model is, as `kopt.load` would, and saving the result."""

import contextlib
import warnings

from msgspec import Struct

from kopt.bundle.precompiled import Machine
from kopt.bundle.schema import Bundle
from kopt.errors import FallbackWarning
from kopt.pipeline.device.jobs import Subject
from kopt.workers.job import Job, stage


class Precompiled(Struct, frozen=True):
    """`code` is empty if no graph could be saved. `left_out` says why some were not."""

    machine: Machine
    code: bytes
    left_out: tuple[str, ...]


class Precompile(Job[Precompiled], frozen=True):
    subject: Subject
    bundle: Bundle

    def execute(self) -> Precompiled:
        from kopt._torch.serving import compiled_code
        from kopt.capture.graphs import own_kernels
        from kopt.gates.writes import preserved
        from kopt.graph import kernels
        from kopt.runtime.precompiled import Part, Shelf, machine
        from kopt.runtime.server import serve_with
        from kopt.workers.device import using

        host = self.subject.host()
        model, context = host.spec.model, host.spec.context or contextlib.nullcontext
        examples = host.examples()

        def run(shelf: Shelf) -> Shelf:
            fast = serve_with(model, self.bundle, shelf)
            for call in examples:  # once each: a second run would start from the state that the first left
                with context(), own_kernels(host.device), preserved(model, call):
                    fast(*call.args, **call.kwargs)
            return shelf

        stage("precompiling")
        with using(host.device), warnings.catch_warnings(action="ignore", category=FallbackWarning):
            saved = run(Shelf(saving=True))
            graphs = tuple(saved.graphs)
            # Loading what was saved shows that it loads, and which of all the binaries that tuning made are needed.
            kernels.execute.cache_clear()  # or the kernels in `prepare` would not look on disk
            with compiled_code.collecting(host.device) as binaries:
                loaded = run(Shelf(Part(graphs))) if graphs else saved
            here = machine(host.device, cpu_code=bool(binaries.libraries))
        code = Part(graphs, binaries).encode() if loaded.counts["precompiled"] else b""
        return Precompiled(here, code, tuple(saved.reasons or loaded.reasons))
