"""The names that a replacement may use. Part of the format: what is allowed may grow, and never shrink."""

from kopt.bundle.allowlist.operators import ATEN, LIBDEVICE


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _family(prefix: str) -> frozenset[str]:
    return frozenset(name.removeprefix(prefix) for name in ATEN if name.startswith(prefix))


_IN_PLACE = frozenset(name + "_" for name in ATEN if not name.endswith("_"))
_PUBLIC = frozenset(name for name in ATEN | _IN_PLACE if not name.startswith("_"))

_TORCH = _words("""
    Size Tensor _grouped_mm _int_mm _scaled_mm as_tensor bfloat16 bool broadcast_shapes cdouble cfloat channels_last
    channels_last_3d complex32 complex64 complex128 contiguous_format device double dtype e finfo float float8_e4m3fn
    float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float16 float32 float64 half iinfo inf int int8 int16 int32 int64
    is_tensor long nan newaxis pi preserve_format short strided tensor uint8 uint16 uint32 uint64
""")
_FUNCTIONAL = _words("""
    affine_grid cross_entropy fold grid_sample interpolate local_response_norm logsigmoid lp_pool1d lp_pool2d lp_pool3d
    normalize softmin softsign tanhshrink
""")
_TRITON_MATH = _words("abs ceil cos div_rn erf exp exp2 fdiv floor fma log log2 rsqrt sin sqrt sqrt_rn umulhi")
_TRITON_LANGUAGE = _words("""
    PropagateNan add advance arange argmax argmin associative_scan assume atomic_add atomic_and atomic_cas atomic_max
    atomic_min atomic_or atomic_xchg atomic_xor bfloat16 bitonic_merge broadcast broadcast_to cast cat cdiv clamp const
    constexpr cumprod cumsum debug_barrier device_assert dot dot_scaled dtype expand_dims flip float8e4b8 float8e4b15
    float8e4nv float8e5 float8e5b16 float16 float32 float64 full gather histogram inline_asm_elementwise int1 int8 int16
    int32 int64 interleave join load load_tensor_descriptor make_block_ptr map_elementwise max max_constancy
    max_contiguous maximum min minimum mul multiple_of num_programs permute pointer_type program_id range ravel reduce
    reduce_or reshape sigmoid softmax sort split squeeze static_assert static_range store store_tensor_descriptor sub
    sum swizzle2d tensor tensor_descriptor topk trans uint8 uint16 uint32 uint64 unsqueeze view where xor_sum zeros
    zeros_like
""")
_MATH = _words("""
    acos acosh asin asinh atan atan2 atanh cbrt ceil comb copysign cos cosh degrees e erf erfc exp exp2 expm1 fabs
    factorial floor fmod frexp fsum gamma gcd hypot inf isclose isfinite isinf isnan isqrt lcm ldexp lgamma log log1p
    log2 log10 modf nan nextafter perm pi pow prod radians remainder sin sinh sqrt tan tanh tau trunc
""")

# Each module's members. A module that is only the way to another has none.
MODULES: dict[str, frozenset[str]] = {
    "math": _MATH,
    "torch": _PUBLIC | _TORCH,
    "torch.fft": _family("fft_"),
    "torch.linalg": _family("linalg_") - {"_powsum"},
    "torch.special": _family("special_"),
    "torch.nn": frozenset(),
    "torch.nn.functional": _PUBLIC | _FUNCTIONAL,
    "torch.ops": frozenset(),
    "torch.ops.aten": ATEN | _IN_PLACE,
    "triton": _words("Config autotune cdiv heuristics jit next_power_of_2"),
    "triton.language": _TRITON_LANGUAGE | _TRITON_MATH,
    "triton.language.math": _TRITON_MATH,
    "triton.language.extra": frozenset(),
    "triton.language.extra.libdevice": LIBDEVICE,
    "triton.language.extra.cuda": _words("gdc_launch_dependents gdc_wait"),
    "triton.language.extra.cuda.libdevice": LIBDEVICE,
    "triton.tools": frozenset(),
    "triton.tools.tensor_descriptor": _words("TensorDescriptor"),
}

DECORATORS = _words("triton.jit triton.autotune triton.heuristics")

# Besides math, builtins and the source's own functions. None of these makes a tensor.
CALLABLE_AT_LOAD = DECORATORS | _words("""
    torch.finfo torch.iinfo triton.Config triton.cdiv triton.language.constexpr triton.next_power_of_2
""")

MUTATORS = _words("add append clear discard extend insert pop popitem remove reverse setdefault sort update")
PLAIN_METHODS = MUTATORS | _words("bit_count bit_length copy count get index items keys values")

# What may follow a dot on anything but a module: tensors, Triton's values and types, configs and containers.
ATTRIBUTES = (
    _PUBLIC
    | PLAIN_METHODS
    | _TRITON_LANGUAGE
    | _TRITON_MATH
    | _words("""
        ALL NONE H T bits block_shape bool byte char device double element_size element_ty eps float from_tensor half
        indices int int_bitwidth is_bf16 is_cpu is_cuda is_floating is_fp16 is_fp32 is_fp64 is_int itemsize kwargs
        layout long nbytes ndim ndimension nelement new_tensor num_ctas num_stages num_warps primitive_bitwidth scalar
        shape short smallest_normal strides tiny type value
    """)
)

BUILTINS = _words("""
    AssertionError NotImplementedError RuntimeError TypeError ValueError abs all any bool complex dict divmod enumerate
    filter float frozenset int isinstance len list map max min pow range reversed round set slice sorted str sum tuple
    zip
""")

# Until a module-level name is bound, it means the builtin, so these cannot be module-level names either.
REFUSED_BUILTINS = _words("""
    breakpoint classmethod compile copyright credits delattr dir eval exec exit format getattr globals hasattr hash help
    id input iter license locals memoryview next object open print property quit setattr staticmethod super type vars
""")

_ON_HOST = "It copies to the host, which stalls the GPU and cannot be traced. Keep the value in a tensor."
_IDENTITY = "A result must not depend on where a tensor lies. Pass the tensor itself."
_NO_OUTPUT = "A replacement does no input or output. Remove it."
REMEDIES = {
    **dict.fromkeys(("item", "tolist", "cpu", "numpy", "_local_scalar_dense"), _ON_HOST),
    **dict.fromkeys(("data_ptr", "_version", "storage", "untyped_storage", "id"), _IDENTITY),
    **dict.fromkeys(("print", "open", "device_print", "static_print", "save", "from_file"), _NO_OUTPUT),
    "cuda": "kopt chooses the device and the stream. Make tensors with an input's `new_empty` or `device`.",
    "backends": "The precision settings are the user's. Leave them as they are.",
    "no_grad": "Gradients are already off. Remove it.",
    "make_tensor_descriptor": "Make it on the host, with `TensorDescriptor.from_tensor(tensor, block_shape)`.",
}
