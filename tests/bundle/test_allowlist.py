import importlib
import textwrap
import types

import pytest

from kopt.bundle.allowlist import check_source
from kopt.bundle.allowlist.vocabulary import MODULES
from kopt.bundle.container import MAX_SOURCE_BYTES
from kopt.errors import ReplacementError

HEAD = "import math\nimport torch\nimport torch.nn.functional as F\nimport triton\nimport triton.language as tl\n"

ORDINARY = '''
"""A matmul with an epilogue."""
import triton.language.extra.libdevice
from torch import Tensor
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

aten = torch.ops.aten
LOG2E: tl.constexpr = tl.constexpr(math.log2(math.e))
LOW, HIGH = torch.finfo(torch.float32).min, float("inf")
CONFIGS = [{"BLOCK": 2**n, "num_warps": w} for n in range(5, 8) for w in (4, 8)]
TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16}
ORDER = [1, 0]


def _configs():
    found = []
    for size in (32, 64):
        found.append(triton.Config({"BM": size}, num_warps=4))
    return found


@triton.jit
def _gelu(x):
    return 0.5 * x * (1 + tl.math.erf(x * 0.7071)) + libdevice.tanh(x) + tl.extra.cuda.libdevice.rint(x)


@triton.autotune(configs=_configs() + [triton.Config({"BM": 16})], key=["M"])
@triton.heuristics({"EVEN": lambda args: args["M"] % args["BM"] == 0})
@triton.jit(do_not_specialize=["M"])
def kernel(a, out, M, F: tl.constexpr, BM: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(F > 0, "F must be positive")
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    acc = tl.zeros((BM, F), dtype=tl.float32)
    for _ in tl.range(0, M, num_stages=2):
        acc += a.load([0, 0]).T
    acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [acc], tl.float32, True, 1)
    tl.store(out + rows[:, None], _gelu(acc).to(out.dtype.element_ty), mask=rows[:, None] < M)


def prepare(weight: Tensor, bias: torch.Tensor | None = None) -> tuple[Tensor, ...]:
    return (weight.double().t().contiguous().view(torch.int32), F.pad(bias, (0, 1)).mul_(2))


def run(input, w, b, *, BLOCK=64, **launch):
    assert input.is_contiguous(), f"got {input.stride()!r:>{BLOCK}}"
    if input.ndim != 2:
        raise ValueError("needs a matrix")
    (m, _), sizes = input.shape, []
    while len(sizes) < 2:
        sizes.append(max(1, (m - 1).bit_length()))
    config = dict(CONFIGS[0])
    config["BLOCK"] = CONFIGS[1]["BLOCK"]
    step = ORDER[0]
    step += 1
    out = torch.empty(*sizes, device=input.device, dtype=input.dtype).permute(ORDER)
    out[:, 0] = 0

    def grid(meta):
        return (triton.cdiv(m, meta["BM"]),)

    kernel[grid](TensorDescriptor.from_tensor(input, [16, 16]), out, m, **config)
    kernel[lambda meta: (m // meta["BM"],)](input, out, m, TYPES[out.dtype], **launch)
    out = aten._softmax.default(out, -1, False) + torch.ops.aten.__and__.Tensor(out, out)
    return torch.nn.functional.gelu(out), torch.linalg.vector_norm(out), out.max(1).values, [s for s in sizes]
'''


def in_run(code, above=""):
    return f"{HEAD}{above}\ndef run(x):\n{textwrap.indent(code, '    ')}\n"


def refused(source):
    with pytest.raises(ReplacementError) as caught:
        check_source(source)
    return str(caught.value)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_an_ordinary_kernel_passes(line_end):
    assert check_source((HEAD + ORDINARY).replace("\n", line_end)) is None


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        *[(f"{name}(x)", f"`{name}`") for name in ("exec", "eval", "getattr", "print", "open", "type", "id", "vars")],
        *[(f"x.{name}()", f"`.{name}`") for name in ("item", "tolist", "cpu", "numpy", "data_ptr", "set_", "nonzero")],
        *[(f"x.{name}", f"`.{name}`") for name in ("__class__", "_version", "data", "gi_frame", "f_globals", "fn")],
        *[(f"torch.{name}", f"`torch.{name}`") for name in ("cuda", "backends", "load", "save", "hub", "library")],
        *[(f"torch.{name}", f"`torch.{name}`") for name in ("os", "_C", "set_default_dtype", "from_file", "rand")],
        *[(f"torch.ops.aten.{name}", name) for name in ("from_file", "save", "_print", "_local_scalar_dense")],
        ("torch.ops.load_library('x')", "torch.ops.load_library"),
        ("torch.ops.aten.add.op", "not an overload"),
        ("torch.ops.aten.add.Tensor.py_kernels", "`.py_kernels`"),
        ("torch.cuda.synchronize()", "`torch.cuda`"),
        ("F.torch", "torch.nn.functional.torch"),
        ("tl.core", "triton.language.core"),
        ("tl.device_print('x', x)", "no input or output"),
        ("tl.make_tensor_descriptor(x)", "on the host"),
        ("triton.runtime", "triton.runtime"),
        ("'{0.__class__}'.format(x)", "`.format`"),
        ("f'{x.__class__}'", "`.__class__`"),
        ("__import__('os')", "`__import__`"),
        ("np.zeros(3)", "`np` is neither defined"),
        ("t = torch", "used as a value"),
        ("[m for m in (torch.ops.aten,)]", "used as a value"),
        ("[torch for torch in (torch,)]", "used as a value"),
        ("lambda torch=torch: torch", "used as a value"),
        ("[eval for eval in ()]; eval('1')", "`eval`"),
        ("triton.jit(run)", "only as a decorator"),
        ("run.shape", "`run.shape`"),
        ("x.shape = 1", "changing the attribute"),
        ("torch.add = x", "changing the attribute"),
        ("import os", "inside a function"),
        ("try:\n    pass\nfinally:\n    pass", "`try`"),
        ("with x:\n    pass", "`with`"),
        ("class A:\n    pass", "`class`"),
        ("global y", "`global`"),
        ("def f():\n    nonlocal x", "`nonlocal`"),
        ("yield x", "`yield`"),
        ("@triton.jit\ndef f():\n    pass", "decorator"),
    ],
)
def test_code_outside_the_list_is_refused_by_name(code, cause):
    assert cause in refused(in_run(code))


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import os", "`import os`"),
        ("import torch.cuda", "`import torch.cuda`"),
        ("from torch import load", "`from torch import load`"),
        ("from torch import *", "`from torch import *`"),
        ("from . import torch", "`from . import torch`"),
        ("import math as tl", "bound twice"),
        ("eval = eval", "hides a builtin"),
        ("if True:\n    N = 1", "module level"),
        ("A = [1]\nA[0] = 2", "plain names"),
        ("BUFFER = torch.empty(8)", "cannot be called at load"),
        ("def make():\n    return torch.empty(8)\nBUFFER = make()", "cannot be called at load"),
        ("def f(x=torch.empty(8)):\n    pass", "cannot be called at load"),
        ("BUFFER = (lambda: torch.empty(8))()", "cannot be called at load"),
        ("def make():\n    seen = []\n    return lambda: seen.append(1)\nf = make()", "cannot make another"),
        ("COUNTER = (i for i in range(9))", "iterator"),
        ("def f(seen=[]):\n    pass", "mutable default"),
        ("def f(*, seen=(dict(),)):\n    pass", "mutable default"),
        ("@math.sqrt\ndef f():\n    pass", "decorator"),
        ("prepare = 1", "no plain function `prepare`"),
    ],
)
def test_module_level_holds_only_imports_functions_and_constants(code, cause):
    assert cause in refused(in_run("return x", above=code))


@pytest.mark.parametrize(
    "code",
    [
        "CACHE[x.shape] = x",
        "del CACHE[0]",
        "CACHE.setdefault(0, x)",
        "CONFIGS[0]['N'] += 1",
        "seen = CONFIGS\nseen += [x]",
        "add = CONFIGS.append",
        "dict.update(CACHE, x=x)",
        "for config in list(CONFIGS):\n    config['N'] = x",
        "for _, config in enumerate(CONFIGS):\n    config.clear()",
        "(CACHE if x else {})[0] = x",
        "[CACHE][0][0] = x",
        "put(CACHE, x)",
        "put(where=CACHE, x=x)",
        "cache()[0] = x",
        "MADE.append(x)",
        "TUNED[0].kwargs['N'] = x",
    ],
)
def test_no_call_can_change_module_level_state(code):
    above = (
        "CACHE = {}\nCONFIGS = [{'N': 1}]\nTUNED = (triton.Config({'N': 1}),)\n"
        "def put(where, x):\n    where[0] = x\ndef cache():\n    return CACHE\n"
        "def make():\n    return []\nMADE = make()"
    )
    check_source(in_run("put({}, x)", above))
    message = refused(in_run(code, above))
    assert "module-level state" in message or "`dict.update`" in message


def test_an_error_gives_the_line_the_cause_and_the_remedy():
    message = refused("import torch\n\ndef run(x):\n    return x.item()\n")
    assert message.startswith("Line 4: `.item` is not allowed.")
    assert message.endswith("Keep the value in a tensor.")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "no plain function `run`"),
        ("import triton\n@triton.jit\ndef run(x):\n    pass", "no plain function `run`"),
        ("def run(x:\n", "not valid Python"),
        ("def run(x, x):\n    pass", "not valid Python"),
        ("\ufeff" + HEAD, "byte-order mark"),
        (HEAD + "\0", "Line 6: the source holds a NUL byte"),
        ("# \u202e\n", "\\u202e"),
        ("# \ud800\n", "\\ud800"),
        ("# a\rimport os\n", "\\r"),
        ("# coding: utf-7\n", "encoding utf-7"),
        (in_run("return x" + " + x" * 300), "nests over"),
        (in_run("return x" + " + x" * 100_000), "nests over"),
        (in_run("return " + "-" * 100_000 + "x"), "nests over"),
        (in_run("return " + "(" * 1000 + "x" + ")" * 1000), "nested"),
        ("#" * (MAX_SOURCE_BYTES + 1), "the limit is"),
    ],
    ids=lambda value: ascii(value[-24:]),
)
def test_a_malformed_source_gets_a_clear_error(source, cause):
    assert cause in refused(source)


@pytest.mark.parametrize("link", [" + x", ".t()", "[0]"])
def test_a_long_expression_within_the_limit_passes(link):
    assert check_source(in_run("return x" + link * 90)) is None


def test_no_allowed_member_is_a_module():
    for path, members in MODULES.items():
        if path != "torch.ops.aten" and members:
            found = vars(importlib.import_module(path))
            assert [name for name in members if isinstance(found.get(name), types.ModuleType)] == [], path
