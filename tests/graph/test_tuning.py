"""A build has Inductor tune each kernel once, whatever its name."""

import ast
import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import fresh_cache

from benchmarks.rehearsal import pretend
from kopt._torch.building import parallel_tuning
from kopt._torch.building.tuning import quick_tuning
from kopt._torch.serving import inductor
from kopt.workers.device import using

TUNED = {"coordinate_descent_tuning": True, "max_autotune_pointwise": True}


def kernel_text(options, fn=lambda x: (x.sin(),), shape=(2**20,)):
    with pretend.fake_mode():
        x = torch.empty(shape, device="cuda:0")
    module = torch.fx.symbolic_trace(fn)
    code = pretend.code_of(lambda: inductor.compile_graph(module, [x], options))
    texts = (node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant))
    return next(text for text in texts if "@triton.jit" in str(text))


def tune_all(texts, fastest, drive=lambda run: run()):
    """The config that is chosen for each kernel, how many were timed, and how often the device was given up."""

    def compiled(kernel, config):
        launcher = mock.Mock(config=config, n_regs=0, n_spills=0, shared=0, store_cubin=False, cache_hash="")
        launcher._is_static = False
        return SimpleNamespace(make_launcher=lambda: launcher)

    bench = mock.Mock(side_effect=lambda launcher: 1 + abs(launcher.config.kwargs["XBLOCK"] - fastest))
    compiling = mock.Mock(side_effect=contextlib.nullcontext)
    with (
        mock.patch.object(triton_helpers, "set_driver_to_gpu"),
        mock.patch.multiple(CachingAutotuner, bench=bench, _precompile_config=compiled),
        quick_tuning(compiling, contextlib.nullcontext),
    ):
        kernels = [x for text in texts for x in vars(PyCodeCache.load(text)).values() if type(x) is CachingAutotuner]
        for kernel in kernels:
            kernel.launchers = [compiled(kernel, config).make_launcher() for config in kernel.configs]
        drive(lambda: [kernel.run(stream=0) for kernel in (*kernels, *kernels)])
    assert all(kernel.launchers[0].config.found_by_coordesc for kernel in kernels)
    return [kernel.launchers[0].config for kernel in kernels], bench.call_count, compiling.call_count


def tune(text, fastest, field="XBLOCK"):
    """The value that is chosen for `field`, and how many configs were timed."""
    (config,), timed, _ = tune_all([text], fastest)
    return config.kwargs[field], timed


def test_in_rounds_the_search_is_the_same_and_the_kernels_share_their_waits():
    def search(**how):
        with fresh_cache():
            text = kernel_text(TUNED)
            return tune_all([text.replace("xnumel = 1048576", f"xnumel = 104857{i}") for i in range(5)], 32, **how)

    (*alone, waits), (*together, shared_waits) = search(), search(drive=parallel_tuning.tune)
    assert together == alone and all(config.kwargs["XBLOCK"] == 32 for config in alone[0])
    assert waits == 5 * shared_waits > 5


@pytest.mark.parametrize("fastest", [128, 1024])
def test_a_kernel_is_tuned_once_under_any_name_and_another_size_is_tuned_anew(fastest):
    with fresh_cache():
        text = kernel_text(TUNED)
        block, timed = tune(text, fastest)
        assert block == fastest and timed > 2
        assert tune(text.replace("fused_sin_0", "fused_sin_7"), 256) == (fastest, 0)
        assert tune(text.replace("xnumel = 1048576", "xnumel = 1048570"), 256)[0] == 256


def test_a_reduction_keeps_the_split_that_its_workspace_was_made_for():
    with fresh_cache():
        for split in (32, 16, 64):
            options = TUNED | {"triton.mix_order_reduction_split_size": split}
            text = kernel_text(options, lambda x: (x.sum(1), x.sum(0)), (32768, 768))
            assert tune(text, 1, "RSPLIT_SIZE")[0] == split


def test_nothing_is_kept_where_the_user_turned_the_cache_off():
    with fresh_cache():
        text = kernel_text(TUNED | {"autotune_local_cache": False})
        tune(text, 128)
        assert tune(text.replace("fused_sin_0", "fused_sin_7"), 256)[0] == 256


@pytest.mark.gpu
def test_a_kernel_that_overwrites_its_input_is_tuned_without_the_host():
    x, weight = torch.randn(2**15, 8, device="cuda"), torch.randn(8, 1024, device="cuda")
    restore = mock.patch.object(CachingAutotuner, "restore_args_from_cpu", autospec=True)
    torch.compiler.reset()
    torch.cuda.reset_peak_memory_stats()
    with fresh_cache(), using(x.device), restore as restored:
        found = torch.compile(lambda x, w: (x @ w).sin(), options=TUNED)(x, weight)
    torch.testing.assert_close(found, (x @ weight).sin())
    assert restored.call_count and not any(call.args[1] for call in restored.call_args_list)


@pytest.mark.gpu
def test_a_kernel_that_moves_in_the_graph_is_not_tuned_again():
    x, counters = torch.randn(512, 512, device="cuda"), torch._dynamo.utils.counters

    def steps(model):
        before = counters["inductor"]["coordesc_tuning_bench"]
        torch.testing.assert_close(torch.compile(model, options=TUNED)(x), model(x))
        return counters["inductor"]["coordesc_tuning_bench"] - before

    with fresh_cache(), using(x.device):
        assert steps(lambda x: (x.sin() @ x).cos()) > 0
        assert steps(lambda x: (x @ x).cos() @ x.sin()) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 1])
def test_a_model_is_tuned_in_rounds_before_its_cuda_graph_is_recorded(offset):
    x, counters = torch.randn(512 * 512 + 1, device="cuda")[offset:][: 512 * 512], torch._dynamo.utils.counters

    def model(x):
        return (x.view(512, 512).sin() @ x.view(512, 512).tanh()).softmax(1)

    torch.compiler.reset()
    with fresh_cache(), using(x.device):
        compiled = torch.compile(model, options=TUNED | {"triton.cudagraphs": True}, dynamic=False)
        before = counters["inductor"]["coordesc_tuning_bench"]
        parallel_tuning.tune(lambda: compiled(x))
        tuned = counters["inductor"]["coordesc_tuning_bench"]
        for _ in range(3):
            torch.testing.assert_close(compiled(x), model(x), rtol=1e-3, atol=1e-5)
        assert counters["inductor"]["coordesc_tuning_bench"] == tuned > before
