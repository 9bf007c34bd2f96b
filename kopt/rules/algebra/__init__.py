"""Rewrites that do less work than the graph states."""

from kopt.rules.algebra import reduce_first
from kopt.rules.proposal import Rule

RULES: tuple[Rule, ...] = (reduce_first.propose,)
