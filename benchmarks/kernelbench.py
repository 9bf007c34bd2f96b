"""Builds KernelBench problems with the rules, and times each bundle afresh against torch.compile.

Cases that the results file already holds are skipped. docs/benchmarks.md gives the method.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks import real_models, runner
from benchmarks.sets import MODEL_VARIANTS, MODELS, PROBLEM_VARIANTS, RESIZED, SETS, VARIANTS, Case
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


def _pairs(names: Sequence[str], variants: Sequence[str]) -> list[tuple[str, str]]:
    """Each problem or real model that `names` stand for, with a variant. A name's own is written after a colon."""
    pairs: list[tuple[str, str]] = []
    for text in names:
        name, colon, own = text.partition(":")
        real = name in (*MODELS, "models")
        known = MODEL_VARIANTS if real else PROBLEM_VARIANTS
        if colon and own not in known:
            raise SystemExit(f"{name} has no variant {own!r}. After the colon, give one of: {', '.join(known)}.")
        chosen = [own] if own else known[:1] if real else variants
        pairs += [(problem, variant) for variant in chosen for problem in (SETS | {"models": MODELS}).get(name, [name])]
    return list(dict.fromkeys(pairs))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.kernelbench", description=__doc__)
    parser.add_argument("kernelbench", type=Path, help="a checkout of KernelBench")
    parser.add_argument("results", type=Path, help="a file of JSON lines to add to")
    about = f"ids such as 2-12, real models, or sets: {', '.join(SETS)}, models. panel:tf32 gives one its own variant"
    parser.add_argument("problems", nargs="+", help=about)
    runner.add_flags(parser, PROBLEM_VARIANTS)
    args = parser.parse_args(argv)
    pairs = _pairs(args.problems, args.variant or ["float32"])
    if any(problem in MODELS for problem, _ in pairs):
        real_models.require_packages(parser)

    def case(problem: str, variant: str, folder: Path) -> Case:
        if problem in MODELS:
            return real_models.make_case(problem, variant, args.device, tiny=False)
        return make_case(args.kernelbench, problem, variant, args.device, folder)

    runner.run(args, lambda folder: [case(*pair, folder) for pair in pairs])


if __name__ == "__main__":
    main()
