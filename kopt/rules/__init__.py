"""The built-in rules. They read the graph as plain data and return drafts, so none imports torch."""

import traceback
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec import Struct

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.regions import Site
from kopt.rules.algebra.merge_linears import merge_linears
from kopt.rules.algebra.pool_first import pool_first
from kopt.rules.algebra.prepare_weights import prepare_weights
from kopt.rules.algebra.reduce_first import reduce_first
from kopt.rules.algebra.slice_first import slice_first
from kopt.rules.attention.cudnn_attention import cudnn_attention
from kopt.rules.attention.flash_attention import flash_attention
from kopt.rules.attention.wide_attention import wide_attention
from kopt.rules.conv.dense_block import dense_block
from kopt.rules.conv.depthwise_conv import depthwise_conv
from kopt.rules.conv.direct_conv import direct_conv
from kopt.rules.conv.gemm_conv import gemm_conv
from kopt.rules.cudnn.channels_last import channels_last
from kopt.rules.decode.cached_attention import cached_attention
from kopt.rules.draft import Draft, Rule
from kopt.rules.experts.thin_experts import thin_experts
from kopt.rules.launches.configs import block_sizes, launch_options
from kopt.rules.matching import RuleGraph
from kopt.rules.matmul.fused_matmul import fused_matmul
from kopt.rules.matmul.fused_mlp import fused_mlp
from kopt.rules.matmul.library_activation import library_activation
from kopt.rules.matmul.rotary_matmul import rotary_matmul
from kopt.rules.matmul.thin_matmul import thin_matmul
from kopt.rules.recurrent.resident_rnn import resident_rnn
from kopt.rules.recurrent.unrolled_rnn import unrolled_rnn
from kopt.rules.reductions.extreme import extreme
from kopt.rules.reductions.norm import norm
from kopt.rules.reductions.pool import pool
from kopt.rules.reductions.scan import scan
from kopt.rules.reductions.window_norm import window_norm
from kopt.rules.render import render, uses_triton
from kopt.rules.split.split_matmul import split_matmul

# fmt: off
RULES: dict[str, Rule] = {rule.__name__: rule for rule in (
    reduce_first, pool_first, merge_linears, slice_first, prepare_weights,
    flash_attention, cudnn_attention, wide_attention,
    cached_attention,
    dense_block, depthwise_conv, gemm_conv, direct_conv, channels_last,
    library_activation, fused_matmul, rotary_matmul, fused_mlp, thin_matmul,
    thin_experts,
    resident_rnn, unrolled_rnn,
    pool, norm, window_norm, scan, extreme,
    split_matmul,
    block_sizes, launch_options,
)}
# fmt: on


class Proposal(Struct, frozen=True):
    """A rule's draft, rendered. `source` depends on the region alone, so that equal regions are gated once."""

    rule: str
    site: Site
    source: str
    summary: str
    uses_triton: bool
    beats_floor: bool = False
    variant: "Proposal | None" = None


def propose(
    graph: Graph,
    environment: Environment,
    faults: set[str] | None = None,
    sizes: Mapping[str, int] = {},
    only: Collection[str] | None = None,
) -> list[Proposal]:
    """Every rule's proposals for one graph, less those that another displaces. Their sites may overlap.

    A graph that holds Sizes comes with the example's `sizes`. With `faults`, a rule that raises proposes nothing for
    this graph, and a warning for the user goes there. `only` names the rules to use, where that is not all of them.
    """
    chosen = {name: rule for name, rule in RULES.items() if only is None or name in only}
    whole, found = RuleGraph(graph, environment, sizes, RULES.keys() - chosen), list[tuple[Draft, Proposal]]()
    for name, rule in chosen.items():
        try:
            found += [(draft, rendered(name, draft)) for draft in rule(whole)]
        except Exception as error:
            # A host that is short of memory or files must not quietly get a slower bundle.
            if faults is None or isinstance(error, MemoryError | OSError):
                raise
            frame = traceback.extract_tb(error.__traceback__)[-1]
            faults.add(
                f"The rule {name} raised {repr(error)[:200]} at {Path(frame.filename).name}:{frame.lineno}. "
                "It is left out for that graph, so speed may be lost. This is a bug in kopt, so please report it."
            )
    displaced = {(role, i) for draft, _ in found for role, nodes in draft.displaces.items() for i in nodes}
    return [one for draft, one in found if displaced.isdisjoint((draft.role, i) for i in one.site.nodes)]


def rendered(rule: str, draft: Draft) -> Proposal:
    variant = rendered(rule, draft.varied()) if draft.variant else None
    return Proposal(
        rule, draft.region.site, render(draft), draft.summary, uses_triton(draft), draft.beats_floor, variant
    )
