"""Discrete Fourier transforms, with NumPy's names and arguments."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.shapes import TensorType, demand, expose_axes, show, size_at
from isolayer.spec.ir.sizes import Extent, Size
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.complex_numbers import complex, imag, real
from isolayer.spec.ops.complex_tensor import Complex, parts_of
from isolayer.spec.ops.creation import zeros_like
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.record import (
    Op,
    Operand,
    checked_axes,
    checked_size,
    errors_of,
    everywhere,
    promoted,
    trial,
)
from isolayer.spec.tensor import Tensor

__all__ = ["fft", "fftn", "ifft", "ifftn", "irfft", "irfftn", "rfft", "rfftn"]

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
_Axes: TypeAlias = tuple[int, ...]
_Sizes: TypeAlias = tuple[Extent, ...] | None
_ADJOINT_NORMS: dict[Norm, Norm] = {None: "forward", "ortho": "ortho", "forward": None}


def _type(x: TensorType, _: TensorType, kind: str, axes: _Axes, sizes: _Sizes, **__: Any) -> Any:
    old, positions = expose_axes(x.shape, axes)
    shape = list(old)
    for position, size in zip(positions, sizes or (), strict=False):
        shape[position] = size
    if kind == "rfftn":
        shape[positions[-1]] = shape[positions[-1]] // 2 + 1
    return TensorType(tuple(shape), x.dtype)


def _fitted(x: Array, axes: _Axes, sizes: Sequence[int]) -> Array:
    """Cut, or padded with zeros, at the end of each axis."""
    cuts, widths = [slice(None)] * x.ndim, [(0, 0)] * x.ndim
    for axis, size in zip(axes, sizes, strict=True):
        cuts[axis], widths[axis] = slice(size), (0, max(0, size - x.shape[axis]))
    return np.pad(x[tuple(cuts)], widths)


def _transform(
    x: Array, y: Array, kind: str, axes: _Axes, sizes: Any, norm: Norm, part: str
) -> Array:
    z = x if kind == "rfftn" else np.stack([x, y], -1).view(np.complex128)[..., 0]
    if sizes:  # NumPy refuses to pad an empty axis
        bins = sizes[-1] // 2 + 1 if kind == "irfftn" else sizes[-1]
        z = _fitted(z, axes, (*sizes[:-1], bins))
    return getattr(getattr(np.fft, kind)(z, sizes, axes, norm), part)


def _adjoint(
    g: Array, x: Array, kind: str, axes: _Axes, sizes: Any, norm: Norm, part: str
) -> Array:
    """The cotangent of the real part, plus 1j times that of the imaginary part."""
    own = [x.shape[axis] for axis in axes]
    sizes, g = sizes or own, g * 1j if part == "imag" else g
    if kind == "irfftn":
        bins = np.arange(sizes[-1] // 2 + 1)
        copies = np.where((bins == 0) | (2 * bins == sizes[-1]), 1, 2)  # with its mirror image
        z = np.fft.rfftn(g, sizes, axes, _ADJOINT_NORMS[norm])
        z = np.moveaxis(np.moveaxis(z, axes[-1], -1) * copies, -1, axes[-1])
    else:
        opposite = np.fft.fftn if kind == "ifftn" else np.fft.ifftn
        z = opposite(g, sizes, axes, _ADJOINT_NORMS[norm])
    return _fitted(z, axes, own)


# The meaning of one part of a transform. Each backend spells the fused ops, which give both.
_FOURIER = Op(
    "fourier",
    {"real": "float", "imag": "float"},
    _type,
    _transform,
    (
        lambda g, _, x, y, **options: _adjoint(g, x, **options).real,
        lambda g, _, x, y, **options: _adjoint(g, x, **options).imag,
    ),
    mixed_axes=lambda axes, **options: axes,
    is_listed=False,
)


def _parts(x: Tensor, y: Tensor | None, **options: Any) -> tuple[Tensor, ...]:
    y = zeros_like(x) if y is None else y
    return tuple(_FOURIER(x, y, part=part, **options) for part in ("real", "imag"))


def _trial(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    z = complex(x, y)
    spectra = ifft(z, 5, 0, "ortho"), fftn(x, axes=(0, -1)), rfftn(x, (3, 4), (-1, 0), "forward")
    signals = irfft(z, 4), irfftn(z, (x.shape[0], 2 * x.shape[-1] + 1), (0, -1))
    return *(real(each) + 2 * imag(each) for each in spectra), *signals


_TRIAL = trial(_trial, "m ... n", "m ... n")
_OPTIONS = "axes, sizes=sizes, norm=norm"


@fused(_TRIAL, **everywhere(f"iso.fftn(real, imag, {_OPTIONS}, inverse=inverse)"))
def _fftn(
    real: Tensor, imag: Tensor | None, *, axes: _Axes, sizes: _Sizes, norm: Norm, inverse: bool
) -> tuple[Tensor, ...]:
    kind = "ifftn" if inverse else "fftn"
    return _parts(real, imag, kind=kind, axes=axes, sizes=sizes, norm=norm)


@fused(_TRIAL, **everywhere(f"iso.rfftn(x, {_OPTIONS})"))
def _rfftn(x: Tensor, *, axes: _Axes, sizes: _Sizes, norm: Norm) -> tuple[Tensor, ...]:
    return _parts(x, None, kind="rfftn", axes=axes, sizes=sizes, norm=norm)


@fused(_TRIAL, **everywhere(f"iso.irfftn(real, imag, {_OPTIONS})"))
def _irfftn(real: Tensor, imag: Tensor, *, axes: _Axes, sizes: _Sizes, norm: Norm) -> Tensor:
    return _FOURIER(real, imag, kind="irfftn", axes=axes, sizes=sizes, norm=norm, part="real")


def _checked_axes(x: Tensor, s: Any, axes: Any) -> _Axes:
    if not all(each is None or np.iterable(each) for each in (s, axes)):
        raise SpecError(f"s is {s!r}, and axes {axes!r}. Give tuples, with an entry for each axis.")
    if axes is None:
        count = x.ndim if s is None else len(s)
        if isinstance(count, Size):
            raise SpecError("the shape has `...`. Name the axes, as in axes=(-2, -1).")
        axes = range(-count, 0)
    axes = checked_axes(list(axes))
    if not axes:
        raise SpecError(f"there is no axis to transform in {x.type}. Give at least one.")
    expose_axes(x.type.shape, axes)
    if s is not None and len(s) != len(axes):
        raise SpecError(f"it got {len(s)} sizes for {len(axes)} axes. Give one each.")
    return axes


def _transformed(name: str, x: Operand, s: Any, axes: Any, norm: Norm) -> Tensor:
    with errors_of(f"fft.{name}"):
        [x], kind = promoted(x, kind="float"), name.removesuffix("n")
        if norm not in ("backward", *_ADJOINT_NORMS):
            raise SpecError(f'norm is {norm!r}. Use "backward", "ortho" or "forward".')
        axes = _checked_axes(x, s, axes)
        own = [size_at(x.type.shape, axis) for axis in axes]
        sizes = [*own[:-1], 2 * own[-1] - 2] if kind == "irfft" else [*own]
        for at, size in enumerate(() if s is None else s):
            if size is not None:
                sizes[at] = own[at] if (size == -1) is True else checked_size("a length", size)
        for size in sizes:
            demand(size >= 1, f"a transform has the lengths {show(sizes)}. Each must be 1 or more.")
        options = {
            "axes": axes,
            "sizes": None if s is None and kind != "irfft" else tuple(sizes),
            "norm": None if norm == "backward" else norm,
        }
        if kind == "rfft":
            return Complex(*_rfftn(x, **options))
        if kind == "irfft":
            return _irfftn(real(x), imag(x), **options)
        return Complex(*_fftn(real(x), parts_of(x)[1], inverse=kind == "ifft", **options))


def fft(x: Operand, n: Extent | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The Fourier transform along `axis`, which is first cut or padded with zeros to length `n`.

    `norm` says which direction divides by `n`; with "ortho" each divides by its root.

    >>> run(lambda: ops.real(ops.fft.fft([1, 2, 3, 4])))
    array([10., -2., -2., -2.])
    """
    return _transformed("fft", x, None if n is None else [n], [axis], norm)


def ifft(x: Operand, n: Extent | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `fft`.

    >>> run(lambda: ops.real(ops.fft.ifft([10, -2 + 2j, -2, -2 - 2j])))
    array([1., 2., 3., 4.])
    """
    return _transformed("ifft", x, None if n is None else [n], [axis], norm)


def rfft(x: Operand, n: Extent | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The first `n // 2 + 1` bins of the `fft` of a real tensor. The others mirror those.

    >>> run(lambda: ops.real(ops.fft.rfft([1, 2, 3, 4])))
    array([10., -2., -2.])
    """
    return _transformed("rfft", x, None if n is None else [n], [axis], norm)


def irfft(x: Operand, n: Extent | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfft`: `n` real entries, by default `2 * (bins - 1)`.

    Missing bins are 0. It ignores the imaginary parts of the first bin and of the Nyquist bin.

    >>> run(lambda: ops.fft.irfft([10, -2 + 2j, -2]))
    array([1., 2., 3., 4.])
    """
    return _transformed("irfft", x, None if n is None else [n], [axis], norm)


def fftn(
    x: Operand,
    s: Sequence[Extent] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """`fft` along each of `axes`, with the lengths `s`. By default, the last `len(s)` axes or all.

    >>> run(lambda: ops.real(ops.fft.fftn([[1, 2], [3, 4]])))
    array([[10., -2.], [-4., 0.]])
    """
    return _transformed("fftn", x, s, axes, norm)


def ifftn(
    x: Operand,
    s: Sequence[Extent] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """The inverse of `fftn`.

    >>> run(lambda: ops.real(ops.fft.ifftn([[10, -2], [-4, 0]])))
    array([[1., 2.], [3., 4.]])
    """
    return _transformed("ifftn", x, s, axes, norm)


def rfftn(
    x: Operand,
    s: Sequence[Extent] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """`rfft` along the last of `axes`, and then `fft` along the others.

    >>> run(lambda: ops.abs(ops.fft.rfftn(np.ones((5, 8, 8, 3)), axes=(1, 2)))).shape
    (5, 8, 5, 3)
    """
    return _transformed("rfftn", x, s, axes, norm)


def irfftn(
    x: Operand,
    s: Sequence[Extent] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """The inverse of `rfftn`: `ifft` along all but the last of `axes`, and then `irfft` along that.

    >>> run(lambda: ops.fft.irfftn(np.ones((5, 8, 2, 3)), (8, 7), axes=(1, 2))).shape
    (5, 8, 7, 3)
    """
    return _transformed("irfftn", x, s, axes, norm)
