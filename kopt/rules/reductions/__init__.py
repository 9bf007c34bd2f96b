"""Pools, norms, softmax and scans."""

from kopt.rules.proposal import Rule

RULES: tuple[Rule, ...] = ()
