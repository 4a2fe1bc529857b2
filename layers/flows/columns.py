"""Bijectors that reorder or combine columns, and so keep volumes."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from isolayer.layers.options import check_count
from isolayer.spec import Layer, SpecError, Tensor, ops, shaped, static


def check_columns(field: str, columns: Sequence[int], n: int) -> None:
    check_count("n", n)
    is_list = isinstance(columns, list | tuple | range) and len(columns) > 0
    is_valid = is_list and all(isinstance(c, Integral) and 0 <= int(c) < n for c in columns)
    if not is_valid or len(set(columns)) < len(columns):
        raise SpecError(
            f"field {field!r} is {columns!r}. Give a list of distinct columns, 0 to {n - 1}."
        )


def with_no_log_det(y: Tensor) -> tuple[Tensor, Tensor]:
    return y, ops.zeros(y.shape[:-1])


class Roll(Layer):
    """Moves each column `shift` places on, and the last ones to the front.

    >>> lower(layers.Roll(1), "numpy")([1, 2, 3])
    (array([3., 1., 2.]), array(0.))
    """

    shift: int = static(default=1)

    def __post_init__(self) -> None:
        if not isinstance(self.shift, Integral):
            raise SpecError(f"field 'shift' is {self.shift!r}. Give a whole number.")

    @shaped("... n")
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return with_no_log_det(ops.roll(x, self.shift, -1))

    @shaped("... n")
    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return with_no_log_det(ops.roll(y, -self.shift, -1))


class Reverse(Layer):
    """Reverses the order of the columns.

    >>> lower(layers.Reverse(), "numpy")([1, 2, 3])
    (array([3., 2., 1.]), array(0.))
    """

    @shaped("... n")
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return with_no_log_det(ops.flip(x, -1))

    @shaped("... n")
    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return with_no_log_det(ops.flip(y, -1))


class Shuffle(Layer):
    """Puts the columns in an order that its own `seed` fixes, whatever the model's is.

    >>> lower(layers.Shuffle(4, seed=1), "numpy")([1, 2, 3, 4])
    (array([3., 1., 4., 2.]), array(0.))
    """

    n: int = static()
    seed: int = static(default=0)

    def __post_init__(self) -> None:
        check_count("n", self.n)
        check_count("seed", self.seed, least=0)

    @property
    def order(self) -> NDArray[np.intp]:
        # NumPy keeps a generator's raw bits the same in every release, unlike its permutations.
        return np.argsort(np.random.PCG64(self.seed).random_raw(self.n), kind="stable")

    @shaped("... n")
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return with_no_log_det(x[..., self.order])

    @shaped("... n")
    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return with_no_log_det(y[..., np.argsort(self.order)])


class ColorTransform(Layer):
    """Turns magnitudes into colours, which are the differences of neighbouring `magnitudes`.

    The result has the other columns, then the column `reference`, and then the colours.

    >>> model = lower(layers.ColorTransform(3, reference=1, magnitudes=[1, 2]), "numpy")
    >>> model([0.5, 21, 19])
    (array([ 0.5, 21. ,  2. ]), array(0.))
    """

    n: int = static()
    reference: int = static()
    magnitudes: Sequence[int] = static()

    def __post_init__(self) -> None:
        check_columns("magnitudes", self.magnitudes, self.n)
        if self.reference not in self.magnitudes:
            raise SpecError(f"field 'reference' is {self.reference!r}. Give one of the magnitudes.")

    @property
    def others(self) -> list[int]:
        return [column for column in range(self.n) if column not in self.magnitudes]

    @shaped("... n")
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        bands = x[..., list(self.magnitudes)]
        parts = [x[..., [*self.others, self.reference]], bands[..., :-1] - bands[..., 1:]]
        return with_no_log_det(ops.concat(parts, -1))

    @shaped("... n")
    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        first, at = len(self.others), self.magnitudes.index(self.reference)
        others, reference, colors = y[..., :first], y[..., first : first + 1], y[..., first + 1 :]
        drops = ops.cumsum(ops.concat([ops.zeros_like(reference), colors], -1), -1)
        x = ops.concat([others, reference + (drops[..., at : at + 1] - drops)], -1)
        return with_no_log_det(x[..., np.argsort([*self.others, *self.magnitudes])])
