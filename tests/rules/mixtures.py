"""A mixture of experts as a function, in the spellings and with the routers that transformers has."""

import dataclasses

import torch
import torch.nn.functional as F

SPELLINGS = ("sorted", "guarded", "gathered")
ROUTERS = ("normalised", "among all", "chosen first", "sigmoid")
GATES = ("halves", "interleaved", "none")


@dataclasses.dataclass
class Mixture:
    """`guarded` is `sorted` with guards against the indices of other GPUs' experts, and another way back."""

    tokens: int = 1
    count: int = 6
    top: int = 2
    hidden: int = 24
    inner: int = 8
    spelling: str = "gathered"
    router: str = "normalised"
    gate: str = "halves"
    turned: bool = False
    biased: bool = False

    def tensors(self, dtype=torch.float32, device="cpu"):
        """The logits, the tokens and a residual, and then four weights."""
        source = torch.Generator(device).manual_seed(0)
        columns = self.inner * (1 + (self.gate != "none"))

        def normal(*shape, scale=1.0):
            return torch.empty(shape, dtype=dtype, device=device).normal_(0, scale, generator=source)

        def weight(n, k):
            return normal(self.count, *((k, n) if self.turned else (n, k)), scale=k**-0.5)

        data = [normal(self.tokens, n) for n in (self.count, self.hidden, self.hidden)]
        weights = [weight(columns, self.hidden), weight(self.hidden, self.inner)]
        return [*data, *weights, normal(self.count, columns), normal(self.count, self.hidden)]

    def route(self, logits):
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.router == "chosen first":
            largest, chosen = logits.topk(self.top)
            return largest.softmax(1), chosen
        if self.router == "sigmoid":
            chosen = wide.topk(self.top, sorted=False)[1]
            return wide.sigmoid().gather(1, chosen), chosen
        shares, chosen = wide.softmax(-1).topk(self.top)
        return (shares / shares.sum(-1, True)).to(logits.dtype) if self.router == "normalised" else shares * 2.5, chosen

    def activate(self, x):
        if self.gate == "interleaved":
            return (x[:, 1::2].clamp(-2, 2) + 1) * F.silu(x[:, ::2].clamp(max=2))
        return x.relu().square() if self.gate == "none" else F.silu((halves := x.chunk(2, -1))[0]) * halves[1]

    def sort(self, experts, descending=False):
        experts, order = experts.sort(descending=descending)
        counts = (experts.int() if experts.is_cuda else experts.float()).histc(self.count, 0, self.count - 1)
        return experts, order, counts.cumsum(0, dtype=torch.int32)

    def unsort(self, rows, order):
        if self.spelling == "sorted":
            return torch.empty_like(rows).index_copy(0, order, rows)
        return rows[torch.empty_like(order).index_put([order], torch.arange(order.shape[0], device=rows.device))]

    def guard(self, rows, experts):
        return rows.masked_fill((experts >= self.count)[:, None], 0.0) if self.spelling == "guarded" else rows

    def __call__(self, logits, x, residual, up, down, up_bias, down_bias):
        shares, chosen = self.route(logits)
        experts, gathers = chosen.view(-1), self.spelling == "gathered"
        if gathers:
            rows, ends = x.repeat_interleave(self.top, 0), None
        else:
            experts, order, ends = self.sort(experts)
            rows = self.guard(x[order // self.top], experts)

        def product(rows, weight, bias):
            if not gathers:
                rows = torch._grouped_mm(rows, weight if self.turned else weight.mT, ends)
            elif self.turned:
                rows = rows.unsqueeze(1).bmm(weight[experts]).squeeze(1)
            else:
                rows = weight[experts].bmm(rows.unsqueeze(2)).squeeze(2)
            return self.guard(rows + bias[experts.clamp(max=self.count - 1)] if self.biased else rows, experts)

        rows = product(self.activate(product(rows, up, up_bias)), down, down_bias)
        if self.spelling == "guarded":
            parts = self.unsort(rows * shares.view(-1)[order][:, None], order).view(-1, self.top, self.hidden)
        else:
            parts = (rows if gathers else self.unsort(rows, order)).view(-1, self.top, self.hidden) * shares[..., None]
        return residual + parts.sum(1).to(x.dtype)
