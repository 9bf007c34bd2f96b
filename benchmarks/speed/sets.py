"""What can be measured: sets of problems, and the variants that each is built in."""

import random
from typing import Any

from msgspec import Struct

from kopt.spec import SpecRef

_TUNED = {"max_autotune_pointwise": True, "coordinate_descent_tuning": True}


class Variant(Struct, frozen=True):
    """`options` go to torch.compile on both sides. Unless it is `live`, the bundle is built and loaded frozen.

    A variant that `builds` nothing times a cold torch.compile instead, and one that is not `timed` ends with its build.
    `agents` are asked through batch files.
    """

    title: str
    options: dict[str, Any] = {}
    vendor: str = "auto"
    tf32: bool = False
    live: bool = False
    builds: bool = True
    timed: bool = True
    rules: bool = True
    agents: bool = False

    @property
    def has_usual_baseline(self) -> bool:
        return self.options == _TUNED and not self.tf32


VARIANTS = {
    "float32": Variant("float32", _TUNED),
    "live": Variant("float32, live", _TUNED, live=True),
    "tf32": Variant("TF32", _TUNED, tf32=True),
    "vendor-keep": Variant("`--vendor keep`", _TUNED, vendor="keep"),
    "bf16": Variant("bf16", _TUNED),
    "bf16-live": Variant("bf16, live", _TUNED, live=True),
    "compile": Variant("a cold torch.compile", _TUNED, builds=False),
    "build": Variant("float32, the build alone", _TUNED, timed=False),
    "agents": Variant("float32, agents alone", _TUNED, rules=False, agents=True),
    "bf16-agents": Variant("bf16, rules and agents", _TUNED, agents=True),
    "full": Variant("full max-autotune", {"max_autotune": True, "coordinate_descent_tuning": True}),
}

# The sample of the KernelOPT paper's ablation study.
_PANEL = {
    1: (2, 3, 6, 7, 9, 12, 15, 22, 28, 36, 39, 42, 43, 49, 59, 64, 75, 86, 94, 95),
    2: (1, 3, 9, 10, 18, 20, 29, 32, 39, 42, 49, 50, 53, 55, 56, 68, 77, 81, 93, 98),
    3: (2, 5, 9, 12, 14, 19, 30, 38, 44, 47),
}

# Problems from outside the panel, with new values for their files' globals. Few are multiples of a tile.
RESIZED: dict[str, dict[str, Any]] = {
    "1-13r": {"N": 3001},
    "1-47r": {"batch_size": 37, "dim1": 3000, "dim2": 1531},
    "1-56r": {"batch_size": 12, "in_channels": 24, "out_channels": 80, "height": 301, "width": 190},
    "1-83r": {"batch_size": 20, "in_channels": 48, "kernel_size": 5, "height": 250, "width": 333},
    "2-14r": {"batch_size": 700, "input_size": 5000, "hidden_size": 6100},
    "2-44r": {"batch_size": 24, "in_channels": 40, "out_channels": 72, "height": 90, "width": 111},
    "2-76r": {"batch_size": 1500, "in_features": 3000, "out_features": 5001, "bias_shape": (5001,)},
    "2-82r": {"batch_size": 50, "in_channels": 6, "out_channels": 48, "height": 203, "bias_shape": (48, 1, 1)},
    "3-21r": {"batch_size": 6, "in_channels": 40, "out_channels": 80, "kernel_size": 3},
    "3-43r": {"batch_size": 24, "seq_len": 333, "n_embd": 640, "n_head": 10},
}

LEVELS = {level: [f"{level}-{n + 1}" for n in range(count)] for level, count in ((1, 100), (2, 100), (3, 50))}
PANELS = {level: [f"{level}-{n}" for n in numbers] for level, numbers in _PANEL.items()}
MODELS = ["bert", "gpt2", "llama", "vit", "resnet", "convnext"]
SERVING = ["llama_decode", "qwen3_decode", "moe_decode", "llama_prefill", "modernbert", "roberta", "whisper_encoder"]
SERVING += ["flux", "vae", "efficientnet", "swin"]
HOST = ["bert_single", "llama_decode"]
UNTUNED = ["olmo2_decode", "stablelm_decode", "granite_prefill", "albert", "ast", "beit", "mobilenet", "pixart"]
# Three problems of each level, drawn before the agents had met any.
DRAWN = {level: random.Random(level).sample(problems, 3) for level, problems in PANELS.items()}
# The module that holds each real model's factory.
REAL = dict.fromkeys(MODELS, "benchmarks.models") | dict.fromkeys([*SERVING, *HOST], "benchmarks.serving_set")
REAL |= dict.fromkeys(UNTUNED, "benchmarks.untuned_set")
SETS = {
    "panel": [problem for problems in PANELS.values() for problem in problems],
    **{f"panel{level}": problems for level, problems in PANELS.items()},
    **{f"level{level}": problems for level, problems in LEVELS.items()},
    "resized": list(RESIZED),
    "modes": ["1-2", "1-59", "1-64", "1-86", "2-1", "2-9", "2-18", "2-50", "3-2", "3-9", "3-38", "3-44"],
    "spot": ["1-2", "1-59", "2-1", "2-9", "3-5"],
    "models": MODELS,
    "serving": SERVING,
    "host": HOST,
    "untuned": UNTUNED,
    "drawn": [problem for problems in DRAWN.values() for problem in problems],
}
MODEL_VARIANTS = ["bf16", "bf16-live", "bf16-agents", "full", "compile"]
PROBLEM_VARIANTS = ["float32", "live", "tf32", "vendor-keep", "agents", "full", "build"]

# Their outputs do not depend on their inputs.
CONSTANT = {"2-23", "2-80", "2-83"}


class Case(Struct, frozen=True):
    """One problem in one variant. Where `cuda_graphs` is None, the baseline's speed with and without them decides."""

    problem: str
    variant: str
    spec: SpecRef
    cuda_graphs: bool | None = None
    real: bool = False

    @property
    def name(self) -> str:
        return f"{self.problem}.{self.variant}"
