"""Times the split_matmul rule's replacements against cuBLAS in float32, and compares them with float64.

The fastest config is then timed on each kind of data, beside a copy that has no exact path and no check for it. Errors
are taken over sum(|a| * |b|), element by element, and given as multiples of cuBLAS's.

python -m benchmarks.speed.matmul 1024x8192x8192 1024x512x96x512 [--data] [--frozen] [--draw rand --draw timestamps]
"""

import dataclasses
import functools
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import click
import torch
import triton
from torch import Tensor
from triton.testing import do_bench

from kopt.graph.convert import tensor_type
from kopt.graph.environment import environment
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import trace_function
from kopt.profile.timing import device_times
from kopt.rules.draft import Draft, Function
from kopt.rules.matching import RuleGraph
from kopt.rules.render import render
from kopt.rules.split.split_matmul import split_matmul
from kopt.workers.device import using


def _heavy(x: Tensor) -> Tensor:
    return x * (3 * torch.randn_like(x)).exp()


def _with(x: Tensor, where: Any, value: Tensor | float) -> Tensor:
    x = x.clone()
    x[where] = value
    return x


# Each makes a[M, K] and b[K, N] of normal ones. The last three are wide, and need the exact path.
DRAWS: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "randn": lambda a, b: (a, b),
    "rand": lambda a, b: (torch.rand_like(a), torch.rand_like(b)),
    "heavy": lambda a, b: (_heavy(a), _heavy(b)),
    "softmax": lambda a, b: ((5 * a).softmax(-1), b),
    "gelu": lambda a, b: (3 * a * torch.sigmoid(5.1 * a + 1.9 * a**3), b),  # with the tail that torch's rounds to 0
    "relu": lambda a, b: (a.relu(), b),
    "triangles": lambda a, b: (a.triu(), b.triu()),
    "padded": lambda a, b: (_with(a, (..., slice(a.shape[-2] // 2, None), slice(None)), 0), b),
    "one-weight": lambda a, b: (_with(a, (..., 0, 0), 0), _with(b, (..., 0, 0), 1e30)),
    "timestamps": lambda a, b: (_with(a, (..., 0), 1.7e18), _with(b, (..., 0, slice(None)), b[..., 0, :] / 1.7e18)),
    "fill": lambda a, b: (_with(a, (..., 0), -1e30), _with(b, (..., 0, slice(None)), 0)),
}


def unchecked(draft: Draft) -> Draft:
    """The same product, with scales that hold only their roots and no exact path. The compilers drop what fed those."""
    root = "((((x.abs().amax(-1).view(torch.int32) + 0x2000) >> 23) + 113) >> 1).clamp(min=64) << 23"
    functions = [
        Function("row_scales", ["x"], [f"return ({root}).contiguous()"], jit=False),
        Function("full_scale", ["peak", "least", "norm"], ["return peak_scale(peak)"]),
        Function("any_lossy", ["a_scales", "a_left", "b_scales", "b_left", "BM", "BN"], ["return False"]),
        Function("tile_doubts", ["doubt", "top", "left", "ENDING", "DIAGONAL"], ["return 0"]),
    ]
    # The kernel that splits as it reads has no scales.
    return dataclasses.replace(draft, functions=functions[3:] if "split.kernels.direct" in draft.kernels else functions)


def compiled(
    replacement: LoadedReplacement, data: Sequence[Tensor], weights: Sequence[Tensor], frozen: bool
) -> Callable[..., Any]:
    """Takes the data and the weights, and gives the call that serves them, through Inductor."""

    def inputs(data: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Any]:
        return [*data, *(replacement.prepare(weights) if frozen else weights)]

    examples, outputs = inputs(data, weights), replacement.run(data, replacement.prepare(weights))
    types = [tuple(filter(None, map(tensor_type, group))) for group in (examples, outputs, weights)]
    module = replacement.trace(types[0], types[1], weights=types[2] if replacement.prepares and not frozen else None)
    code = torch._inductor.compile(module, examples)
    return lambda data, weights: functools.partial(code, *inputs(data, weights))


def errors(found: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The largest and the RMS error."""
    a, b = a.double(), b.double()
    error = ((found - a @ b) / (a.abs() @ b.abs()).clamp(min=1e-300)).abs()
    return torch.stack([error.max(), error.square().mean().sqrt()])


def milliseconds(call: Callable[[], Any]) -> float:
    return float(do_bench(call, return_mode="median"))


def compare(sizes: list[int], both_data: bool, frozen: bool, draws: Sequence[str], device: str = "cuda") -> None:
    *batch, m, k, n = sizes
    normal = torch.randn((*batch, m, k), device=device), torch.randn((*batch, k, n), device=device)
    product: Callable[..., Tensor] = torch.bmm if batch else torch.mm
    count = 2 if both_data or batch else 1
    graph, given = trace_function(product, normal, 2 - count), (normal[:count], normal[count:])
    for draft in split_matmul(RuleGraph(graph, environment(normal[0].device, frozen))):
        click.echo(draft.summary)
        source, timed = render(draft), []
        for config in LoadedReplacement(source).configs:
            served = compiled(LoadedReplacement(source, config), *given, frozen)
            timed.append((milliseconds(served(*given)), config, served))
            click.echo(f"  {timed[-1][0]:8.3f} ms  {config}")
        _, config, served = min(timed, key=lambda trial: trial[0])
        bare = compiled(LoadedReplacement(render(unchecked(draft)), config), *given, frozen)
        click.echo(f"  {'data':10} {'ms':>8} {'cuBLAS':>8} {'speedup':>8} {'unchecked':>9} {'cost':>8}  error ratio")
        for name in draws:
            drawn = DRAWS[name](*normal)
            call, plain = (one(drawn[:count], drawn[count:]) for one in (served, bare))
            plain()
            largest, rms = (errors(call()[0], *drawn) / errors(product(*drawn), *drawn)).tolist()
            # In turn, since a GPU at its power limit drifts by more than the check costs.
            ms, plain_ms = map(statistics.median, device_times(drawn[0].device, [call, plain], seconds=0.4, least=5))
            cublas_ms = milliseconds(functools.partial(product, *drawn))
            times = f"{ms:8.3f} {cublas_ms:8.3f} {cublas_ms / ms:7.2f}x {plain_ms:9.3f} {ms / plain_ms - 1:+8.1%}"
            click.echo(f"  {name:10} {times}  {largest:.2f} max, {rms:.2f} RMS")


@click.command(help=__doc__)
@click.argument("shapes", nargs=-1, required=True, metavar="[BATCHx]MxKxN...")
@click.option("--data", is_flag=True, help="Take both operands as data, as for a batch.")
@click.option("--frozen", is_flag=True, help="Split the weight once, and not on every call.")
@click.option("--draw", "draws", type=click.Choice(list(DRAWS)), multiple=True, help="Only this kind of data.")
def main(shapes: tuple[str, ...], data: bool, frozen: bool, draws: tuple[str, ...]) -> None:
    for shape in shapes:
        if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2,3}", shape):
            raise click.UsageError(f"{shape!r} is not a shape. Give MxKxN or BATCHxMxKxN, such as 1024x8192x8192.")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        raise click.ClickException("Found no CUDA GPU of sm_80 or newer. Run this on a machine that has one.")
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")
    click.echo(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    with using(torch.device("cuda", 0)):
        for shape in shapes:
            compare([int(size) for size in shape.split("x")], data, frozen, draws or list(DRAWS))


if __name__ == "__main__":
    main()
