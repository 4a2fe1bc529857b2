"""Norms, convolutions, pools, resizing and attention."""

import math

import torch

from isolayer.importers.operands import UntranslatableError, Use
from isolayer.importers.operators.table import (
    ELEMENTWISE,
    WANTS_CHANNELS_LAST,
    translates,
)


@translates("layer_norm rms_norm")
def _layer_norm(op: Use) -> str:
    op.eps = torch.finfo(op.x.dtype).eps if op.eps is None else op.eps
    axes = f", n_axes={len(op.normalized_shape)}" * (len(op.normalized_shape) > 1)
    function = "rms_norm(x, weight" if op.name == "rms_norm" else "layer_norm(x, weight, bias"
    return f"ops.{function}, eps=eps{axes})"


def _channels(op: Use) -> None:
    if op.x.ndim > 2:
        op.with_channels_last("x")


@translates("group_norm", WANTS_CHANNELS_LAST)
def _group_norm(op: Use) -> str:
    _channels(op)
    op.fixed.append(op.x.shape[1])
    return "ops.group_norm(x, num_groups, weight, bias, eps=eps)"


@translates(
    "_native_batch_norm_legit_no_training _native_batch_norm_legit_functional "
    "_native_batch_norm_legit.no_stats",
    WANTS_CHANNELS_LAST,
)
def _batch_norm(op: Use) -> str:
    _channels(op)
    given = "x, running_mean, running_var, weight, bias"
    if not op.running_mean:
        op.only(0)
        op.n = op.x.shape[1]
        return "ops.batch_norm(x, ops.zeros(n), ops.ones(n), weight, bias, eps=eps)[0]"
    if op.training and op.used & {1, 2}:  # the batch's own statistics
        op.gives = [0, 3, 4, 1, 2]
        axes = tuple(range(op.x.ndim - 1))
        own = f"x.mean({axes})", f"ops.rsqrt(ops.var(x, {axes}) + eps)"
        rest = ", ".join(f"ops.stop_gradient({code})" for code in own)
        return f"(*ops.batch_norm({given}, momentum=momentum, eps=eps), {rest})"
    if op.training:
        op.only(0, 3, 4)
        return f"ops.batch_norm({given}, momentum=momentum, eps=eps)"
    op.only(0)
    return f"ops.standardize({given}, eps=eps)"


def _per_axis(op: Use, count: int, *names: str) -> None:
    """One number where all axes have the same."""
    for name in names:
        if isinstance(sizes := getattr(op, name), list):
            setattr(op, name, sizes[0] if len({*sizes}) == 1 else sizes[:count] or None)


def _images(op: Use, count: int, call: str) -> str:
    """`call` takes `images`: a batch with the channels last."""
    if op.x.ndim == count + 2:
        op.with_channels_last("x")
        return call.replace("images", "x")
    return f"ops.moveaxis({call.replace('images', 'ops.moveaxis(x, 0, -1)[None]')}[0], -1, 0)"


@translates("convolution conv1d conv2d conv3d", WANTS_CHANNELS_LAST)
def _convolution(op: Use) -> str:
    count = op.weight.ndim - 2
    op.fixed += op.weight.shape
    _per_axis(op, count, "stride", "padding", "dilation", "output_padding")
    options = "stride=stride, padding=padding, dilation=dilation, groups=groups"
    rest = f"{'bias, ' * bool(op.bias)}{options}"
    if op.transposed:
        weight = "grouped_for_transpose(weight, groups)"
        call = f"ops.conv_transpose(images, {weight}, {rest}, output_padding=output_padding)"
    else:
        call = f"ops.conv(images, weight.transpose{(*range(2, count + 2), 1, 0)}, {rest})"
    return _images(op, count, call)


def _dimensions(op: Use) -> int:
    return int(next(character for character in op.name if character.isdigit()))


_POOLS = [f"{kind}_pool{n}d" for kind in ("max", "avg") for n in (1, 2, 3)]


@translates(
    " ".join([*_POOLS, "max_pool2d_with_indices max_pool3d_with_indices"]), WANTS_CHANNELS_LAST
)
def _pool(op: Use) -> str:
    count = _dimensions(op)
    _per_axis(op, count, "kernel_size", "stride", "padding", "dilation")
    if op.dilation not in (1, None) or op.divisor_override or 1 in op.used:
        steps = op.kernel_size, op.stride or op.kernel_size, op.padding, op.dilation or 1
        by_axis = (x if isinstance(x, list) else [x] * count for x in steps)
        op.steps, op.counts = [*map(list, zip(*by_axis, strict=True))], [*op.result.shape[-count:]]
        if op.divisor_override:
            return "window_cells(x, counts, steps, 0)[0].sum(-1) / divisor_override"
        return "max_pool_with_indices(x, counts, steps)" + "[0]" * (len(op.results) == 1)
    op.only(0)
    window = (
        "kernel_size"
        if isinstance(op.kernel_size, list) or count == 2
        else f"(kernel_size,) * {count}"
    )
    options = "stride=stride, padding=padding, ceil_mode=ceil_mode"
    options += ", count_padding=False" * (op.count_include_pad is False)
    return _images(op, count, f"ops.{op.name[:3]}_pool(images, {window}, {options})")


@translates(
    " ".join([*(f"adaptive_{x}" for x in _POOLS), "_adaptive_avg_pool2d _adaptive_avg_pool3d"]),
    WANTS_CHANNELS_LAST,
)
def _adaptive_pool(op: Use) -> str:
    count, kind = _dimensions(op), "max" if "max" in op.name else "avg"
    op.only(0)
    op.output_size = [*op.result.shape[-count:]]
    if kind == "avg" and {*op.output_size} == {1}:
        return _images(op, count, f"images.mean({tuple(range(1, count + 1))}, keepdims=True)")
    return _images(op, count, f"ops.adaptive_{kind}_pool(images, output_size)")


_RESIZES = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d
"""


@translates(" ".join(f"{name}.vec" for name in _RESIZES.split()), WANTS_CHANNELS_LAST)
def _resize(op: Use) -> str:
    op.with_channels_last("x")
    op.sizes, op.cubic = [*op.result.shape[2:]], "cubic" in op.name
    # A whole factor is the ratio of the sizes, and any other may not be.
    op.factors = op.scale_factors if any(x % 1 for x in op.scale_factors or ()) else None
    if "nearest" in op.name:
        op.factors = op.scale_factors
        options = ", factors" * bool(op.factors) + ", shift=0.5" * ("exact" in op.name)
        return f"nearest(x, sizes{options})"
    if op.align_corners or op.factors:
        return f"interpolated(x, sizes, {'None' if op.align_corners else 'factors'}, cubic=cubic)"
    op.method = "cubic" if op.cubic else "linear"
    return "ops.resize(x, sizes, method)"


@translates("scaled_dot_product_attention")
def _attention(op: Use) -> str:
    depth = op.x.shape[-1]
    if op.scale and isinstance(depth, int) and math.isclose(op.scale, depth**-0.5, rel_tol=1e-12):
        op.scale = None
    op.dropout = op.dropout_p
    mask = ", attn_mask" * bool(op.attn_mask)
    return f"ops.attention(x, key, value{mask}, causal=is_causal, scale=scale, dropout=dropout)"


@translates("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", WANTS_CHANNELS_LAST)
def _antialiased(op: Use) -> str:
    if op.align_corners or op.scale_factors or op.scales_h or op.scales_w:
        raise UntranslatableError("it aligns corners or has factors")
    op.with_channels_last("x")
    op.sizes, op.cubic = [*op.result.shape[2:]], "cubic" in op.name
    return "antialiased(x, sizes, cubic=cubic)"


@translates("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(op: Use) -> str:
    if op.scale_grad_by_freq:
        raise UntranslatableError("it has scale_grad_by_freq")
    op.only(0)
    op.count = op.result.shape[0]
    rows = "ops.take(x, indices, 0)" + " * per_sample_weights[:, None]" * bool(
        op.per_sample_weights
    )
    return f"embedding_bag({rows}, indices != padding_idx, offsets, count, {op.mode})"


@translates("_pdist_forward")
def _pair_distances(op: Use) -> str:
    op.fixed.append(op.x.shape[0])
    return "pair_distances(x, p)"


@translates("_fft_r2c _fft_c2c _fft_c2r")
def _fourier(op: Use) -> str:
    is_forward = op.name == "_fft_r2c" or op.forward
    op.norm = ("backward", "ortho", "forward")[:: 1 if is_forward else -1][op.normalization]
    is_half = op.onesided or op.name == "_fft_c2r"
    op.sizes = [op.result.shape[dim] for dim in op.dim] if op.name == "_fft_c2r" else None
    return f"ops.fft.{'' if is_forward else 'i'}{'r' if is_half else ''}fftn(x, sizes, dim, norm)"


translates("view_as_real")("ops.stack([ops.real(x), ops.imag(x)], -1)")
translates("view_as_complex")("ops.complex(x[..., 0], x[..., 1])")
translates("_conj _conj_physical", ELEMENTWISE)("ops.conj(x)")
translates("complex")("ops.complex(x, imag)")
translates("recurrent")("recurrent(kind, x, states, weights, directions, time_axis, dropout)")
