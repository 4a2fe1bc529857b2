"""From integers to vectors."""

from isolayer.spec import Layer, Tensor, Trainable, init, ops, shaped, static, trainable


class Embedding(Layer):
    """`weight[indices]`. A negative index counts from the end, and one out of range gives NaN.

    It is like `nn.Embedding`, with `count` vectors of `n` entries.

    >>> lower(layers.Embedding(3, 1, weight=[[10], [20], [30]]), "numpy")([2, 0])
    array([[30.], [10.]])
    """

    count: int = static()
    n: int = static()
    weight: Trainable = trainable("count n", default=init.normal(1.0))

    @shaped("int[...]")
    def forward(self, indices: Tensor) -> Tensor:
        return ops.take(self.weight, indices, axis=0)
