"""Normalisation. Statistics take two passes in at least float32, so a large offset is harmless."""

import math
from typing import Any

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.shapes import Dims, agree_shapes, around, demand, show, size_at, volume
from isolayer.spec.ops.elementwise.arithmetic import rsqrt, square
from isolayer.spec.ops.elementwise.logic import stop_gradient, where
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.manipulation import reshape
from isolayer.spec.ops.record import (
    Operand,
    as_tensor,
    checked_number,
    errors_of,
    everywhere,
    narrowed,
    promoted,
    trial,
    widened,
)
from isolayer.spec.ops.statistical import Axis, mean
from isolayer.spec.tensor import Tensor


def _affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


def _checked(x: Operand, count: int, **parameters: Operand | None) -> tuple[Dims, list[Any]]:
    """The last sizes of `x`, which each parameter must have; and all of them as tensors."""
    tensors = promoted(x, *parameters.values(), kind="float")
    if not isinstance(count, int) or count < 1:
        raise SpecError(f"n_axes is {count!r}. Give the number of last axes to normalise over.")
    shape = tuple(size_at(tensors[0].type.shape, axis) for axis in range(-count, 0))
    for name, tensor in zip(parameters, tensors[1:], strict=True):
        if tensor is not None:
            message = f"{name} has shape {show(tensor.shape)}, but should have {show(shape)}."
            shape = agree_shapes(shape, tensor.type.shape, message)
    return shape, tensors


def _checked_eps(eps: float) -> float:
    if not checked_number("eps", eps) >= 0:
        raise SpecError(f"eps is {eps!r}. Give a small positive number, such as 1e-5.")
    return checked_number("eps", eps)


def _last_axes(shape: Dims) -> Axis:
    return -1 if len(shape) == 1 else tuple(range(-len(shape), 0))


@fused(
    trial(lambda x, s: (layer_norm(x, s, s * s), layer_norm(x, n_axes=2)), "... m n", "n"),
    torch="iso.layer_norm(x, shape, scale, shift, eps)",
)
def _layer_norm(
    x: Tensor, scale: Tensor | None, shift: Tensor | None, *, shape: Dims, eps: float
) -> Tensor:
    wide = widened(x)
    centred = wide - mean(wide, _last_axes(shape), keepdims=True)
    variance = mean(square(centred), _last_axes(shape), keepdims=True)
    standard = narrowed(centred * rsqrt(variance + eps), x)
    return _affine(standard, scale, shift)


def layer_norm(
    x: Operand,
    scale: Operand | None = None,
    shift: Operand | None = None,
    *,
    eps: float = 1e-5,
    n_axes: int = 1,
) -> Tensor:
    """Layer normalisation: `(x - mean) / sqrt(var + eps) * scale + shift`, over `n_axes` last axes.

    >>> run(lambda: ops.layer_norm([1.0, 5.0])).round(3)
    array([-1., 1.])
    """
    with errors_of("layer_norm"):
        shape, tensors = _checked(x, n_axes, scale=scale, shift=shift)
        return _layer_norm(*tensors, shape=shape, eps=_checked_eps(eps))


@fused(
    trial(lambda x, s: (rms_norm(x, s), rms_norm(x, n_axes=2)), "... m n", "n"),
    torch="nn.functional.rms_norm(x, shape, scale, eps)",
)
def _rms_norm(x: Tensor, scale: Tensor | None, *, shape: Dims, eps: float) -> Tensor:
    wide = widened(x)
    mean_square = mean(square(wide), _last_axes(shape), keepdims=True)
    return _affine(narrowed(wide * rsqrt(mean_square + eps), x), scale, None)


def rms_norm(
    x: Operand, scale: Operand | None = None, *, eps: float = 1e-5, n_axes: int = 1
) -> Tensor:
    """RMS normalisation: `x / sqrt(mean(x**2) + eps) * scale`, over the last `n_axes` axes.

    >>> run(lambda: ops.rms_norm([1.0, 7.0])).round(3)
    array([0.2, 1.4])
    """
    with errors_of("rms_norm"):
        shape, tensors = _checked(x, n_axes, scale=scale)
        return _rms_norm(*tensors, shape=shape, eps=_checked_eps(eps))


@fused(
    trial(lambda x, s: (group_norm(x, 2, s, s * s), group_norm(x, 1)), "batch ... 6", "6"),
    torch="iso.group_norm(x, groups, scale, shift, eps)",
)
def _group_norm(
    x: Tensor, scale: Tensor | None, shift: Tensor | None, *, groups: int, eps: float
) -> Tensor:
    shape = x.shape[0], math.prod(x.shape[1:-1]), groups, x.shape[-1] // groups
    grouped = widened(reshape(x, shape))
    centred = grouped - mean(grouped, (1, 3), keepdims=True)
    variance = mean(square(centred), (1, 3), keepdims=True)
    standard = narrowed(centred * rsqrt(variance + eps), x)
    return _affine(reshape(standard, x.shape), scale, shift)


def group_norm(
    x: Operand,
    groups: int,
    scale: Operand | None = None,
    shift: Operand | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each sample of `x`, [batch, ..., channels], over each group of its channels.

    >>> run(lambda: ops.group_norm([[1.0, 3.0, 10.0, 50.0]], groups=2)).round(3)
    array([[-1., 1., -1., 1.]])
    """
    with errors_of("group_norm"):
        [channels], tensors = _checked(x, 1, scale=scale, shift=shift)
        demand(tensors[0].ndim >= 2, "x has no batch axis. Add one.")
        message = f"{channels} channels do not make {groups!r} equal groups. Give a divisor."
        demand(isinstance(groups, int) and groups >= 1, message)
        demand(channels % groups == 0, message)
        return _group_norm(*tensors, groups=groups, eps=_checked_eps(eps))


@fused(
    trial(
        lambda x, s: (*batch_norm(x, -s, s * s, s, s * s), batch_norm(x, s, s * s)[0]),
        "batch ... n",
        "n",
    ),
    **everywhere("iso.batch_norm(x, running_mean, running_var, scale, shift, momentum, eps)"),
)
def _batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    *,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    leading, channels, _ = around(x.type.shape, -1)
    count = volume(leading)
    rows = widened(reshape(x, (count, channels)))
    centre = mean(rows, 0)
    variance = mean(square(rows - centre), 0)
    # Scaling the factor first would turn the NaN of an empty batch into the gradient of `scale`.
    standard = narrowed((rows - centre) * rsqrt(variance + eps), x)

    def updated(old: Tensor, new: Tensor) -> Tensor:
        average = narrowed((1 - momentum) * widened(old) + momentum * new, old)
        return stop_gradient(where(as_tensor(count) == 0, old, average))

    y = reshape(_affine(standard, scale, shift), x.shape)
    return y, updated(running_mean, centre), updated(running_var, variance * count / (count - 1))


def batch_norm(
    x: Operand,
    mean: Operand,
    var: Operand,
    scale: Operand | None = None,
    shift: Operand | None = None,
    *,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """Batch normalisation in training: normalises each channel, the last axis, over all the others.

    It returns the result, and the running averages `mean` and `var` after this batch. In those the
    batch's mean and unbiased variance have the weight `momentum`, unless it is empty. They carry no
    gradient.

    >>> y, mean, var = run(lambda: ops.batch_norm([[0.0], [2.0]], mean=[0.0], var=[1.0]))
    >>> y.round(3), mean, var
    (array([[-1.], [ 1.]]), array([0.1]), array([1.1]))
    """
    with errors_of("batch_norm"):
        _, tensors = _checked(x, 1, mean=mean, var=var, scale=scale, shift=shift)
        demand(
            volume(around(tensors[0].type.shape, -1)[0]) != 1,
            "one value for each channel has no variance. Train on a larger batch, or evaluate.",
        )
        momentum, eps = checked_number("momentum", momentum), _checked_eps(eps)
        demand(eps > 0, "eps is 0, which PyTorch cannot train with. Give a positive number.")
        return _batch_norm(*tensors, momentum=momentum, eps=eps)


@fused(
    trial(lambda x, s: standardize(x, s, s * s + 0.5, s, -s), "... n", "n"),
    torch="iso.standardize(x, centre, variance, scale, shift, eps)",
)
def _standardize(
    x: Tensor,
    centre: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    *,
    eps: float,
) -> Tensor:
    centre, variance = stop_gradient(centre), stop_gradient(variance)
    factor = narrowed(rsqrt(widened(variance) + eps), x)
    return _affine(narrowed(x - centre, x), _affine(factor, scale, None), shift)


def standardize(
    x: Operand,
    mean: Operand,
    var: Operand,
    scale: Operand | None = None,
    shift: Operand | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """Batch normalisation in evaluation: `(x - mean) / sqrt(var + eps) * scale + shift`.

    `mean` and `var` get no gradient.

    >>> run(lambda: ops.standardize([[1.0], [7.0]], mean=[3.0], var=[4.0])).round(3)
    array([[-1.], [ 2.]])
    """
    with errors_of("standardize"):
        _, tensors = _checked(x, 1, mean=mean, var=var, scale=scale, shift=shift)
        return _standardize(*tensors, eps=_checked_eps(eps))
