"""Builds six real models in bf16, and times each bundle afresh against torch.compile, with CUDA graphs on both sides.

Cases that the results file already holds are skipped. docs/benchmarks.md gives the method.
"""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from benchmarks import runner
from benchmarks.sets import MODEL_VARIANTS, MODELS, Case
from kopt.spec import SpecRef


def make_case(model: str, variant: str, device: str, tiny: bool) -> Case:
    spec = SpecRef(f"benchmarks.models:{model}", device, {"device": device, "tiny": tiny})
    return Case(f"{model}-tiny" if tiny else model, variant, spec, cuda_graphs=device == "cuda")


def require_packages(parser: argparse.ArgumentParser) -> None:
    if not all(map(importlib.util.find_spec, ("transformers", "timm"))):
        parser.error("the models need two more packages: pip install transformers timm")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.real_models", description=__doc__)
    parser.add_argument("results", type=Path, help="a file of JSON lines to add to")
    parser.add_argument("models", nargs="*", help=f"by default all: {', '.join(MODELS)}")
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to try this benchmark on a CPU")
    runner.add_flags(parser, MODEL_VARIANTS)
    args = parser.parse_args(argv)
    if unknown := [model for model in args.models if model not in MODELS]:
        parser.error(f"there is no model {unknown[0]}. Known: {', '.join(MODELS)}")
    require_packages(parser)
    models, variants = dict.fromkeys(args.models or MODELS), dict.fromkeys(args.variant or ["bf16"])
    runner.run(args, lambda _: [make_case(m, variant, args.device, args.tiny) for variant in variants for m in models])


if __name__ == "__main__":
    main()
