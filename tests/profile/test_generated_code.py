from unittest import mock

from kopt.profile.generated_code import MARK, instrument

WRAPPER = '''
triton_poi_fused_relu_0 = async_compile.triton('triton_poi_fused_relu_0', """
import triton
@triton_heuristics.pointwise(filename='/some/folder/kernel.py')
@triton.jit
def triton_poi_fused_relu_0(in_out_ptr0, xnumel):
    tl.store(in_out_ptr0, xnumel)
""", device_str='cuda')
cpp_fused_sum_1 = async_compile.cpp_pybinding(['float*'], r"""
extern "C" void kernel(float* out) {}
""")

def call(args):
    arg0_1, arg1_1 = args
    assert_size_stride(arg0_1, (8, 4), (4, 1))
    with torch.cuda._DeviceGuard(0):
        buf0 = empty_strided_cuda((8, 4), (4, 1), torch.float32)
        # Topologically Sorted Source Nodes: [mm], Original ATen: [aten.mm]
        # [Provenance debug handles] extern_kernels.mm:4
        extern_kernels.mm(arg0_1, arg1_1, out=buf0)
        # [Provenance debug handles] triton_poi_fused_relu_0:1
        stream0 = get_raw_stream(0)
        triton_poi_fused_relu_0.run(buf0, 32, stream=stream0)
        # [Provenance debug handles] torch.ops.aten._scaled_dot_product_efficient_attention.default:5
        buf1 = torch.ops.aten._scaled_dot_product_efficient_attention.default(buf0, buf0, buf0, None, False)
        buf2 = buf1[0]
        del buf1
        # [Provenance debug handles] triton_poi_fused_relu_0:2
        triton_poi_fused_relu_0.run(buf2, 32, stream=stream0)
    cpp_fused_sum_1(buf2)
    return (buf2, )
'''


def test_each_launch_is_found_in_order_with_its_own_handle():
    statements, _ = instrument(WRAPPER)
    assert [(x.name, x.kind, x.handle.rpartition(":")[2]) for x in statements] == [
        ("mm", "vendor", "4"),
        ("triton_poi_fused_relu_0", "triton", "1"),
        ("aten._scaled_dot_product_efficient_attention", "vendor", "5"),
        ("triton_poi_fused_relu_0", "triton", "2"),
        ("cpp_fused_sum_1", "cpp", ""),
    ]


def test_a_library_call_with_no_handle_of_its_own_takes_the_latest_for_any():
    calls = """    # [Provenance debug handles] extern:7
    aten.index_put_(buf2, [buf0], buf0, True)
    # [Provenance debug handles] extern:8
    buf3 = empty_strided_cpu((8, 4), (4, 1), torch.float32)
    buf3.copy_(buf2, False)
    return"""
    found = instrument(WRAPPER.replace("    return", calls))[0][-2:]
    assert [(x.name, x.kind, x.handle[-1]) for x in found] == [
        ("aten.index_put_", "vendor", "7"),
        ("copy_", "vendor", "8"),
    ]


def test_a_source_is_the_kernel_or_the_call_and_holds_no_path():
    vendor, triton, *_, cpp = (statement.source for statement in instrument(WRAPPER)[0])
    assert vendor == "extern_kernels.mm(arg0_1, arg1_1, out=buf0)"
    assert triton == "def triton_poi_fused_relu_0(in_out_ptr0, xnumel):\n    tl.store(in_out_ptr0, xnumel)"
    assert cpp == 'extern "C" void kernel(float* out) {}'


def test_marks_enclose_each_launch_and_nothing_else():
    seen = mock.MagicMock(unsafe=True)
    names = ["assert_size_stride", "empty_strided_cuda", "get_raw_stream", "torch", "extern_kernels", MARK]
    scope = {name: getattr(seen, name) for name in (*names, "triton_poi_fused_relu_0", "cpp_fused_sum_1")}
    exec(compile(instrument(WRAPPER)[1], "<marked>", "exec"), scope)
    scope["call"]([1, 2])
    calls = [name for name, _, _ in seen.mock_calls]
    marks = [i for i, name in enumerate(calls) if name == MARK]
    enclosed = [calls[start + 1 : end] for start, end in zip(marks[::2], marks[1::2], strict=True)]
    assert [name.rpartition(".")[2] for (name,) in enclosed] == ["mm", "run", "default", "run", "cpp_fused_sum_1"]


def test_a_kernel_that_is_written_as_a_function_reads_as_a_quoted_one_does():
    """As torch 2.16 writes them."""
    start, end = WRAPPER.index("import triton"), WRAPPER.index('""", device_str')
    as_code = WRAPPER[start:end] + WRAPPER[WRAPPER.index("cpp_fused_sum_1 =") :]
    assert instrument(as_code)[0] == instrument(WRAPPER)[0]
