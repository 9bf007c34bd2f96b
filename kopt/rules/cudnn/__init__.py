"""Convolutions that stay in cuDNN, in the form and layout that suit it."""

from kopt.rules.proposal import Rule

RULES: tuple[Rule, ...] = ()
