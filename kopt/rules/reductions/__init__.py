"""Pools, norms, softmax and scans."""

from kopt.rules.proposal import Rule
from kopt.rules.reductions import cross_entropy, extreme, norm, pool, scan

RULES: tuple[Rule, ...] = (pool.propose, norm.propose, scan.propose, extreme.propose, cross_entropy.propose)
