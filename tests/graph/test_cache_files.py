"""The compilers' caches. Inductor trusts any file that exists, so none may exist before it is whole."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from bundles import sample_bundle
from torch._inductor import cpp_builder
from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel

from kopt._torch.building.compiler_hooks import around_compiler
from kopt.bundle.writer import write_bundle
from kopt.graph.cross_compile import cross_compile
from kopt.graph.replacement import LoadedReplacement
from kopt.workers.device import using

SOFTMAX = Path(__file__).parents[2] / "benchmarks/replacements/softmax.py"

# Writes half of its output, and lists what a kill at that moment would leave.
HALTING = """sh -c 'printf half > "$2"; ls > ../midway; test "$0" = succeeds && printf " and half" >> "$2"' """


@pytest.fixture(autouse=True)
def own_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("KOPT_LOCK_DIR", str(tmp_path))


def test_a_compiler_s_output_appears_whole_or_not_at_all(tmp_path):
    (cache := tmp_path / "the cache").mkdir()
    with using(torch.device("cpu")):
        with pytest.raises(RuntimeError, match="compile error"):
            cpp_builder.run_compile_cmd(HALTING + "fails -o kernel.so", cwd=str(cache))
        assert not list(cache.iterdir())
        cpp_builder.run_compile_cmd(HALTING + f"succeeds -o '{cache}/kernel.so'", cwd=str(cache))
    assert [path.read_text() for path in cache.iterdir()] == ["half and half"]
    assert "kernel.so" not in (tmp_path / "midway").read_text().split()


def test_a_restored_cubin_appears_whole_or_not_at_all(tmp_path):
    path, kernel = tmp_path / "cache/kernel.cubin", SimpleNamespace(cubin_path=None, cubin_raw="cannot be written")
    with using(torch.device("cpu")):
        with pytest.raises(TypeError):
            StaticallyLaunchedCudaKernel.reload_cubin_from_raw(kernel, str(path))
        assert not list(path.parent.iterdir())
        kernel.cubin_raw = b"code"
        assert StaticallyLaunchedCudaKernel.reload_cubin_from_raw(kernel, str(path)) == kernel.cubin_path == str(path)
        path.unlink()  # the kernel still names it
        StaticallyLaunchedCudaKernel.reload_cubin_from_raw(kernel, str(path))
    assert path.read_bytes() == b"code"


def test_a_killed_writer_s_file_beside_the_bundle_is_removed_and_no_other(tmp_path):
    dead, live, foreign = (tmp_path / f".kopt-{name}.tmp" for name in ("a" * 16, "b" * 16, "notes"))
    for path in (dead, live, foreign):
        path.touch()
    for path in (dead, foreign):
        os.utime(path, (0, 0))
    write_bundle(sample_bundle(), tmp_path / "model.kopt")
    assert set(tmp_path.glob(".kopt-*")) == {live, foreign}


KERNEL_KEY = """
import torch
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
from triton.backends.nvidia.compiler import get_ptxas_version
from kopt.graph.cross_compile import cross_compile
from kopt.graph.replacement import LoadedReplacement
from kopt.workers.device import using
{first}
with using(torch.device("cpu")):
    print(cross_compile(LoadedReplacement(open({source!r}).read()), [torch.empty(4, 8)], [])[0].hash)
"""


def test_a_binary_has_one_key_whichever_assembler_the_process_met_first():
    firsts = "get_ptxas_version(90)", "_set_triton_ptxas_path()"
    scripts = (KERNEL_KEY.format(first=first, source=str(SOFTMAX)) for first in firsts)
    env = {name: value for name, value in os.environ.items() if name != "TRITON_PTXAS_PATH"}
    assert len({subprocess.check_output([sys.executable, "-c", script], env=env) for script in scripts}) == 1


def test_the_device_is_given_up_to_compile_a_kernel_and_not_to_fetch_one(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    turns = []
    with around_compiler(lambda: contextlib.nullcontext(turns.append(1)), contextlib.nullcontext):
        for _ in range(3):
            cross_compile(LoadedReplacement(SOFTMAX.read_text()), [torch.empty(4, 8)], [])
    assert turns == [1]
