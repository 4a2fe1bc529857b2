"""Attention over sequences, which are [..., time, n]."""

from isolayer.layers.dense import Dense
from isolayer.layers.options import check_divisor, check_flag, check_share
from isolayer.spec import Layer, Tensor, child, init, ops, shaped, static


class MultiHeadAttention(Layer):
    """Each position of `x` attends to `context`, or with no context to `x` itself.

    `mask` is true where a position may look. It broadcasts to [..., time, source]; or, if it has
    one more axis than `x`, to [..., heads, time, source]. `dropout` applies to the weights, in
    training.

    >>> model = lower(layers.MultiHeadAttention(8, heads=2), "numpy")
    >>> model(np.ones((5, 3, 8)), context=np.ones((5, 7, 8))).shape
    (5, 3, 8)
    """

    n: int = static()
    heads: int = static()
    causal: bool = static(default=False)
    dropout: float = static(default=0.0)
    use_bias: bool = static(default=True)

    def __post_init__(self) -> None:
        check_divisor("heads", self.heads, n=self.n)
        check_flag("causal", self.causal)
        check_share("dropout", self.dropout)
        check_flag("use_bias", self.use_bias)

    def _projection(self) -> Dense:
        return Dense(self.n, self.n, bias=init.zeros if self.use_bias else None)

    query = child(_projection)
    key = child(_projection)
    value = child(_projection)
    output = child(_projection)

    def _by_head(self, x: Tensor) -> Tensor:
        return ops.moveaxis(ops.reshape(x, (*x.shape[:-1], self.heads, -1)), -2, -3)

    @shaped("... time n", "... source n", "broadcast bool[... heads? time source]")
    def forward(
        self, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        return self._attend(x, x if context is None else context, mask)

    @shaped("... time n", "... source n", "broadcast bool[... heads? time source]")
    def _attend(self, x: Tensor, context: Tensor, mask: Tensor | None = None) -> Tensor:
        query = self._by_head(self.query(x))
        key = self._by_head(self.key(context))
        value = self._by_head(self.value(context))
        rate = self.dropout if self.dropout and self.training else 0
        heads = ops.attention(query, key, value, mask, causal=self.causal, dropout=rate)
        return self.output(ops.reshape(ops.moveaxis(heads, -3, -2), x.shape))
