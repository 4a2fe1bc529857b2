"""Fourier transforms in JAX. A complex value comes and goes as its two parts."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from isolayer.backends.jax.functions import wide

_Parts = tuple[jax.Array, jax.Array]


def _parts(z: jax.Array, like: jax.Array) -> _Parts:
    return z.real.astype(like.dtype), z.imag.astype(like.dtype)


def fftn(
    real: jax.Array,
    imag: jax.Array | None,
    axes: Sequence[int],
    sizes: Sequence[int] | None = None,
    norm: str | None = None,
    inverse: bool = False,
) -> _Parts:
    z = wide(real) if imag is None else jax.lax.complex(wide(real), wide(imag))
    return _parts((jnp.fft.ifftn if inverse else jnp.fft.fftn)(z, sizes, axes, norm), real)


def rfftn(
    x: jax.Array, axes: Sequence[int], sizes: Sequence[int] | None = None, norm: str | None = None
) -> _Parts:
    return _parts(jnp.fft.rfftn(wide(x), sizes, axes, norm), x)


def irfftn(
    real: jax.Array,
    imag: jax.Array,
    axes: Sequence[int],
    sizes: Sequence[int],
    norm: str | None = None,
) -> jax.Array:
    """The last axis goes by itself: cuFFT leaves open what the ignored parts do."""
    axis, n, x, y = axes[-1], sizes[-1], wide(real), wide(imag)
    if len(axes) > 1:
        x, y = fftn(x, y, axes[:-1], sizes[:-1], norm, inverse=True)
    bins = jnp.arange(x.shape[axis])
    counts = ((bins != 0) & (2 * bins != n))[(..., *[None] * (x.ndim - 1 - axis % x.ndim))]
    z = jax.lax.complex(x, jnp.where(counts, y, 0))
    return jnp.fft.irfft(z, n, axis, norm).astype(real.dtype)
