"""Initial values, drawn from the seed and the field's path alone."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes


class _Stream:
    """Uniform numbers from PCG64's raw bits: NumPy keeps those stable, unlike its distributions."""

    def __init__(self, seed: int, path: str, shape: tuple[int, ...]) -> None:
        digest = hashlib.sha256(f"{seed}/{path}".encode()).digest()
        self._bits = np.random.PCG64(int.from_bytes(digest, "little"))
        self._seed, self._path, self.shape = seed, path, shape

    def of_layer(self) -> "_Stream":
        """The one that all of a layer's fields share."""
        return _Stream(self._seed, self._path.rpartition(".")[0], self.shape)

    def distinct(self, count: int, bound: int) -> NDArray[np.int64]:
        """So many different whole numbers below the bound, ascending."""
        if 2 * count > bound:
            return np.delete(np.arange(bound), self.distinct(bound - count, bound))
        found = np.zeros(0, np.int64)
        while missing := count - len(found):
            drawn = (self._bits.random_raw(missing) % np.uint64(bound)).astype(np.int64)
            found = np.sort(np.concatenate([found, drawn]), stable=True)
            found = found[np.diff(found, prepend=-1) > 0]
        return found

    def unit(self, count: int | None = None) -> NDArray[np.float64]:
        """So many, or else one for each entry."""
        shape = self.shape if count is None else (count,)
        return (self._bits.random_raw(shape or (1,)) >> 11).reshape(shape) * 2.0**-53

    def fans(self) -> tuple[int, int]:
        *window, fan_in, fan_out = self.shape if len(self.shape) > 1 else (self.shape or (1,)) * 2
        return math.prod(window) * fan_in, math.prod(window) * fan_out


def _uniform(stream: _Stream, low: float, high: float) -> NDArray[np.float32]:
    # Rounded to float32, so that the float64 reference starts from a float32 model's very numbers.
    return (low + (high - low) * stream.unit()).astype(np.float32)


def _normal(stream: _Stream, std: float, count: int | None = None) -> NDArray[np.float32]:
    radius = np.sqrt(-2 * np.log1p(-stream.unit(count)))
    return (std * radius * np.cos(2 * np.pi * stream.unit(count))).astype(np.float32)


def _truncated_normal(stream: _Stream, std: float, cutoff: float) -> NDArray[np.float32]:
    """By rejection, from a distribution of which over two thirds is kept."""
    found = np.zeros(0)
    while missing := math.prod(stream.shape) - len(found):
        if cutoff < 1:
            drawn = cutoff * (2 * stream.unit(missing) - 1)
            is_kept = stream.unit(missing) < np.exp(-drawn * drawn / 2)
        else:
            drawn = _normal(stream, 1, missing).astype(np.float64)
            is_kept = np.abs(drawn) <= cutoff
        found = np.concatenate([found, drawn[is_kept]])
    return (std * found).astype(np.float32).reshape(stream.shape)


def _orthogonal(stream: _Stream, gain: float) -> NDArray[np.float32]:
    rows, columns = math.prod(stream.shape[:-1]), math.prod(stream.shape[-1:])
    drawn = _normal(stream, 1).astype(np.float64).reshape(rows, columns)
    q, r = np.linalg.qr(drawn.T if rows < columns else drawn)
    q *= np.copysign(gain, gain * np.diagonal(r))  # LAPACK's own signs favour some matrices
    return (q.T if rows < columns else q).astype(np.float32).reshape(stream.shape)


def _scaled(stream: _Stream, fan: int) -> NDArray[np.float32]:
    limit = math.sqrt(6 / max(fan, 1))
    return _uniform(stream, -limit, limit)


def _positions(stream: _Stream, n_rows: int, n_columns: int, axis: int) -> NDArray[np.int64]:
    count = math.prod(stream.shape)
    if count > n_rows * n_columns:
        raise SpecError(f"{count} positions do not fit in {n_rows} x {n_columns}. Ask for fewer.")
    flat = stream.of_layer().distinct(count, n_rows * n_columns)
    return np.divmod(flat, n_columns)[axis].reshape(stream.shape)


_DRAWS: dict[str, Callable[..., Any]] = {
    "zeros": lambda stream: np.zeros(stream.shape, bool),
    "ones": lambda stream: np.ones(stream.shape, bool),
    "constant": lambda stream, value: np.full(stream.shape, value),
    "bernoulli": lambda stream, p: stream.unit() < p,
    "uniform": _uniform,
    "normal": _normal,
    "truncated_normal": _truncated_normal,
    "orthogonal": _orthogonal,
    "positions": _positions,
    "glorot": lambda stream: _scaled(stream, sum(stream.fans())),
    "he": lambda stream: _scaled(stream, stream.fans()[0]),
}


@dataclass(frozen=True, repr=False)
class Initializer:
    name: str
    arguments: tuple[float | str, ...] = ()  # a string names a static field or a property
    zero_row: int | str | None = None

    def with_zero_row(self, row: int | str | None) -> "Initializer":
        """The same values, but zeros at one index of the first axis, unless that is None."""
        return replace(self, zero_row=int(row) if isinstance(row, Integral) else row)

    def draw(self, seed: int, path: str, shape: tuple[int, ...]) -> NDArray[Any]:
        values = np.asarray(_DRAWS[self.name](_Stream(seed, path, shape), *self.arguments))
        if self.zero_row is not None and values.size:
            values[self.zero_row] = 0
        return values

    @property
    def kind(self) -> str:
        """The narrowest of bool, int and float that holds the values."""
        return dtypes.kind_of(self.draw(0, "", (0,)).dtype) or dtypes.FLOAT

    def __repr__(self) -> str:
        arguments = f"({', '.join(map(repr, self.arguments))})" if self.arguments else ""
        zeroed = "" if self.zero_row is None else f".with_zero_row({self.zero_row!r})"
        return f"init.{self.name}{arguments}{zeroed}"


def checked_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> Any:
    """A name is checked once a layer has given it a value."""
    if isinstance(value, str) and value.isidentifier():
        return value
    if not isinstance(value, Real) or not low <= float(value) <= high:
        raise SpecError(f"init.{name} got {value!r}. Give a number from {low} to {high}.")
    if isinstance(value, bool):
        return value
    return int(value) if isinstance(value, Integral) else float(value)
