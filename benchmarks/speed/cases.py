"""From the names on the command line to cases, each with its SPEC."""

import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.speed.sets import MODEL_VARIANTS, PROBLEM_VARIANTS, REAL, RESIZED, SETS, VARIANTS, Case
from kopt.spec import SpecRef

_NEEDS = dict.fromkeys(["vit", "resnet", "convnext", "efficientnet", "swin", "beit", "mobilenet"], "timm")
_NEEDS |= dict.fromkeys(["flux", "vae", "pixart"], "diffusers")


def expand(names: Sequence[str], variants: Sequence[str]) -> list[tuple[str, str]]:
    """Each problem or real model that `names` stand for, with a variant. A name's own is written after a colon."""
    pairs: list[tuple[str, str]] = []
    for text in names:
        name, colon, own = text.partition(":")
        real = SETS.get(name, [name])[0] in REAL
        known = MODEL_VARIANTS if real else PROBLEM_VARIANTS
        if colon and own not in known:
            raise SystemExit(f"{name} has no variant {own!r}. After the colon, give one of: {', '.join(known)}.")
        chosen = [own] if own else known[:1] if real else variants
        pairs += [(problem, variant) for variant in chosen for problem in SETS.get(name, [name])]
    return list(dict.fromkeys(pairs))


def problem_case(checkout: Path, problem: str, variant: str, device: str, folder: Path) -> Case:
    """Writes its SPEC in `folder`: the problem's file, followed by any new sizes and the variant's precision."""
    match = re.fullmatch(r"(\d+)-(\d+)", problem[:-1] if problem in RESIZED else problem)
    found = sorted(checkout.glob(f"**/level{match[1]}/{match[2]}_*.py")) if match else []
    if not found:
        raise SystemExit(
            f"{checkout} holds no problem {problem}. Give a KernelBench checkout, and ids such as 2-12 or sets: "
            f"{', '.join(SETS)}."
        )
    lines = [f"{name} = {value!r}" for name, value in RESIZED.get(problem, {}).items()]
    if VARIANTS[variant].tf32:
        lines += ["import torch", "torch.backends.cuda.matmul.allow_tf32 = True"]
    path = folder / f"{problem}.{variant}.py"
    path.write_bytes(b"\n".join([found[0].read_bytes(), *map(str.encode, lines), b""]))
    return Case(problem, variant, SpecRef(str(path), device), None if device == "cuda" else False)


def model_case(model: str, variant: str, device: str, tiny: bool) -> Case:
    if not importlib.util.find_spec(package := _NEEDS.get(model, "transformers")):
        raise SystemExit(f"{model} needs one more package: pip install {package}")
    spec = SpecRef(f"{REAL[model]}:{model}", device, {"device": device, "tiny": tiny})
    return Case(f"{model}-tiny" if tiny else model, variant, spec, cuda_graphs=device == "cuda", real=True)
