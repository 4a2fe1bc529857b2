"""Convolution in 1 to 3 dimensions. Images are channels-last, and windows are not flipped."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import windows
from isolayer.spec.ir.shapes import Dims, TensorType, agree, agree_shapes, demand, show
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.nn.window_shapes import (
    Padding,
    PerAxis,
    checked_padding,
    checked_steps,
    convolution_call,
    image_shape,
    padded,
    result_sizes,
    runtime_call,
)
from isolayer.spec.ops.padding import pad
from isolayer.spec.ops.record import Op, Operand, errors_of, everywhere, promoted, trial
from isolayer.spec.ops.slices import along
from isolayer.spec.tensor import Tensor


def _checked_image_shape(x: TensorType, weight: TensorType, groups: int) -> Dims:
    *window, n_in, n_out = weight.shape
    shape = image_shape(x.shape, len(window))
    message = (
        f"x has shape {show(shape)} and the weight {show(weight.shape)}, with groups={groups}. "
        "The weight's last axes are the channels of one group of x, and those of the result."
    )
    agree(shape[-1], n_in * groups, message)
    demand(n_out % groups == 0, message)
    return shape


def _conv_type(
    x: TensorType,
    weight: TensorType,
    stride: windows.Steps,
    padding: windows.Padding,
    dilation: windows.Steps,
    groups: int,
) -> TensorType:
    batch, *sizes, _ = _checked_image_shape(x, weight, groups)
    reach = windows.spans(weight.shape[:-2], dilation)
    sizes = list(result_sizes(tuple(sizes), reach, stride, padding))
    return TensorType((batch, *sizes, weight.shape[-1]), x.dtype)


def _by_group(x: Array, groups: int) -> Array:
    """[groups, rows, channels of one group], so that a product is one call of BLAS for each."""
    return x.reshape(math.prod(x.shape[:-1]), groups, x.shape[-1] // groups).swapaxes(0, 1)


def _ungrouped(x: Array, rows: tuple[int, ...]) -> Array:
    return x.swapaxes(0, 1).reshape(*rows, len(x) * x.shape[-1])


def _grouped_matmul(x: Array, matrix: Array, groups: int) -> Array:
    return _ungrouped(_by_group(x, groups) @ _by_group(matrix, groups), x.shape[:-1])


def _grouped_input_pullback(g: Array, matrix: Array, groups: int) -> Array:
    return _ungrouped(_by_group(g, groups) @ _by_group(matrix, groups).mT, g.shape[:-1])


def _grouped_weight_pullback(x: Array, g: Array, groups: int) -> Array:
    return _ungrouped(_by_group(x, groups).mT @ _by_group(g, groups), (x.shape[-1] // groups,))


def _slide(
    x: Array,
    weight: Array,
    stride: windows.Steps,
    padding: windows.Padding,
    dilation: windows.Steps,
) -> tuple[Array, tuple[slice, ...], Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]]:
    window = weight.shape[:-2]
    wider, inside, counts = padded(x, windows.spans(window, dilation), stride, padding)
    return wider, inside, windows.taps(window, counts, stride, dilation)


def _conv(x: Array, weight: Array, groups: int, **options: Any) -> Array:
    wider, _, taps = _slide(x, weight, **options)
    return np.asarray(
        sum(_grouped_matmul(wider[cuts], weight[place], groups) for place, cuts in taps)
    )


def _conv_input_pullback(
    g: Array, y: Array, x: Array, weight: Array, groups: int, **options: Any
) -> Array:
    gradient, inside, taps = _slide(np.zeros(x.shape), weight, **options)
    for place, cuts in taps:
        gradient[cuts] += _grouped_input_pullback(g, weight[place], groups)
    return gradient[inside]


def _conv_weight_pullback(
    g: Array, y: Array, x: Array, weight: Array, groups: int, **options: Any
) -> Array:
    wider, _, taps = _slide(x, weight, **options)
    matrices = [_grouped_weight_pullback(wider[cuts], g, groups) for _, cuts in taps]
    return np.reshape(matrices, weight.shape)


_CONVOLUTIONS = (
    trial(
        lambda x, w, b: (
            conv(x, w, b, stride=3, padding="same"),
            conv(x, w, padding=[(2, 1)], dilation=2, stride=2),
            conv(x, w[:, :1], groups=2),
        ),
        "batch length 2",
        "2 2 4",
        "4",
    ),
    trial(
        lambda x, w: (
            conv(x, w, stride=(2, 1), padding="same"),
            conv(x, w[:, :, :1], padding=1, groups=2, dilation=(1, 2)),
            conv(x, w[:, :, :1], padding="same", groups=2, stride=2),
        ),
        "batch height width 2",
        "3 2 2 4",
    ),
    trial(
        lambda x, w: (
            conv(x, w, padding="same", stride=2),
            conv(x, w[..., :1, :], dilation=(2, 1, 1), groups=2),
        ),
        "batch depth 2 3 2",
        "2 1 2 2 2",
    ),
)

CONV = Op(
    "conv",
    {"x": "float", "weight": "float"},
    _conv_type,
    _conv,
    (_conv_input_pullback, _conv_weight_pullback),
    everywhere(convolution_call("iso.conv(x, weight")),
    rounding="absolute",
    trials=_CONVOLUTIONS,
)


@fused(_CONVOLUTIONS[0], torch=convolution_call("iso.conv(x, weight, bias"))
def _conv_with_bias(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    stride: windows.Steps,
    padding: windows.Padding,
    dilation: windows.Steps,
    groups: int,
) -> Tensor:
    return CONV(x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups) + bias


def _checked(
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: PerAxis,
    dilation: PerAxis,
    groups: int,
) -> tuple[Tensor, Tensor, Tensor | None, dict[str, Any]]:
    x, weight, bias = promoted(x, weight, bias, kind="float")
    shape = weight.type.shape
    if not 3 <= len(shape) <= 5 or not all(isinstance(size, int) and size for size in shape):
        raise SpecError(
            f"the weight has shape {show(shape)}. Give it fixed sizes above 0: "
            "1 to 3 for the window, then the channels in and out."
        )
    if bias is not None:
        message = f"the bias has shape {show(bias.shape)}, but should have {show(shape[-1:])}."
        agree_shapes(shape[-1:], bias.type.shape, message)
    options = {
        "stride": checked_steps("stride", stride, len(shape) - 2),
        "dilation": checked_steps("dilation", dilation, len(shape) - 2),
        "groups": checked_steps("groups", groups, 1),
    }
    return x, weight, bias, options


def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "constant",
) -> Tensor:
    """Convolution in 1 to 3 dimensions, like `nn.functional.conv2d` with the channels last.

    `x` is [batch, *sizes, n_in], and `weight` is [*window, n_in / groups, n_out]. `padding` is
    "valid", "same" (one result for each stride, and any odd cell at the end), a number of cells, or
    for each axis a number or a pair. It holds zeros, or follows another `padding_mode` of `pad`.

    >>> run(lambda: ops.conv(np.ones((1, 8, 8, 3)), np.ones((3, 3, 3, 16)))).shape
    (1, 6, 6, 16)
    """
    with errors_of("conv"):
        x, weight, bias, options = _checked(x, weight, bias, stride, dilation, groups)
        options["padding"] = checked_padding(padding, weight.ndim - 2)
        if padding_mode != "constant":
            x = pad(x, _widths(x, weight, options), mode=padding_mode)
            options["padding"] = "valid"
        if bias is None:
            return CONV(x, weight, **options)
        return _conv_with_bias(x, weight, bias, **options)


def _widths(x: Tensor, weight: Tensor, options: dict[str, Any]) -> dict[int, tuple[Any, Any]]:
    """The padding by axis, for sizes that may be known only at run time."""
    reach = windows.spans(weight.shape[:-2], options["dilation"])
    if options["padding"] != "same":
        return dict(enumerate(windows.padding_cells(reach, reach, 1, options["padding"]), 1))
    widths = {}
    for axis, step in enumerate(windows.for_each_axis(options["stride"], len(reach)), 1):
        span, rest = reach[axis - 1], (x.shape[axis] - 1) % step
        # The last factor is 1 if the first is positive, and else 0: sizes have no maximum.
        total = (span - 1 - rest) * (1 if span >= step else (span - 2 - rest + step) // step)
        widths[axis] = total // 2, total - total // 2
    return widths


def _transposed_sizes(
    sizes: Dims, window: Dims, stride: windows.Steps, dilation: windows.Steps
) -> Dims:
    parts = sizes, windows.for_each_axis(stride, len(window)), windows.spans(window, dilation)
    return tuple((size - 1) * step + span for size, step, span in zip(*parts, strict=True))


def _conv_transpose_type(
    x: TensorType, weight: TensorType, stride: windows.Steps, dilation: windows.Steps, groups: int
) -> TensorType:
    batch, *sizes, _ = _checked_image_shape(x, weight, groups)
    for size in sizes:
        demand(size >= 1, "x has no cells to spread. Give each axis at least one.")
    spread = _transposed_sizes(tuple(sizes), weight.shape[:-2], stride, dilation)
    return TensorType((batch, *spread, weight.shape[-1]), x.dtype)


def _conv_transpose(
    x: Array, weight: Array, stride: windows.Steps, dilation: windows.Steps, groups: int
) -> Array:
    sizes, window = x.shape[1:-1], weight.shape[:-2]
    y = np.zeros((len(x), *_transposed_sizes(sizes, window, stride, dilation), weight.shape[-1]))
    for place, cuts in windows.taps(window, sizes, stride, dilation):
        y[cuts] += _grouped_matmul(x, weight[place], groups)
    return y


def _transposed_input_pullback(
    g: Array, y: Array, x: Array, weight: Array, groups: int, **options: Any
) -> Array:
    taps = windows.taps(weight.shape[:-2], x.shape[1:-1], **options)
    return np.asarray(
        sum(_grouped_input_pullback(g[cuts], weight[place], groups) for place, cuts in taps)
    )


def _transposed_weight_pullback(
    g: Array, y: Array, x: Array, weight: Array, groups: int, **options: Any
) -> Array:
    taps = windows.taps(weight.shape[:-2], x.shape[1:-1], **options)
    return np.reshape(
        [_grouped_weight_pullback(x, g[cuts], groups) for _, cuts in taps], weight.shape
    )


CONV_TRANSPOSE = Op(
    "conv_transpose",
    {"x": "float", "weight": "float"},
    _conv_transpose_type,
    _conv_transpose,
    (_transposed_input_pullback, _transposed_weight_pullback),
    everywhere(runtime_call("iso.conv_transpose(x, weight")),
    rounding="absolute",
    trials=(
        trial(
            lambda x, w: (
                conv_transpose(x, w, stride=(2, 3), padding="same"),
                conv_transpose(x, w[:, :, :1], dilation=2, groups=2, padding=1, stride=2),
                conv_transpose(x[:, 0], w[0], w[0, 0, 0], stride=2, output_padding=1),
                conv_transpose(x[:, None], w[None], stride=2),
            ),
            "batch height width 2",
            "3 2 2 4",
        ),
    ),
)


def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
) -> Tensor:
    """Transposed convolution: each cell of `x` adds a window to the result. Shapes are `conv`'s.

    `padding` is cut off the result, which with "same" is `stride` times as long as `x`.
    `output_padding` then adds cells at the end.

    >>> run(lambda: ops.conv_transpose(np.ones((1, 4, 3)), np.ones((2, 3, 5)), stride=2)).shape
    (1, 8, 5)
    """
    with errors_of("conv_transpose"):
        x, weight, bias, options = _checked(x, weight, bias, stride, dilation, groups)
        count = weight.ndim - 2
        padding, stride = checked_padding(padding, count), options["stride"]
        extra = checked_steps("output_padding", output_padding, count, least=0)
        reach = windows.spans(weight.shape[:-2], options["dilation"])
        steps, y = windows.for_each_axis(stride, count), CONV_TRANSPOSE(x, weight, **options)
        cells = windows.padding_cells(steps, reach, stride, padding)
        for axis, more in enumerate(windows.for_each_axis(extra, count)):
            if padding == "same":
                more += max(steps[axis] - reach[axis], 0)
            before, after = cells[axis][0], cells[axis][1] - more
            y = along(y, axis + 1, slice(before or None, -after if after > 0 else None))
            y = pad(y, {axis + 1: (0, max(-after, 0))})
        return y if bias is None else y + bias
