"""Fourier transforms in PyTorch. A complex value comes and goes as its two parts."""

from collections.abc import Sequence

import torch

from isolayer.backends.torch.functions import wide

_Parts = tuple[torch.Tensor, torch.Tensor]


def _parts(z: torch.Tensor, like: torch.Tensor) -> _Parts:
    real, imag = torch.view_as_real(z.resolve_conj()).to(like.dtype).unbind(-1)
    return real, imag


def _zeros(x: torch.Tensor, axes: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    """The transform of no entries, which MKL refuses. It still leads back to `x`."""
    shape = list(x.shape)
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = size
    return x.sum().expand(shape).clone()


def _padded(x: torch.Tensor, axes: Sequence[int], sizes: Sequence[int] | None) -> torch.Tensor:
    """With `dynamic=True`, Inductor expects wrong strides in the gradient of PyTorch's padding."""
    for axis, size in zip(axes, sizes or (), strict=False):
        if size > x.shape[axis]:
            shape = list(x.shape)
            shape[axis] = size - shape[axis]
            x = torch.cat([x, x.new_zeros(shape)], axis)
    return x


def fftn(
    real: torch.Tensor,
    imag: torch.Tensor | None,
    axes: Sequence[int],
    sizes: Sequence[int] | None = None,
    norm: str | None = None,
    inverse: bool = False,
) -> _Parts:
    if real.numel() == 0:
        x, sizes = real if imag is None else real + imag, sizes or [real.shape[i] for i in axes]
        return _zeros(x, axes, sizes), _zeros(x, axes, sizes)
    z = _padded(wide(real), axes, sizes)
    if imag is not None:
        z = torch.complex(z, _padded(wide(imag), axes, sizes))
    return _parts((torch.fft.ifftn if inverse else torch.fft.fftn)(z, sizes, axes, norm), real)


def rfftn(
    x: torch.Tensor,
    axes: Sequence[int],
    sizes: Sequence[int] | None = None,
    norm: str | None = None,
) -> _Parts:
    if x.numel() == 0:
        *others, last = sizes or [x.shape[axis] for axis in axes]
        return _zeros(x, axes, [*others, last // 2 + 1]), _zeros(x, axes, [*others, last // 2 + 1])
    return _parts(torch.fft.rfftn(_padded(wide(x), axes, sizes), sizes, axes, norm), x)


def irfftn(
    real: torch.Tensor,
    imag: torch.Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    norm: str | None = None,
) -> torch.Tensor:
    """The last axis goes by itself: cuFFT leaves open what the ignored parts do."""
    if real.numel() == 0:
        return _zeros(real + imag, axes, sizes)
    axis, n, x, y = axes[-1], sizes[-1], wide(real), wide(imag)
    if len(axes) > 1:
        x, y = fftn(x, y, axes[:-1], sizes[:-1], norm, inverse=True)
    x, y = _padded(x, [axis], [n // 2 + 1]), _padded(y, [axis], [n // 2 + 1])
    bins = torch.arange(x.shape[axis], device=x.device)
    counts = ((bins != 0) & (2 * bins != n))[(..., *[None] * (x.ndim - 1 - axis % x.ndim))]
    z = torch.complex(x, torch.where(counts, y, 0))
    return torch.fft.irfft(z, n, axis, norm).to(real.dtype).contiguous()


def magnitude(real: torch.Tensor, imag: torch.Tensor) -> torch.Tensor:
    """`torch.hypot` has no gradient at the origin."""
    is_origin = (real == 0) & (imag == 0)
    return torch.where(is_origin, 0, torch.hypot(torch.where(is_origin, 1, real), imag))
