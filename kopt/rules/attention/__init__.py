"""Attention and recurrent layers."""

from kopt.rules.proposal import Rule

RULES: tuple[Rule, ...] = ()
