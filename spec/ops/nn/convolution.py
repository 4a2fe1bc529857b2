"""Convolution in 1 to 3 dimensions. Images are channels-last, and windows are not flipped."""

import math
from typing import Any

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import windows
from isolayer.spec.ir.shapes import Dims, TensorType, agree, agree_shapes, demand, show
from isolayer.spec.ops.concatenation import pad
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.nn.window_shapes import (
    checked_padding,
    checked_steps,
    image_shape,
    padded,
    result_sizes,
    runtime_call,
)
from isolayer.spec.ops.record import Op, Operand, everywhere, named, promoted, trial
from isolayer.spec.ops.slices import along
from isolayer.spec.tensor import Tensor


def _image(x: TensorType, weight: TensorType, groups: int) -> Dims:
    *window, n_in, n_out = weight.shape
    shape = image_shape(x.shape, len(window))
    message = (
        f"x has shape {show(shape)} and the weight {show(weight.shape)}, with groups={groups}. "
        "The weight's last axes are the channels of one group of x, and those of the result."
    )
    agree(shape[-1], n_in * groups, message)
    demand(n_out % groups == 0, message)
    return shape


def _convolved(
    x: TensorType, weight: TensorType, stride: Any, padding: Any, dilation: Any, groups: int
) -> TensorType:
    batch, *sizes, _ = _image(x, weight, groups)
    reach = windows.spans(weight.shape[:-2], dilation)
    sizes = list(result_sizes(tuple(sizes), reach, stride, padding))
    return TensorType((batch, *sizes, weight.shape[-1]), x.dtype)


def _by_group(x: Any, groups: int) -> Any:
    """[groups, rows, channels of one group], so that a product is one call of BLAS for each."""
    return x.reshape(math.prod(x.shape[:-1]), groups, x.shape[-1] // groups).swapaxes(0, 1)


def _ungrouped(x: Any, rows: tuple[int, ...]) -> Any:
    return x.swapaxes(0, 1).reshape(*rows, len(x) * x.shape[-1])


def _mixed(x: Any, matrix: Any, groups: int) -> Any:
    return _ungrouped(_by_group(x, groups) @ _by_group(matrix, groups), x.shape[:-1])


def _unmixed(g: Any, matrix: Any, groups: int) -> Any:
    return _ungrouped(_by_group(g, groups) @ _by_group(matrix, groups).mT, g.shape[:-1])


def _matrix_gradient(x: Any, g: Any, groups: int) -> Any:
    return _ungrouped(_by_group(x, groups).mT @ _by_group(g, groups), (x.shape[-1] // groups,))


def _slide(x: Any, weight: Any, stride: Any, padding: Any, dilation: Any) -> Any:
    window = weight.shape[:-2]
    wider, inside, counts = padded(x, windows.spans(window, dilation), stride, padding)
    return wider, inside, windows.taps(window, counts, stride, dilation)


def _conv(x: Any, weight: Any, groups: int, **options: Any) -> Any:
    wider, _, taps = _slide(x, weight, **options)
    return sum(_mixed(wider[cuts], weight[place], groups) for place, cuts in taps)


def _conv_input_gradient(g: Any, y: Any, x: Any, weight: Any, groups: int, **options: Any) -> Any:
    gradient, inside, taps = _slide(np.zeros(x.shape), weight, **options)
    for place, cuts in taps:
        gradient[cuts] += _unmixed(g, weight[place], groups)
    return gradient[inside]


def _conv_weight_gradient(g: Any, y: Any, x: Any, weight: Any, groups: int, **options: Any) -> Any:
    wider, _, taps = _slide(x, weight, **options)
    matrices = [_matrix_gradient(wider[cuts], g, groups) for _, cuts in taps]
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
    _convolved,
    _conv,
    (_conv_input_gradient, _conv_weight_gradient),
    everywhere(runtime_call("iso.conv(x, weight")),
    rounding="absolute",
    trials=_CONVOLUTIONS,
)


@fused(_CONVOLUTIONS[0], torch=runtime_call("iso.conv(x, weight, bias"))
def _conv_with_bias(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Tensor:
    return CONV(x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups) + bias


def _checked(
    x: Operand, weight: Operand, bias: Operand | None, stride: Any, dilation: Any, groups: Any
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
    stride: Any = 1,
    padding: Any = "valid",
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Slides `weight`, [*window, n_in / groups, n_out], over `x`, [batch, *sizes, n_in].

    `padding` is "valid", "same" (one result for each stride, and any odd cell at the end), a
    number of cells, or for each axis a number or a pair.
    """
    with named("conv"):
        x, weight, bias, options = _checked(x, weight, bias, stride, dilation, groups)
        options["padding"] = checked_padding(padding, weight.ndim - 2)
        if bias is None:
            return CONV(x, weight, **options)
        return _conv_with_bias(x, weight, bias, **options)


def _spread_sizes(sizes: Dims, window: Dims, stride: Any, dilation: Any) -> Dims:
    parts = sizes, windows.for_each_axis(stride, len(window)), windows.spans(window, dilation)
    return tuple((size - 1) * step + span for size, step, span in zip(*parts, strict=True))


def _spread(
    x: TensorType, weight: TensorType, stride: Any, dilation: Any, groups: int
) -> TensorType:
    batch, *sizes, _ = _image(x, weight, groups)
    for size in sizes:
        demand(size >= 1, "x has no cells to spread. Give each axis at least one.")
    spread = _spread_sizes(tuple(sizes), weight.shape[:-2], stride, dilation)
    return TensorType((batch, *spread, weight.shape[-1]), x.dtype)


def _conv_transpose(x: Any, weight: Any, stride: Any, dilation: Any, groups: int) -> Any:
    sizes, window = x.shape[1:-1], weight.shape[:-2]
    y = np.zeros((len(x), *_spread_sizes(sizes, window, stride, dilation), weight.shape[-1]))
    for place, cuts in windows.taps(window, sizes, stride, dilation):
        y[cuts] += _mixed(x, weight[place], groups)
    return y


def _transposed_input_gradient(
    g: Any, y: Any, x: Any, weight: Any, groups: int, **options: Any
) -> Any:
    taps = windows.taps(weight.shape[:-2], x.shape[1:-1], **options)
    return sum(_unmixed(g[cuts], weight[place], groups) for place, cuts in taps)


def _transposed_weight_gradient(
    g: Any, y: Any, x: Any, weight: Any, groups: int, **options: Any
) -> Any:
    taps = windows.taps(weight.shape[:-2], x.shape[1:-1], **options)
    return np.reshape([_matrix_gradient(x, g[cuts], groups) for _, cuts in taps], weight.shape)


CONV_TRANSPOSE = Op(
    "conv_transpose",
    {"x": "float", "weight": "float"},
    _spread,
    _conv_transpose,
    (_transposed_input_gradient, _transposed_weight_gradient),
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
    stride: Any = 1,
    padding: Any = "valid",
    dilation: Any = 1,
    groups: int = 1,
    output_padding: Any = 0,
) -> Tensor:
    """The adjoint of `conv`: each cell of `x` adds a window to the result. Shapes are as there.

    `padding` is cut off the result, which with "same" is `stride` times as long as `x`.
    `output_padding` then adds cells at the end.
    """
    with named("conv_transpose"):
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
