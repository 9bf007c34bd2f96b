"""Kernels that gate 2 must pass, and kernels that it must fail. Run this file to count verdicts over many seeds."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from emulated_kernels import (
    BF16,
    additive_attention,
    attention_with_a_floor,
    batch_norm_inputs,
    bf16_accumulator,
    blockwise_attention,
    causal_attention,
    chosen,
    first_token,
    fold,
    halves_of_rows,
    heads,
    in_chunks,
    kept,
    layer,
    layer_norm,
    left_weight,
    linear_sum,
    lstm,
    masked_softmax,
    moved_sum,
    naively_moved_sum,
    norm_inputs,
    normal,
    normed_layer,
    one,
    one_pass_norm,
    one_scale_for_all_rows,
    online_softmax,
    open_mask,
    pair,
    pooled_convolution,
    reversed_linear,
    row_scale,
    rowwise_attention,
    running_logsumexp,
    sharp_attention,
    split_linear,
    sum_by_flags,
    summed_weights,
    two_layers,
    two_pass_norm,
    window_sums,
    with_mask,
)
from stand_ins import halved_matmul, is_wide, judge, rand, split_matmul, tf32

HUGE, INFINITY, INFINITIES = "huge column or weight", "infinity of one sign", "infinities of both signs"


@dataclass(frozen=True)
class Case:
    region: Callable
    candidate: Callable
    inputs: Callable  # from a seed
    weights: int = 0
    prepare: Callable | None = None
    fails_at: str | None = None  # the draw, where only one can find the fault

    def judge(self, seed, **options):
        return judge(self.region, self.candidate, self.inputs(seed), self.weights, self.prepare, seed=seed, **options)


def scaled(region, make, weights, *dims, unchecked=None):
    """`region` of inputs that each share a scale along their `dims`. All but one are checked for a wide range."""

    def candidate(*inputs):
        narrowed = [kept(inputs[i], along, i != unchecked) for i, along in enumerate(dims)]
        return region(*narrowed, *inputs[len(dims) :])

    return Case(region, candidate, make, weights, fails_at=None if unchecked is None else HUGE)


def hidden_values(region, make, weights, checked):
    """What `region` feeds to its last product shares a scale along each row."""

    def candidate(*inputs):
        return region(*inputs, through=lambda x: kept(x, -1, checked))

    return Case(region, candidate, make, weights, fails_at=None if checked else HUGE)


IMAGE = normal((2, 8, 6, 6), (12, 8, 3, 3))
# A region, its inputs, the number of weights, and the dimensions along which each input shares a scale.
SHARED_SCALES = {
    "a linear layer": (F.linear, layer(32, 64, 48), 2, 1, 1),
    "a weight on the left": (left_weight, normal((40, 24), (32, 40)), 1, 0, 1),
    "a product of two inputs": (torch.bmm, normal((3, 16, 40), (3, 40, 24)), 0, 2, 1),
    "the first token's layer": (first_token, normal((8, 5, 32), (24, 32)), 1, 2, 1),
    "a pooled convolution": (pooled_convolution, IMAGE, 1, (1, 2, 3), (1, 2, 3)),
    "attention": (F.scaled_dot_product_attention, heads(torch.float32), 0, -1, -1, -1),
    "an LSTM": (lstm, normal((4, 8, 12), (80, 12), (80, 20)), 2, 2, 1, 1),
}
HIDDEN_SCALES = {
    "a norm's result": (normed_layer, normal((16, 32), (32, 32), (32,), (32,)), 3),
    "an MLP's hidden values": (two_layers, normal((16, 24), (48, 24), (20, 48)), 2),
}

CORRECT = {
    "split matmul": Case(F.linear, split_linear, layer(32, 256, 48), 2),
    "short split matmul": Case(F.linear, split_linear, layer(32, 16, 48), 2),
    "split matmul of two inputs": Case(
        torch.mm, split_matmul, lambda s: [rand(40, 128, seed=s), rand(128, 24, seed=s)]
    ),
    "split matmul, one column": Case(F.linear, split_linear, layer(512, 64, 1), 2),
    "split matmul, one value": Case(F.linear, split_linear, layer(1, 256, 1), 2),
    "sum through a linear op": Case(linear_sum, moved_sum, layer(128, 128, 96), 2, summed_weights),
    "sum through a linear op, bf16": Case(linear_sum, moved_sum, layer(300, 64, 96, BF16), 2, summed_weights),
    "sum through a linear op, one value": Case(linear_sum, moved_sum, layer(1, 128, 96), 2, summed_weights),
    "reordered sum": Case(lambda x: x.sum(-1), in_chunks, one(300, 128)),
    "reordered sum, one value": Case(lambda x: x.sum(-1), in_chunks, one(4096)),
    "reordered matmul, many rows of one column": Case(F.linear, reversed_linear, layer(2048, 32, 1), 2),
    "mixed precision, many rows of one column": Case(
        lambda x, w, b: F.linear(x.to(BF16), w.to(BF16)).float() + b,
        lambda x, w, b: F.linear((x * 1.1).to(BF16), (w / 1.1).to(BF16)).float() + b,
        layer(2048, 32, 1),
        2,
    ),
    "argmax of a reordered matmul": Case(
        lambda *a: F.linear(*a).argmax(1), lambda *a: reversed_linear(*a).argmax(1), layer(64, 32, 16), 2
    ),
    "argmax of an unrounded matmul, bf16": Case(
        lambda *a: F.linear(*a).argmax(1),
        lambda *a: F.linear(*(x.float() for x in a)).argmax(1),
        layer(64, 32, 16, BF16),
        2,
    ),
    "two-pass layer norm": Case(layer_norm, two_pass_norm, norm_inputs, 2),
    "batch-norm fold, bf16": Case(
        lambda x, w, mean, variance, gain: F.batch_norm(x @ w.T, mean, variance, gain),
        lambda x, w, b: (x.float() @ w.float().T + b).to(BF16),
        batch_norm_inputs,
        4,
        fold,
    ),
    "blockwise attention": Case(causal_attention, blockwise_attention, heads(torch.float32)),
    "blockwise attention, bf16": Case(
        lambda *a: F.scaled_dot_product_attention(*a, is_causal=True), blockwise_attention, heads(BF16)
    ),
    "masked softmax by addition": Case(masked_softmax, lambda x, keep: (x + keep.float().log()).softmax(-1), with_mask),
    "softmax with an added mask": Case(
        lambda x, mask: (x / 4 + mask).softmax(-1), lambda x, mask: (x / 4 + mask).log_softmax(-1).exp(), open_mask
    ),
    "halves of scaled rows": Case(
        F.linear, lambda x, w, b: halves_of_rows(x, w, b, row_scale(x).clamp(min=1e-30)), layer(32, 256, 48), 2
    ),
    "log by way of log2": Case(torch.log, lambda x: x.log2() * math.log(2), one(16, 64, make=rand)),
    "float16 matmul and ReLU": Case(
        lambda *a: F.linear(*a).relu(),
        lambda *a: F.linear(*(x.float() for x in a)).relu().half(),
        layer(32, 64, 48, torch.float16),
        2,
    ),
    "attention that adds its mask": Case(causal_attention, additive_attention, heads(torch.float32)),
    "attention that reads nothing hidden": Case(causal_attention, rowwise_attention, heads(torch.float32)),
    "attention that reads nothing hidden, one head": Case(
        causal_attention, rowwise_attention, lambda s: [x[:1, :1] for x in heads(torch.float32)(s)]
    ),
    "attention with float16 weights, some of which round to 0": Case(
        lambda q, k, v: ((q.float() @ k.float().mT).softmax(-1) @ v.float()).half(),
        sharp_attention,
        lambda s: [x * 1.5 for x in heads(torch.float16)(s)],
    ),
    **{f"checked scales in {name}": scaled(*case) for name, case in SHARED_SCALES.items()},
    **{f"a checked scale for {name}": hidden_values(*case, True) for name, case in HIDDEN_SCALES.items()},
}

WRONG = {
    "ReLU as identity": Case(torch.relu, torch.clone, one(16, 64, make=rand)),
    "softmax without the maximum": Case(
        lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(-1, True), one(16, 64)
    ),
    "softmax without the maximum, bf16": Case(
        lambda x: x.softmax(-1),
        lambda x: (x.float().exp() / x.float().exp().sum(-1, True)).to(BF16),
        one(16, 64, dtype=BF16),
    ),
    "zeros for a wide softmax": Case(lambda x: x.softmax(-1), torch.zeros_like, one(2, 8192, make=rand)),
    "a constant for a wide softmax": Case(lambda x: x.softmax(-1), lambda x: x * 0 + 2**-13, one(2, 8192, make=rand)),
    "variance as E[x^2] - E[x]^2": Case(layer_norm, one_pass_norm, norm_inputs, 2),
    "n - 1 in a variance": Case(layer_norm, lambda *a: two_pass_norm(*a, lost=1), norm_inputs, 2),
    "dropped epsilon": Case(
        layer_norm, lambda *a: two_pass_norm(*a, eps=0), lambda s: [100 * x for x in norm_inputs(s)], 2
    ),
    "ignored bias of zeros": Case(layer_norm, lambda x, gain, bias: two_pass_norm(x, gain, 0), norm_inputs, 2),
    "ignored scale of ones": Case(layer_norm, lambda x, gain, bias: two_pass_norm(x, 1, bias), norm_inputs, 2),
    "ignored mask that hides nothing": Case(masked_softmax, lambda x, keep: x.softmax(-1), with_mask),
    "-inf minus -inf": Case(masked_softmax, online_softmax, with_mask),
    "tanh-GELU": Case(F.gelu, lambda x: F.gelu(x, approximate="tanh"), one(16, 64)),
    "TF32": Case(F.linear, lambda x, w, b: F.linear(tf32(x), tf32(w), b), layer(32, 256, 48), 2),
    "TF32, one value": Case(F.linear, lambda x, w, b: F.linear(tf32(x), tf32(w), b), layer(1, 256, 1), 2),
    "float16 for float32": Case(F.linear, lambda x, w, b: F.linear(x.half().float(), w, b), layer(32, 256, 48), 2),
    "bf16 accumulator": Case(F.linear, bf16_accumulator, layer(32, 512, 48, BF16), 2),
    "small rows wrong beside a huge row": Case(lambda x: x * 3, one_scale_for_all_rows, one(32, 64, make=rand)),
    "a maximum that drops NaN": Case(lambda x: x.amax(-1), lambda x: x.nan_to_num(-math.inf).amax(-1), one(16, 64)),
    "a ReLU that drops NaN": Case(torch.relu, lambda x: torch.where(x > 0, x, 0), one(16, 64)),
    "last index on a tie": Case(lambda x: x.argmax(-1), lambda x: 63 - x.flip(-1).argmax(-1), one(16, 64)),
    "last index on a tie, used within the region": Case(chosen, lambda x, y: chosen(x.flip(1), y.flip(1)), pair),
    "a maximum that starts at 0": Case(lambda x: x.amax(-1), lambda x: x.amax(-1).clamp(min=0), one(16, 64)),
    "a softmax whose maximum starts at -1e4": Case(
        F.scaled_dot_product_attention, attention_with_a_floor, heads(torch.float32)
    ),
    "-inf minus -inf under an added mask": Case(
        lambda x, mask: (x + mask).softmax(-1), lambda x, mask: online_softmax(x + mask, x == x), open_mask
    ),
    "0 / 0 in a row of zeros": Case(
        F.linear, lambda x, w, b: halves_of_rows(x, w, b, row_scale(x)), layer(32, 256, 48), 2
    ),
    "one scale for all rows, hidden by a bias": Case(
        F.linear, lambda x, w, b: halves_of_rows(x, w, b, row_scale(x.nan_to_num(0, 0, 0)).max()), layer(32, 256, 48), 2
    ),
    "float16 halves with no scale": Case(F.linear, lambda x, w, b: halves_of_rows(x, w, b, 1), layer(32, 256, 48), 2),
    **{
        f"an unchecked scale for input {i} of {name}": scaled(*case, unchecked=i)
        for name, case in SHARED_SCALES.items()
        for i in range(len(case) - 3)
    },
    **{f"an unchecked scale for {name}": hidden_values(*case, False) for name, case in HIDDEN_SCALES.items()},
    "a checked scale for each pixel, and an unchecked one for the image": Case(
        F.conv2d,
        lambda x, w: F.conv2d(torch.where(is_wide(x, 1), x, kept(x, (1, 2, 3))), w),
        normal((2, 8, 8, 8), (12, 8, 3, 3)),
        1,
        fails_at=HUGE,
    ),
    "one scale for all filters": Case(
        F.conv2d,
        lambda x, w: F.conv2d(x, torch.where(is_wide(w, 1), w, kept(w, (0, 1, 2, 3)))),
        IMAGE,
        1,
        fails_at=HUGE,
    ),
    "windows from a running sum": Case(lambda x: F.avg_pool1d(x, 3, 1), window_sums, one(4, 64), fails_at=HUGE),
    "halves of an infinity": Case(
        F.linear, lambda x, w, b: halved_matmul(x, w.T) + b, layer(32, 64, 48), 2, fails_at=INFINITY
    ),
    "an infinity for NaN": Case(linear_sum, naively_moved_sum, layer(32, 64, 48), 2, summed_weights, INFINITY),
    "an infinity for NaN, bf16": Case(
        linear_sum, naively_moved_sum, layer(32, 64, 48, BF16), 2, summed_weights, INFINITY
    ),
    "a probability for NaN": Case(
        lambda *a: linear_sum(*a).sigmoid(),
        lambda *a: naively_moved_sum(*a).sigmoid(),
        layer(32, 64, 48),
        2,
        summed_weights,
        INFINITY,
    ),
    "merged layers that give an infinity for NaN": Case(
        lambda x, first, second: x @ first.T @ second.T,
        lambda x, first, second: (x.double() @ (second.double() @ first.double()).T).float(),
        normal((16, 24), (48, 24), (20, 48)),
        2,
        fails_at=INFINITY,
    ),
    "float16 that saturates": Case(
        lambda x: x * 2, lambda x: (x * 2).clamp(-65504, 65504), one(16, 64, dtype=torch.float16), fails_at=INFINITY
    ),
    "attention that takes an infinite value for 0": Case(
        causal_attention,
        lambda q, k, v: rowwise_attention(q, k, torch.where(v.isinf(), 0, v)),
        heads(torch.float32),
        fails_at=INFINITY,
    ),
    "+inf that wins over -inf": Case(lambda x: x.sum(-1), sum_by_flags, one(16, 64), fails_at=INFINITIES),
    "NaN for a term of -inf": Case(lambda x: x.logsumexp(-1), running_logsumexp, one(16, 64), fails_at=INFINITIES),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    seeds = range(int(sys.argv[1]))
    for cases in (CORRECT, WRONG):
        for name, case in cases.items():
            results = [case.judge(seed) for seed in seeds]
            failed = [result.draws[-1].name for result in results if result.status == "failed"]
            print(f"{name:70} failed {len(failed):4} of {len(seeds)}  {', '.join(sorted(set(failed)))}", flush=True)
