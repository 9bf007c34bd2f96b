"""What the rules take in much-used architectures, and what they leave to libraries and to passes of their own."""

from collections import Counter

import pytest
from architectures import ARCHITECTURES, made, traced
from proposals import environment, proposed_by

from benchmarks.rehearsal import full
from kopt.graph.blocks import is_heavy
from kopt.graph.printing import op_names
from kopt.rules import RULES
from kopt.spec import Spec

KINDS = ("product", "convolution", "attention", "norm", "activation")
FLASH, GELU, LIBRARY_GELU = "flash_attention", "fused_matmul addmm gelu", "library_activation addmm gelu"
GATED, ROTARY = "fused_matmul mm silu mm mul", "rotary_matmul mm mm"
THIN_QKV, THIN_GATED = "thin_matmul rsqrt mm mm mm", "thin_matmul rsqrt mm silu mm mul"
CACHED, CACHED_NORMS = "cached_attention neg neg index_copy", "cached_attention rsqrt rsqrt neg neg index_copy"

# The most ops of each of the KINDS that no rule takes, and then rules with ops that each must take together.
# A rule that takes more breaks no row.
# fmt: off
TABLE = {
    "llama prefill":     ((2, 0, 0, 3, 0), FLASH, GATED, "fused_matmul mm mm mm", ROTARY),
    "llama decode":      ((0, 0, 0, 1, 0), THIN_QKV, CACHED, THIN_GATED, "thin_matmul mm add"),
    "qwen2 prefill":     ((2, 0, 0, 3, 0), FLASH, GATED, "fused_matmul addmm addmm addmm", "rotary_matmul addmm addmm"),
    "qwen2 decode":      ((0, 0, 0, 1, 0), "thin_matmul rsqrt addmm addmm addmm", CACHED, THIN_GATED),
    "qwen3 prefill":     ((2, 0, 0, 3, 0), FLASH, GATED, f"{ROTARY} rsqrt rsqrt"),
    "qwen3 decode":      ((0, 0, 0, 1, 0), THIN_QKV, CACHED_NORMS, THIN_GATED),
    "gemma2 prefill":    ((2, 0, 0, 5, 0), FLASH, "fused_matmul mm gelu mm mul", ROTARY),
    "gemma2 decode":     ((0, 0, 0, 3, 0), THIN_QKV, CACHED, "thin_matmul rsqrt mm gelu mm mul"),
    "phi3 prefill":      ((2, 0, 0, 3, 0), FLASH, "fused_matmul mm silu mul", "rotary_matmul mm"),
    "phi3 decode":       ((0, 0, 0, 1, 0), CACHED, "thin_matmul rsqrt mm silu mul"),
    "glm4 prefill":      ((2, 0, 0, 5, 0), FLASH, "fused_matmul mm silu mul", "rotary_matmul stack cat"),
    "glm4 decode":       ((0, 0, 0, 3, 0), "thin_matmul rsqrt addmm addmm addmm", CACHED),
    "cohere prefill":    ((2, 0, 0, 2, 0), FLASH, GATED, f"{ROTARY} stack"),
    "cohere decode":     ((0, 0, 0, 2, 0), "thin_matmul mm mm mm", CACHED, "thin_matmul mm silu mm mul"),
    "gpt_neox prefill":  ((2, 0, 0, 3, 0), FLASH, GELU, "rotary_matmul addmm"),
    "gpt_neox decode":   ((0, 0, 0, 1, 0), CACHED, "thin_matmul native_layer_norm addmm gelu"),
    "gpt2 prefill":      ((3, 0, 0, 3, 0), FLASH, "fused_matmul addmm tanh", "library_activation addmm tanh"),
    "gpt2 decode":       ((0, 0, 0, 1, 0), "cached_attention index_copy", "thin_matmul native_layer_norm addmm tanh"),
    "qwen3_moe prefill": ((4, 0, 0, 3, 2), FLASH, ROTARY),
    "qwen3_moe decode":  ((0, 0, 0, 2, 0), THIN_QKV, CACHED_NORMS, "thin_experts"),
    "gpt_oss prefill":   ((4, 0, 0, 3, 2), "flash_attention bmm cat _softmax bmm", "rotary_matmul addmm addmm"),
    "gpt_oss decode":    ((0, 0, 0, 2, 0), "cached_attention cat _softmax", "thin_experts"),
    "qwen3_next prefill": ((5, 0, 0, 3, 4), FLASH, f"{ROTARY} rsqrt rsqrt"),
    "bert":              ((5, 0, 0, 3, 0), FLASH, GELU),
    "modernbert":        ((4, 0, 0, 5, 0), FLASH, "fused_matmul mm gelu mul", "rotary_matmul mm"),
    "t5":                ((5, 0, 0, 3, 0), FLASH, "fused_matmul mm tanh mm"),
    "mpnet":             ((5, 0, 0, 3, 0), FLASH, GELU),
    "deberta":           ((7, 0, 0, 3, 0), "flash_attention bmm _softmax bmm", GELU),
    "clip text":         ((2, 0, 0, 3, 0), FLASH, "fused_matmul addmm sigmoid"),
    "whisper":           ((4, 0, 0, 3, 0), GELU, "gemm_conv convolution gelu"),
    "wav2vec2":          ((3, 0, 0, 4, 0), GELU, "channels_last _weight_norm_interface convolution",
                          "gemm_conv _weight_norm_interface convolution gelu"),
    "siglip":            ((5, 0, 0, 3, 0), GELU, LIBRARY_GELU),
    "dinov2":            ((5, 0, 0, 3, 0), "fused_matmul addmm silu mul"),
    "vit":               ((1, 0, 0, 1, 0), GELU, "slice_first addmm gelu addmm"),
    "eva02":             ((3, 0, 0, 3, 0), "fused_matmul addmm silu mul"),
    "swin":              ((7, 0, 0, 9, 0), "flash_attention bmm _softmax bmm", "fused_mlp addmm gelu addmm"),
    "convnext":          ((0, 0, 0, 8, 0), "depthwise_conv convolution", "fused_mlp gelu"),
    "resnet":            ((0, 0, 0, 0, 0), "channels_last convolution relu"),
    "efficientnet":      ((0, 0, 0, 0, 0), "channels_last convolution silu sigmoid"),
    "unet":              ((8, 0, 1, 5, 6), "channels_last convolution native_group_norm", f"{GELU} mul"),
    "vae":               ((4, 0, 1, 2, 1), "channels_last convolution native_group_norm"),
    "flux":              ((10, 0, 2, 10, 4), f"{GELU} cat", LIBRARY_GELU, "rotary_matmul _fused_rms_norm stack"),
    "sd3":               ((7, 1, 0, 4, 3), GELU, LIBRARY_GELU),
    "wan":               ((9, 0, 1, 8, 1), GELU, LIBRARY_GELU),
}
# fmt: on


def kind_of(node):
    if is_heavy(node):
        return "attention" if "attention" in node.name else "convolution" if "conv" in node.name else "product"
    if "_norm" in node.name or node.name == "rsqrt":
        return "norm"
    return "activation" if node.name in ("relu", "gelu", "silu", "sigmoid", "tanh", "_softmax") else None


def left_by(proposals, graph, names):
    """The ops of each kind that are in no proposal, with the weights that they read."""
    taken, left = graph.weight_only().union(*(x.site.nodes for x in proposals)), {kind: [] for kind in KINDS}
    for i, node in enumerate(graph.nodes):
        if i not in taken and (kind := kind_of(node)):
            weights = [names[j] for j in map(graph.base, node.reads()) if graph.nodes[j].kind == "weight"]
            left[kind].append(" ".join([node.name, *weights[-1:]]))
    return left


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_rules_take_what_the_table_says_live_and_frozen(name):
    (graph, names), (most, *wanted) = traced(name), TABLE[name]
    for frozen in (False, True):
        proposals = proposed_by(RULES, graph, environment("sm_90", frozen=frozen))
        found = [[x.rule, *op_names(graph, x.site.nodes)] for x in proposals]
        for words in wanted:
            assert any(Counter(words.split()) <= Counter(one) for one in found), f"{words} is not among {found}"
        for (kind, left), count in zip(left_by(proposals, graph, names).items(), most, strict=True):
            assert len(left) <= count, f"No rule takes the {kind} in {left}"


@pytest.mark.parametrize("name", ["llama decode", "resnet"])
def test_the_quick_trace_has_the_ops_that_dynamo_gives(name):
    graphs = traced(name)[0], full.sources_of(Spec(*made(name)))[0].graph
    quick, real = (Counter(op_names(graph, range(len(graph.nodes)))) for graph in graphs)
    assert quick == real
