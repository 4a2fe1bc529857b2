"""From integers to vectors."""

from dataclasses import KW_ONLY
from numbers import Integral

from isolayer.layers.options import check_count
from isolayer.spec import Layer, SpecError, Tensor, Trainable, init, ops, shaped, static, trainable


class Embedding(Layer):
    """`weight[indices]`. A negative index counts from the end, and one out of range gives NaN.

    It is like `nn.Embedding`, with `count` vectors of `n` entries. The vector at `padding_idx`
    gets no gradient. It starts as zeros, unless `weight` is given as an array.

    >>> lower(layers.Embedding(3, 1, weight=[[10], [20], [30]]), "numpy")([2, 0])
    array([[30.], [10.]])
    """

    count: int = static()
    n: int = static()
    weight: Trainable = trainable("count n", default=init.normal(1.0))
    _: KW_ONLY
    padding_idx: int | None = static(default=None)

    def __post_init__(self) -> None:
        if (row := self.padding_idx) is None:
            return
        check_count("count", self.count)
        is_whole = isinstance(row, Integral) and not isinstance(row, bool)
        if not (is_whole and -self.count <= row < self.count):
            raise SpecError(
                f"field 'padding_idx' is {row!r}. Give an index from {-self.count} to "
                f"{self.count - 1}, or None."
            )
        if hasattr(self.weight, "with_zero_row"):
            object.__setattr__(self, "weight", self.weight.with_zero_row("padding_idx"))

    @shaped("int[...]")
    def forward(self, indices: Tensor) -> Tensor:
        vectors = ops.take(self.weight, indices, axis=0)
        if self.padding_idx is None:
            return vectors
        row = self.padding_idx % self.count
        is_padding = (indices == row) | (indices == row - self.count)
        return ops.where(is_padding[..., None], ops.stop_gradient(vectors), vectors)
