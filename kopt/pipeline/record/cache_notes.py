"""What a cache that grows costs, since a static one would save that."""

from kopt.graph.ir import Graph
from kopt.pipeline.stages.survey import Survey


def cache_notes(survey: Survey) -> list[str]:
    shares = []
    for (call, graph), cutter in survey.cutters.items():
        has_cache = any(argument.inner and argument.tensor for argument in survey.trace.calls[call].arguments)
        if has_cache and survey.call_ms[call] and (copies := _growing(cutter.graph)):
            shares.append(survey.costs[call, graph].ms(copies) / survey.call_ms[call])
    if not shares:
        return []
    note = (
        f"Each step copies the whole cache to grow it, which takes up to {max(*shares, 0.01):.0%} of a step's kernel "
        "time at the profiled sizes, and more as the cache grows. A static cache saves that, and lets one CUDA graph "
        'serve all steps. In transformers, pass cache_implementation="static".'
    )
    return [note]


def _growing(graph: Graph) -> list[int]:
    """The joins of an input with more, which the graph returns."""
    joins = (i for i in graph.outputs if graph.nodes[i].name == "cat")
    return [i for i in joins if any(graph.nodes[read].is_input for read in graph.nodes[i].reads())]
