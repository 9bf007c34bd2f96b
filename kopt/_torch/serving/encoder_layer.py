"""`nn.TransformerEncoderLayer` in eval mode is one op, whose products no rule could reach. This spells it out.

Bundles hold fingerprints and node numbers of the result, so its ops and their order must not change.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

_LAYER = torch._transformer_encoder_layer_fwd
_ARGUMENTS = 20
_PADDING, _WHOLE = 1, 2  # its kinds of mask


def fused_layers(module: fx.GraphModule) -> list[fx.Node]:
    """In Dynamo's graph, the calls that are as the module makes them."""
    calls = (node for node in module.graph.nodes if node.target is _LAYER and len(node.args) == _ARGUMENTS)
    return [node for node in calls if node.args[-2] is None or node.args[-1] in (_PADDING, _WHOLE)]


@contextlib.contextmanager
def spelling_out(module: fx.GraphModule) -> Iterator[None]:
    """The graph is put back afterwards, since it is also the baseline and the fallback."""
    nodes = fused_layers(module)

    def point_at(target: fx.node.Target) -> None:
        for node in nodes:
            node.target = target
        if nodes:
            module.recompile()

    point_at(_encoder_layer)
    try:
        yield
    finally:
        point_at(_LAYER)


def _encoder_layer(x: Tensor, width: int, heads: int, *others: Any) -> Tensor:
    qkv, projection, *norms, up, down = (others[i : i + 2] for i in (0, 2, 7, 9, 11, 13))  # each a weight and a bias
    (gelu, norm_first, eps), (mask, kind) = others[4:7], others[15:]

    def attend(x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in F.linear(x, *qkv).chunk(3, -1))
        if mask is None:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            # The op reads even a float mask as flags. A row without keys is NaN, where a fused call would give zeros.
            hidden = (mask[:, None, None] if kind == _PADDING else mask) != 0
            mixed = (q * (width // heads) ** -0.5 @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v
        return F.linear(mixed.transpose(1, 2).flatten(2), *projection)

    def feed_forward(x: Tensor) -> Tensor:
        x = F.linear(x, *up)
        # On a GPU, the op uses cuBLAS's GELU.
        return F.linear(F.gelu(x, approximate="tanh" if x.is_cuda else "none") if gelu else x.relu(), *down)

    x = x.contiguous()
    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), norm[0], norm[1], eps))
        else:
            x = F.layer_norm(x + block(x), (width,), norm[0], norm[1], eps)
    return x
