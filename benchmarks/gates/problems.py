"""The small models that the candidates replace. Each is one region."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, rand, randn
from torch.nn import functional

from kopt.spec import Spec


@dataclass(frozen=True)
class Problem:
    """`fn` takes the tensors that `make` returns, of which the last `weights` are the model's."""

    fn: Callable[..., Any]
    make: Callable[[], list[Tensor]]
    weights: int = 0

    def tensors(self, seed: int, device: str) -> list[Tensor]:
        with torch.random.fork_rng(), torch.device(device):
            torch.manual_seed(seed)
            return self.make()

    def split(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        count = len(tensors) - self.weights
        return list(tensors[:count]), list(tensors[count:])

    def outputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        result = self.fn(*tensors)
        return list(result) if isinstance(result, tuple) else [result]


class Model(nn.Module):
    """Several problems as one model, so that they share a session and its worker. Each call names one."""

    def __init__(self, weights: dict[str, list[Tensor]]) -> None:
        super().__init__()
        self.weights = nn.ModuleDict({name: nn.ParameterList(own) for name, own in weights.items()})
        self.fns = {name: PROBLEMS[name].fn for name in weights}

    def forward(self, name: str, *data: Tensor) -> Any:
        weights: Any = self.weights[name]
        # Torch 2.11 cannot trace the unpacking of an empty ParameterList.
        return self.fns[name](*data, *(weights[i] for i in range(len(weights))))


def spec(names: str, device: str = "cpu") -> Spec:
    """A SPEC factory, with one call for each of the names, which commas part."""
    made = {name: PROBLEMS[name].split(PROBLEMS[name].tensors(0, device)) for name in names.split(",")}
    model = Model({name: weights for name, (_, weights) in made.items()})
    return Spec(model.eval(), [(name, *data) for name, (data, _) in made.items()])


def _layer(x: tuple[int, ...], weight: tuple[int, ...], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    w = randn(weight)
    return [t.to(dtype) for t in (randn(x), w / w[0].numel() ** 0.5, randn(len(w)) / 10)]


def _softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def _gelu_layer(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, w, bias))


def _rounded_layer(x: Tensor, w: Tensor) -> Tensor:
    """Its operands have float32's range and few bits, as under TF32, which a CPU lacks."""
    return functional.linear(x.bfloat16().float(), w.bfloat16().float()).tanh()


# Sizes are ragged, so that masks matter. Inputs in [0, 1), fresh norms and an open mask are as benchmarks have them.
PROBLEMS = {
    "relu": Problem(torch.relu, lambda: [rand(10, 100)]),
    "gelu": Problem(functional.gelu, lambda: [randn(10, 100)]),
    "softmax": Problem(_softmax, lambda: [rand(2, 16000)]),
    "masked_softmax": Problem(lambda x, mask: _softmax(x + mask), lambda: [randn(16, 64), torch.zeros(16, 64)]),
    "layer_norm": Problem(
        lambda x, gain, bias: functional.layer_norm(x, x.shape[1:], gain, bias),
        lambda: [randn(8, 1000), torch.ones(1000), torch.zeros(1000)],
        2,
    ),
    "row_max": Problem(lambda x: tuple(x.max(1)), lambda: [randn(16, 100)]),
    "linear": Problem(functional.linear, lambda: _layer((20, 72), (24, 72)), 2),
    "wide_linear": Problem(functional.linear, lambda: _layer((128, 512), (512, 512)), 2),
    "huge_relu": Problem(torch.relu, lambda: [rand(2**15 + 1, 2**16, dtype=torch.float16)]),
    "tall_softmax": Problem(_softmax, lambda: [rand(70_000, 500)]),
    "group_norm": Problem(
        lambda x, gain, bias: functional.silu(functional.group_norm(x, 2, gain, bias)),
        lambda: [randn(2, 4, 130), randn(4), randn(4)],
        2,
    ),
    "cumsum": Problem(lambda x: x.cumsum(0), lambda: [randn(41, 33)]),
    "column_max": Problem(lambda x: tuple(x.max(0)), lambda: [randn(17, 130)]),
    "average_pool": Problem(lambda x: functional.avg_pool1d(x, 3, 2, 1), lambda: [randn(1, 2, 61)]),
    "depthwise": Problem(
        lambda x, w, bias: functional.conv2d(x, w, bias, padding=(1, 0), groups=4),
        lambda: _layer((1, 4, 2, 40), (4, 1, 3, 1)),
        2,
    ),
    "convolution": Problem(
        lambda x, w, bias: functional.conv2d(x, w, bias, padding=1), lambda: _layer((1, 3, 6, 9), (6, 3, 3, 3)), 2
    ),
    "attention": Problem(functional.scaled_dot_product_attention, lambda: [randn(1, 1, n, 24) for n in (30, 70, 70)]),
    "half_layer": Problem(_gelu_layer, lambda: _layer((40, 40), (24, 40), torch.float16), 2),
    "rounded_layer": Problem(_rounded_layer, lambda: _layer((8, 64), (512, 64))[:2], 1),
    "mean_score": Problem(
        lambda x, w, bias: functional.linear(x, w, bias).mean(-1), lambda: _layer((20, 72), (24, 72)), 2
    ),
    "adapter": Problem(lambda x, down, up: x @ down.T @ up.T, lambda: [randn(20, 24), randn(40, 24), randn(16, 40)], 2),
    "pooled_convolution": Problem(
        lambda x, w, bias: functional.avg_pool2d(functional.conv2d(x, w, bias), 2),
        lambda: _layer((4, 3, 8, 10), (6, 3, 3, 3)),
        2,
    ),
    "thin_layer": Problem(_gelu_layer, lambda: _layer((3, 72), (24, 72), torch.float16), 2),
}
