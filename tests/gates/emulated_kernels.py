"""The inputs, regions and kernels of accuracy_cases.py. Each kernel is torch ops that round as a real one would."""

import math

import torch
import torch.nn.functional as F
from stand_ins import halves, is_wide, rand, randn, split_matmul

BF16 = torch.bfloat16


def one(*shape, make=randn, dtype=torch.float32):
    return lambda seed: [make(*shape, seed=seed, dtype=dtype)]


def layer(rows, width, outputs, dtype=torch.float32):
    def inputs(seed):
        made = rand(rows, width, seed=seed), randn(outputs, width, seed=seed + 1) / width**0.5, randn(outputs) / 10
        return [x.to(dtype) for x in made]

    return inputs


def heads(dtype):
    return lambda seed: [randn(2, 2, 32, 16, seed=3 * seed + i, dtype=dtype) for i in range(3)]


def norm_inputs(seed):
    return [randn(32, 128, seed=seed), torch.ones(128), torch.zeros(128)]


def summed_weights(w, b):
    """Also what each column makes of +inf in the sum: an infinity if its weights share a sign, and otherwise NaN."""
    signs = w.sign().double().mean(0)
    return w.double().sum(0).to(w.dtype), b.double().sum().to(b.dtype), signs.where(signs.abs() == 1, math.nan).float()


def in_chunks(x):
    return sum(part.sum(-1) for part in x.flip(-1).chunk(8, -1))


def layer_norm(x, gain, bias):
    return F.layer_norm(x, x.shape[-1:], gain, bias)


def two_pass_norm(x, gain, bias, lost=0, eps=1e-5):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().sum(-1, keepdim=True) / (x.shape[-1] - lost) + eps) * gain + bias


def one_pass_norm(x, gain, bias):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt(x.square().mean(-1, keepdim=True) - mean.square() + 1e-5) * gain + bias


def batch_norm_inputs(seed):
    made = randn(64, 32, seed=seed), randn(48, 32, seed=seed) / 6, randn(48) / 4, rand(48) + 0.5, rand(48, seed=1) + 0.5
    return [x.to(BF16) for x in made]


def fold(w, mean, variance, gain):
    scale = gain.float() * torch.rsqrt(variance.float() + 1e-5)
    return (w.float() * scale[:, None]).to(w.dtype), -mean.float() * scale


def causal_attention(q, k, v):
    future = torch.ones(32, 32, dtype=torch.bool).triu(1)
    return (q @ k.mT / 4).masked_fill(future, -math.inf).softmax(-1) @ v


def blockwise_attention(q, k, v):
    """Never reads the blocks above the diagonal, and multiplies by way of split halves."""
    rows = []
    for end in range(8, 33, 8):
        scores = split_matmul(q[..., end - 8 : end, :].float(), k[..., :end, :].mT.float()) / 4
        scores = scores + torch.full((8, end), -math.inf).triu(end - 7)
        rows.append(scores.softmax(-1).to(v.dtype).float() @ v[..., :end, :].float())
    return torch.cat(rows, -2).to(v.dtype)


def masked_softmax(x, keep):
    return x.masked_fill(~keep, -math.inf).softmax(-1)


def online_softmax(x, keep):
    """Takes -inf from -inf where a row's first block is all masked."""
    x = x.masked_fill(~keep, -math.inf)
    first, peak = x[:, :16].amax(-1, keepdim=True), x.amax(-1, keepdim=True)
    total = (x[:, :16] - first).exp().sum(-1, keepdim=True) * (first - peak).exp()
    return (x - peak).exp() / (total + (x[:, 16:] - peak).exp().sum(-1, keepdim=True))


def with_mask(seed):
    return [randn(16, 64, seed=seed), torch.ones(16, 64, dtype=torch.bool)]


def open_mask(seed):
    return [randn(16, 64, seed=seed), torch.zeros(16, 64)]


def halves_of_rows(x, w, b, scale):
    """Exact to float32's rounding wherever `x / scale` is within float16's range."""
    high = (x / scale).half().float()
    halved = F.linear(high + ((x / scale - high) * 2048).half().float() / 2048, w) * scale + b
    return torch.where(is_wide(x, 1), F.linear(x, w, b), halved)


def row_scale(x):
    return x.abs().amax(1, keepdim=True).log2().ceil().exp2()


def chosen(x, y):
    return y.gather(1, x.argmax(1, keepdim=True))


def pair(seed):
    return [randn(16, 64, seed=2 * seed), randn(16, 64, seed=2 * seed + 1)]


def attention_with_a_floor(q, k, v):
    scores = q @ k.mT / 4
    weights = (scores - scores.amax(-1, keepdim=True).clamp(min=-1e4)).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


def bf16_accumulator(x, w, b):
    total = b.expand(len(x), -1)
    for k in range(0, x.shape[1], 16):
        total = (total.float() + x[:, k : k + 16].float() @ w[:, k : k + 16].float().T).to(BF16)
    return total


def one_scale_for_all_rows(x):
    step = x.nan_to_num(0).abs().max() * 2.0**-26
    return (x / step).round() * step * 3


def linear_sum(x, w, b):
    return F.linear(x, w, b).sum(1, keepdim=True)


def moved_sum(x, w, b, signs):
    return ((x.float() * torch.where(x.isinf(), signs, w.float())).sum(1, keepdim=True) + b.float()).to(x.dtype)


def naively_moved_sum(x, w, b, signs):
    return moved_sum(x, w, b, w.float())


def split_linear(x, w, b):
    return split_matmul(x, w.T) + b


def reversed_linear(x, w, b):
    return F.linear(x.flip(1), w.flip(1), b)


def kept(x, dims, checked=False):
    """What float16 halves under one scale along `dims` keep of the finite values. `checked` spares the wide ones."""
    high, low, scale = halves(x, dims)
    return torch.where(~x.isfinite() | (is_wide(x, dims) & checked), x, (high + low) * scale)


def normal(*shapes, dtype=torch.float32):
    """Inputs after the first are of a weight's size."""
    sizes = [1, *(math.prod(shape[1:]) ** -0.5 for shape in shapes[1:])]
    return lambda seed: [(randn(*s, seed=9 * seed + i) * sizes[i]).to(dtype) for i, s in enumerate(shapes)]


def normed_layer(x, w, gain, bias, through=torch.clone):
    return F.gelu(F.linear(through(layer_norm(x, gain, bias)), w)) + x


def two_layers(x, first, second, through=torch.clone):
    return F.linear(through(F.gelu(F.linear(x, first))), second)


def pooled_convolution(x, w):
    return F.conv2d(x, w, padding=1).relu().mean((2, 3))


def lstm(x, w_in, w_state):
    h = c = x.new_zeros(x.shape[1], w_state.shape[1])
    for step in x:
        i, f, g, o = (F.linear(step, w_in) + F.linear(h, w_state)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    return h


def window_sums(x):
    """Exact enough in float64, until a huge value or an infinity enters the running sum."""
    total = F.pad(x.double().nan_to_num(0, 0, 0).cumsum(-1), (1, 0))
    direct = F.avg_pool1d(x, 3, 1)
    return torch.where(direct.isfinite(), (total[..., 3:] - total[..., :-3]).float() / 3, direct)


def additive_attention(q, k, v):
    """Masks by adding, so that an infinity in a hidden key comes through as NaN."""
    return (q @ k.mT / 4 + torch.full((32, 32), -math.inf).triu(1)).softmax(-1) @ v


def rowwise_attention(q, k, v):
    """Reads no hidden key or value at all."""
    rows = [(q[..., i, None, :] @ k[..., : i + 1, :].mT / 4).softmax(-1) @ v[..., : i + 1, :] for i in range(32)]
    return torch.cat(rows, -2)


def sharp_attention(q, k, v):
    weights = (q.float() @ k.float().mT).softmax(-1).half().float()
    return (weights @ v.float() / weights.sum(-1, keepdim=True)).half()


def sum_by_flags(x):
    """Notes the infinities apart from the sum, and lets +inf win."""
    total = torch.where(x.isinf(), 0, x).sum(-1)
    return torch.where(x.isposinf().any(-1), math.inf, torch.where(x.isneginf().any(-1), -math.inf, total))


def running_logsumexp(x):
    """Right for +inf, but takes a term of -inf from itself."""
    return x.logsumexp(-1) + (x.clamp(max=0) - x.clamp(max=0)).sum(-1)


def left_weight(x, w):
    return w @ x


def first_token(x, w):
    return F.linear(x[:, 0], w).tanh()
