import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest

from kopt.bundle.allowlist import check_source
from kopt.rules import source
from kopt.rules.kernels import hooks

FILES = {x.name.removesuffix(".py") for x in resources.files("kopt.rules.kernels").iterdir() if x.name[0] != "_"}
KERNELS = sorted(FILES - {"hooks"})


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_file_passes_the_allow_list_with_its_header_kept(name):
    own = resources.files("kopt.rules.kernels").joinpath(f"{name}.py").read_text()
    names = [name for name in hooks.__annotations__ if f"def {name}(" not in own]
    plain = [source.Hook(x, f"@triton.jit\ndef {x}(v):\n    return v", (f"{x}_0",), (), (), ()) for x in names]
    text = source.module("A test.", [source.function("run", ["x"], ["return x + 1"])], [name], plain)
    check_source(text)
    assert own.splitlines()[0].strip('"') in text


def test_rules_import_neither_torch_nor_triton():
    code = "import sys, kopt.rules; sys.exit('torch' in sys.modules or 'triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
