"""Elementwise operators, products, and those that make a tensor."""

import torch

from isolayer.importers.operands import UntranslatableError, Use
from isolayer.importers.operators.table import ELEMENTWISE, Entry, scaled, translates

_SAME_NAME = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor hardsigmoid hardswish
    isfinite isinf isnan lgamma log log10 log1p log2 log_sigmoid mish reciprocal relu
    relu6 rsqrt selu sigmoid signbit silu sin sinh sqrt square tan tanh trunc
"""
_SAME_NAME_OF_TWO = "atan2 copysign hypot logaddexp maximum minimum"
for _names, _entry in {
    **{name: f"ops.{name}(x)" for name in _SAME_NAME.split()},
    **{name: f"ops.{name}(x, other)" for name in _SAME_NAME_OF_TWO.split()},
    "alias clone contiguous lift_fresh_copy assigned": "x",
    "detach": lambda op: "ops.stop_gradient(x)" if op.has_gradient else "x",
    "neg": "-x",
    "round.default": "ops.round(x)",
    "round.decimals": "ops.round(x * 10.0**decimals) / 10.0**decimals",
    "eq": "x == other",
    "ne": "x != other",
    "lt": "x < other",
    "le": "x <= other",
    "gt": "x > other",
    "ge": "x >= other",
    "bitwise_and __and__": "x & other",
    "bitwise_or __or__": "x | other",
    "bitwise_xor __xor__": "x ^ other",
    "bitwise_not": "~x",
    "bitwise_left_shift __lshift__": "x << other",
    "bitwise_right_shift __rshift__": "x >> other",
    "remainder": "x % other",
    "floor_divide": "x // other",
    "fmod": "ops.where(x < 0, -(-x % ops.abs(other)), x % ops.abs(other))",
    "fmax": "ops.where((x >= other) | ops.isnan(other), x, other)",
    "fmin": "ops.where((x <= other) | ops.isnan(other), x, other)",
    "pow": "x**exponent",
    "clamp": "ops.clip(x, min, max)",
    "leaky_relu": "ops.leaky_relu(x, negative_slope)",
    "where.self where.ScalarSelf where.ScalarOther where.Scalar": "ops.where(condition, x, other)",
}.items():
    translates(_names, ELEMENTWISE)(_entry)

_OTHERS: dict[str, Entry] = {
    "mm bmm matmul": lambda op: f"x @ {'other' if op.other else 'mat2'}",
    "linear": lambda op: f"ops.linear(x, weight.T{', bias' * bool(op.bias)})",
    "einsum": "ops.einsum(equation, *tensors)",
    "t": lambda op: "x.T" if op.x.ndim == 2 else "x",
    "empty empty_strided empty_permuted empty_like": "ops.zeros(SHAPE, DTYPE)",
    "zeros zeros_like new_zeros": "ops.zeros(SHAPE, DTYPE)",
    "ones ones_like new_ones": "ops.ones(SHAPE, DTYPE)",
    "full full_like new_full": "ops.full(SHAPE, fill_value, DTYPE)",
    "fill.Scalar": "ops.full(SHAPE, value, DTYPE)",
    "scalar_tensor": "ops.asarray(s, DTYPE)",
    "tril": "ops.tril(x, diagonal)",
    "triu": "ops.triu(x, diagonal)",
    "repeat": "ops.tile(x, repeats)",
    "stack": "ops.stack(tensors, dim)",
    "masked_scatter": "masked_scatter(x, mask, source)",
    "_euclidean_dist": "euclidean_distances(x, x2)",
    "_cdist_forward": "distances(x, x2, p)",
    "bilinear": lambda op: (
        f"ops.einsum('...i,oij,...j->...o', x, weight, input2){' + bias' * bool(op.bias)}"
    ),
    "polar": "ops.complex(x * ops.cos(angle), x * ops.sin(angle))",
}
for _names, _other in _OTHERS.items():
    translates(_names)(_other)


def _in_result_dtype(op: Use, code: str) -> str:
    """PyTorch's arithmetic keeps bools."""
    return f"({code}).astype(bool)" if op.result.dtype == torch.bool else code


@translates("add", ELEMENTWISE)
def _add(op: Use) -> str:
    if type(op.other) is int and op.other == 0 and op.x.dtype == op.result.dtype:
        return "x"
    return _in_result_dtype(op, f"x + {scaled(op, 'other')}")


translates("sub", ELEMENTWISE)(lambda op: f"x - {scaled(op, 'other')}")
translates("rsub", ELEMENTWISE)(lambda op: f"other - {scaled(op, 'x')}")


@translates("mul", ELEMENTWISE)
def _multiply(op: Use) -> str:
    is_one = isinstance(op.other, int | float) and op.other == 1
    return "x" if is_one and op.x.dtype == op.result.dtype else _in_result_dtype(op, "x * other")


@translates("logical_and logical_or logical_xor logical_not", ELEMENTWISE)
def _logical(op: Use) -> str:
    given = {name: getattr(op, name) for name in ("x", "other") if getattr(op, name)}
    flags = (name if x.dtype == torch.bool else f"{name} != 0" for name, x in given.items())
    return f"ops.{op.name}({', '.join(flags)})"


@translates("div", ELEMENTWISE)
def _divide(op: Use) -> str:
    if op.rounding_mode != "trunc":
        return "x // other" if op.rounding_mode else "x / other"
    if op.result.dtype.is_floating_point:
        return "ops.trunc(x / other)"
    return "ops.sign(x) * ops.sign(other) * (ops.abs(x) // ops.abs(other))"


@translates("sign", ELEMENTWISE)
def _sign(op: Use) -> str:
    """PyTorch's sign of NaN is 0."""
    is_float = op.x.dtype.is_floating_point
    return "ops.where(ops.isnan(x), 0, ops.sign(x))" if is_float else "ops.sign(x)"


@translates("masked_fill", ELEMENTWISE)
def _masked_fill(op: Use) -> str:
    if isinstance(op.value, int | float) and not op.x.dtype.is_floating_point:
        op.value = torch.tensor(op.value).to(op.x.dtype).item()
    is_other = getattr(op.value, "dtype", op.x.dtype) != op.x.dtype
    return f"ops.where(mask, value{'.astype(DTYPE)' * is_other}, x)"


@translates("hardtanh", ELEMENTWISE)
def _hardtanh(op: Use) -> str:
    """Unlike `clamp`, it gives no gradient at its bounds."""
    if (op.min_val, op.max_val) == (0, 6) and op.x.dtype.is_floating_point:
        return "ops.relu6(x)"
    return "ops.where(x <= min_val, min_val, ops.where(x >= max_val, max_val, x))"


@translates("gelu", ELEMENTWISE)
def _gelu(op: Use) -> str:
    return "ops.gelu(x, approximate=True)" if op.approximate == "tanh" else "ops.gelu(x)"


@translates("elu", ELEMENTWISE)
def _elu(op: Use) -> str:
    if op.input_scale == 1:
        return "ops.elu(x, alpha)" if op.scale == 1 else "scale * ops.elu(x, alpha)"
    return "scale * ops.where(x > 0, x, alpha * ops.expm1(input_scale * x))"


@translates("softplus", ELEMENTWISE)
def _softplus(op: Use) -> str:
    smooth = "ops.softplus(x)" if op.beta == 1 else "ops.softplus(beta * x) / beta"
    return smooth if op.threshold >= 20 else f"ops.where(beta * x > threshold, x, {smooth})"


@translates("_to_copy", ELEMENTWISE)
def _convert(op: Use) -> str:
    return "x" if op.x.dtype == op.result.dtype else "x.astype(DTYPE)"


@translates("copy")
def _copy(op: Use) -> str:
    code = "src" if op.src.dtype == op.result.dtype else "src.astype(DTYPE)"
    return code if op.src.shape == op.result.shape else f"ops.broadcast_to({code}, SHAPE)"


@translates("arange")
def _arange(op: Use) -> str:
    if not isinstance(op.step, int | float | None):  # a run-time size
        return "start + ops.arange((end - start + step - 1) // step) * step"
    if not isinstance(op.result.shape[0], int) and isinstance(op.step, float):
        op.count = op.result.shape[0]
        return "start + ops.arange(count, dtype=DTYPE) * step"
    bounds = "end" if not op.start and op.step in (1, None) else "start, end"
    dtype = ", dtype=DTYPE" * op.result.dtype.is_floating_point
    return f"ops.arange({bounds}{', step' * (op.step not in (1, None))}{dtype})"


@translates("addmm baddbmm")
def _add_product(op: Use) -> str:
    a, b = ("mat1", "mat2") if op.mat1 else ("batch1", "batch2")
    if op.mat1 and op.x.shape == op.result.shape[1:] and op.alpha == op.beta == 1:
        return "ops.linear(mat1, mat2, x)"
    product = scaled(op, f"({a} @ {b})")
    return {0: product, 1: f"x + {product}"}.get(op.beta, f"beta * x + {product}")


@translates("_grouped_mm grouped_mm_fallback")
def _grouped_product(op: Use) -> str:
    op.weight = op.weight or op.mat2
    if op.x.ndim != 2 or op.weight.ndim != 3 or op.bias:
        raise UntranslatableError("it does not multiply rows by a stack of matrices")
    op.count = op.x.shape[0]
    return 'ops.grouped_matmul(x, weight, ops.searchsorted(offs, ops.arange(count), "right"))'
