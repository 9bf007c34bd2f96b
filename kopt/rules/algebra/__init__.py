"""Rewrites that do less work than the graph states."""

from kopt.rules.algebra import diagonal, merge_linears, pool_first, prepare_weights, reduce_first, slice_first
from kopt.rules.proposal import Rule

RULES: tuple[Rule, ...] = (
    reduce_first.propose,
    pool_first.propose,
    merge_linears.propose,
    slice_first.propose,
    diagonal.propose,
    prepare_weights.propose,
)
