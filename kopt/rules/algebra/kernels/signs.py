"""What a sum must remember of its terms, for an infinity that meets it.

inf * a + inf * b is NaN unless a and b have one sign and neither is 0, whereas inf * (a + b) is an infinity. So each
sum is also taken over its terms' `limits`. Where that gives NaN, the sum is `mixed`, and makes NaN of an infinity.
"""

import math

import torch


def limits(x):
    return x * math.inf


def multiply_and_sum(a, b, a_mixed, b_mixed, dtype):
    """a[B, M, K] @ b[B, N, K].T. Inductor makes this one kernel, which widens each operand as it reads it."""
    a, b = a[:, :, None], b[:, None]
    terms = a.to(dtype) * b.to(dtype)
    if a_mixed is not None:
        terms = torch.where(a_mixed[:, :, None] & b.isinf(), math.nan, terms)
    if b_mixed is not None:
        terms = torch.where(a.isinf() & b_mixed[:, None], math.nan, terms)
    return terms.sum(-1)
