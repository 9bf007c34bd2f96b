"""Puts NaN in a product's or a convolution's result `y` wherever an infinity has met a mixed sum.

One operand holds the values that may be infinite, and the other flags the sums that are mixed. ATen cannot branch on
values, so the meetings are counted by a second product or convolution, in float32.
"""

import math

import torch


def marks_of(x):
    return (x if x.dtype == torch.bool else x.isinf()).float()


def fill_product_nans(y, a, b):
    """y[..., M, N] is of a[..., M, K] and b[..., N, K]."""
    return y.masked_fill(marks_of(a) @ marks_of(b).mT > 0.5, math.nan)


def fill_convolution_nans(y, x, w, settings):
    """`settings` are the arguments of `aten.convolution` after the bias."""
    return y.masked_fill(torch.convolution(marks_of(x), marks_of(w), None, *settings) > 0.5, math.nan)
