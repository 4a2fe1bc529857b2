"""Noise in training."""

from isolayer.layers.options import check_share
from isolayer.spec import Layer, Tensor, ops, shaped, static


class Dropout(Layer):
    """In training, zeroes each entry with probability `rate`, and scales the rest up to match.

    >>> np.unique(lower(layers.Dropout(0.2), "numpy")(np.ones(100), training=True))
    array([0.  , 1.25])
    """

    rate: float = static(default=0.5)

    def __post_init__(self) -> None:
        check_share("rate", self.rate)

    @shaped("...")
    def forward(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.rate) if self.training else x
