"""Times the split_matmul rule's replacements against cuBLAS in float32, and compares them with float64.

python benchmarks/matmul.py 1024x8192x8192 1024x512x96x512 [--data] [--draw rand]
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import click
import torch
import triton
from triton.testing import do_bench

from kopt.graph.convert import tensor_type
from kopt.graph.environment import environment
from kopt.graph.regions import Cutter
from kopt.graph.replacement import Program
from kopt.graph.trace import trace_function
from kopt.rules.split import split_matmul
from kopt.workers.device import using

DRAWS: dict[str, Callable[..., torch.Tensor]] = {
    "randn": torch.randn,
    "rand": torch.rand,
    "heavy": lambda shape: torch.randn(shape) * (3 * torch.randn(shape)).exp(),
}


def errors(found: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """The largest and the RMS error."""
    error = found - exact
    return torch.stack([error.abs().max(), error.square().mean().sqrt()])


def compare(sizes: list[int], both_data: bool, draw: str) -> None:
    *batch, m, k, n = sizes
    with torch.device("cuda"):
        a, b = DRAWS[draw]((*batch, m, k)), DRAWS[draw]((*batch, k, n))
    product: Callable[..., torch.Tensor] = torch.bmm if batch else torch.mm
    data, weights = ([a, b], []) if both_data or batch else ([a], [b])
    graph = trace_function(product, (a, b), len(weights))
    exact = product(a.double(), b.double())
    cublas_ms, cublas_errors = do_bench(lambda: product(a, b), return_mode="median"), errors(product(a, b), exact)
    for proposal in split_matmul.propose(Cutter(graph), environment(a.device)):
        click.echo(f"{proposal.summary}; cuBLAS takes {cublas_ms:.3f} ms")
        for config in Program(proposal.source).configs:
            program = Program(proposal.source, config)
            call = functools.partial(compiled(program, data, weights), *data, *program.prepare(weights))
            largest, rms = (errors(call()[0], exact) / cublas_errors).tolist()
            ms = do_bench(call, return_mode="median")
            click.echo(f"  {ms:8.3f} ms {cublas_ms / ms:5.2f}x  error ratio {largest:.2f} max, {rms:.2f} RMS  {config}")


def compiled(program: Program, data: list[torch.Tensor], weights: list[torch.Tensor]) -> Callable[..., Any]:
    """`run` through Inductor, as it is served."""
    inputs: list[Any] = [*data, *program.prepare(weights)]
    outputs = program.run(data, inputs[len(data) :])
    module = program.trace(*([t for x in group if (t := tensor_type(x))] for group in (inputs, outputs)))
    return torch._inductor.compile(module, inputs)


@click.command(help=__doc__)
@click.argument("shapes", nargs=-1, required=True, metavar="[BATCHx]MxKxN...")
@click.option("--data", is_flag=True, help="Split both operands on every call, as for a batch.")
@click.option("--draw", type=click.Choice(list(DRAWS)), default="randn", show_default=True)
def main(shapes: tuple[str, ...], data: bool, draw: str) -> None:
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
            compare([int(size) for size in shape.split("x")], data, draw)


if __name__ == "__main__":
    main()
