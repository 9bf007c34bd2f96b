"""A tiny Llama with a static cache, and a replacement for its rotary, cache write and attention."""

import torch
import transformers
from msgspec import structs
from stitching import bundle_for, trace_of

from kopt.bundle.schema import Placement, Replacement
from kopt.graph.fingerprint import fingerprint
from kopt.graph.regions import Cutter, extract
from kopt.spec import Call

DECODE = """
import triton
import triton.language as tl


@triton.jit
def rotated(x, cos, sin, D: tl.constexpr):
    d = tl.arange(0, D)
    other = tl.load(x + (d + D // 2) % D)
    return tl.load(x + d) * tl.load(cos + d) + tl.where(d < D // 2, -other, other) * tl.load(sin + d)


@triton.jit
def decode(cos, sin, q, k, v, filled, keys, values, mask, out, N: tl.constexpr, D: tl.constexpr, GROUP: tl.constexpr):
    head, n, d = tl.program_id(0), tl.arange(0, N)[:, None], tl.arange(0, D)
    slot, key, value = tl.load(filled), rotated(k + head * D, cos, sin, D), tl.load(v + head * D + d)
    all_keys = tl.where(n == slot, key, tl.load(keys + (head * N + n) * D + d))
    all_values = tl.where(n == slot, value, tl.load(values + (head * N + n) * D + d))
    tl.store(keys + (head * N + slot) * D + d, key)
    tl.store(values + (head * N + slot) * D + d, value)
    bias = tl.where(tl.load(mask + n) != 0, 0.0, -float("inf"))
    for i in tl.static_range(GROUP):
        row = (head * GROUP + i) * D
        scores = tl.sum(all_keys * rotated(q + row, cos, sin, D), 1, keep_dims=True) * D**-0.5 + bias
        top = tl.max(scores)
        weights = tl.exp(scores - tl.where(top == -float("inf"), 0.0, top))
        total = tl.sum(weights)
        tl.store(out + row + d, tl.sum(weights * all_values, 0) / tl.where(total == 0, 1.0, total))


def run(cos, sin, q, k, filled, keys, values, v, mask):
    out, (_, heads, n, d) = q.new_empty(q.shape), keys.shape
    decode[(heads,)](cos, sin, q, k, v, filled, keys, values, mask, out, n, d, q.shape[1] // heads)
    filled.add_(1)
    return out
"""


def llama(layers=2):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=layers, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def prefilled(model):
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    with torch.no_grad():
        model(torch.arange(5, device=model.device)[None], past_key_values=cache)
    return cache


def step(model):
    return Call(torch.tensor([[7]], device=model.device), past_key_values=prefilled(model))


def attention_sites(graph):
    """In each layer, from after the last of the three products' views to the attention's result."""
    names, cutter = [node.name for node in graph.nodes], Cutter(graph)
    for last in (i for i, name in enumerate(names) if "scaled_dot_product" in name):
        product = max(i for i in range(last) if names[i] == "mm")
        yield cutter.cut(range(names.index("transpose", product) + 1, last + 1))


def bundle_with(model, inputs, find_sites, source, **options):
    """Puts `source` at the sites that `find_sites` gives for each call's only graph. Returns that graph too."""
    bundle, calls = bundle_for(model, inputs, op=None, **options), []
    trace = trace_of(model, inputs, dynamic_shapes=options.get("dynamic_shapes"))
    for call, traced in zip(bundle.stitch.calls, trace.calls, strict=True):
        sites = list(find_sites(graph := traced.graphs[0].graph))
        placements = tuple(Placement("own", site.nodes, site.inputs, site.outputs) for site in sites)
        calls.append(structs.replace(call, graphs=(structs.replace(call.graphs[0], placements=placements),)))
    own = Replacement("own", fingerprint(extract(graph, sites[0])), "file:test", "")
    stitch = structs.replace(bundle.stitch, calls=tuple(calls), replacements=(own,))
    return structs.replace(bundle, stitch=stitch, sources={"own": source}), graph


def assert_same_steps(fast, model):
    """Up to the cache's last slot, and again with another cache."""
    for steps in (11, 2):
        ours, theirs = prefilled(model), prefilled(model)
        for token in torch.arange(steps, device=model.device).view(-1, 1, 1):
            logits = fast(token.clone(), past_key_values=ours).logits
            torch.testing.assert_close(logits, model(token, past_key_values=theirs).logits)
        states = ([(x.keys, x.values, x.cumulative_length) for x in cache.layers] for cache in (ours, theirs))
        torch.testing.assert_close(*states)
