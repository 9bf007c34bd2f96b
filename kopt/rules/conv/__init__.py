"""Convolutions in Triton."""

from kopt.rules.proposal import Rule

RULES: tuple[Rule, ...] = ()
