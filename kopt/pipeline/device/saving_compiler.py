"""The runtime's compiler, made to keep what it compiles, so that a bundle can hold it as precompiled code."""

import contextlib
from collections.abc import Callable
from typing import Any

from kopt._torch.building import saving
from kopt._torch.serving.graph_identity import NotPortable, size_guards
from kopt.bundle.schema import Bundle
from kopt.runtime.compiler import DynamoGraph, StitchedMetadata
from kopt.runtime.load_options import LoadOptions
from kopt.runtime.precompiled import Part, PrecompiledCompiler, SavedGraph
from kopt.runtime.stitching import Compiled


class SavingCompiler(PrecompiledCompiler):
    """Compiles every graph from source, in the bundle's own mode. `not_precompiled` says why some are not `saved`."""

    def __init__(self, model: Callable[..., Any], bundle: Bundle) -> None:
        super().__init__(model, bundle, LoadOptions(on_miss="eager", frozen=bundle.frozen), Part())
        self.saved: list[SavedGraph] = []

    def _find(self, graph: DynamoGraph, stitched: bool) -> tuple[None, None]:
        self._identify(graph)
        return None, None

    def _compiling(self) -> contextlib.AbstractContextManager[Any]:
        return saving.saving()

    def _compiled(self, graph: DynamoGraph, code: Compiled | None, metadata: StitchedMetadata | None) -> None:
        if graph.key and metadata and self._is_interpreted(graph, metadata):
            graph.not_precompiled = "its Triton kernels run in the interpreter"
        if not graph.not_precompiled:
            try:
                data, recipe = saving.save(code) if code else None, self._recipe(graph, metadata)
                guards = size_guards(graph.inputs)
                self.saved.append(SavedGraph(graph.key, graph.settings, guards, metadata, recipe, data))
            except NotPortable as error:
                graph.not_precompiled = str(error)
        super()._compiled(graph, code, metadata)

    def _is_interpreted(self, graph: DynamoGraph, metadata: StitchedMetadata) -> bool:
        on_gpu = any(node.tensor and node.tensor.device == "cuda" for node in metadata.replaced)
        placements = graph.placements[metadata.fingerprint]
        return not on_gpu and any(self.replacements[one.replacement].uses_triton for one in placements)
