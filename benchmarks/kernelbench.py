"""Builds KernelBench problems with the rules, and times each bundle afresh against torch.compile.

Cases that the results file already holds are skipped. docs/benchmarks.md gives the method.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks import runner
from benchmarks.sets import RESIZED, SETS, VARIANTS, Case
from kopt.spec import SpecRef


def make_case(root: Path, problem: str, variant: str, device: str, folder: Path) -> Case:
    """Its SPEC is the problem's file, followed by any new sizes and the variant's precision."""
    match = re.fullmatch(r"(\d+)-(\d+)", problem[:-1] if problem in RESIZED else problem)
    found = sorted(root.glob(f"**/level{match[1]}/{match[2]}_*.py")) if match else []
    if not found:
        raise SystemExit(
            f"{root} holds no problem {problem}. Give a KernelBench checkout, and ids such as 2-12 or sets: "
            f"{', '.join(SETS)}."
        )
    lines = [f"{name} = {value!r}" for name, value in RESIZED.get(problem, {}).items()]
    if VARIANTS[variant].tf32:
        lines += ["import torch", "torch.backends.cuda.matmul.allow_tf32 = True"]
    path = folder / f"{problem}.{variant}.py"
    path.write_bytes(b"\n".join([found[0].read_bytes(), *map(str.encode, lines), b""]))
    return Case(problem, variant, SpecRef(str(path), device), None if device == "cuda" else False)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.kernelbench", description=__doc__)
    parser.add_argument("kernelbench", type=Path, help="a checkout of KernelBench")
    parser.add_argument("results", type=Path, help="a file of JSON lines to add to")
    parser.add_argument("problems", nargs="+", help=f"ids such as 2-12, or sets: {', '.join(SETS)}")
    runner.add_flags(parser, ["float32", "tf32", "vendor-keep", "full"], limit=400)
    args = parser.parse_args(argv)
    problems = dict.fromkeys(problem for name in args.problems for problem in SETS.get(name, [name]))
    pairs = [(problem, variant) for variant in dict.fromkeys(args.variant or ["float32"]) for problem in problems]
    runner.run(args, lambda folder: [make_case(args.kernelbench, *pair, args.device, folder) for pair in pairs])


if __name__ == "__main__":
    main()
