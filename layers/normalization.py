"""Normalisation layers. Pass `scale=None` or `shift=None` to leave that field out."""

from isolayer.layers.options import Sizes, check_divisor, check_share
from isolayer.spec import (
    Buffer,
    Layer,
    Tensor,
    Trainable,
    buffer,
    init,
    ops,
    shaped,
    static,
    trainable,
)


def _count_axes(n: Sizes) -> int:
    return len(n) if isinstance(n, tuple | list) else 1


class LayerNorm(Layer):
    """`(x - mean) / sqrt(var + eps) * scale + shift`, over the last axis.

    With a tuple for `n`, it is over as many last axes.

    >>> lower(layers.LayerNorm(2), "numpy")([1, 5]).round(3)
    array([-1., 1.])
    """

    n: Sizes = static()
    eps: float = static(default=1e-5)
    scale: Trainable = trainable("n", default=init.ones)
    shift: Trainable = trainable("n", default=init.zeros)

    @shaped("... n")
    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.scale, self.shift, eps=self.eps, n_axes=_count_axes(self.n))


class RMSNorm(Layer):
    """`x / sqrt(mean(x**2) + eps) * scale`, over the last axis.

    With a tuple for `n`, it is over as many last axes.

    >>> lower(layers.RMSNorm(2), "numpy")([1, 7]).round(3)
    array([0.2, 1.4])
    """

    n: Sizes = static()
    eps: float = static(default=1e-5)
    scale: Trainable = trainable("n", default=init.ones)

    @shaped("... n")
    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.scale, eps=self.eps, n_axes=_count_axes(self.n))


class GroupNorm(Layer):
    """Normalises each sample over each of `groups` groups of its `n` channels.

    >>> lower(layers.GroupNorm(2, 4), "numpy")([[1, 3, 10, 50]]).round(3)
    array([[-1., 1., -1., 1.]])
    """

    groups: int = static()
    n: int = static()
    eps: float = static(default=1e-5)
    scale: Trainable = trainable("n", default=init.ones)
    shift: Trainable = trainable("n", default=init.zeros)

    def __post_init__(self) -> None:
        check_divisor("groups", self.groups, n=self.n)

    @shaped("batch ... n")
    def forward(self, x: Tensor) -> Tensor:
        return ops.group_norm(x, self.groups, self.scale, self.shift, eps=self.eps)


class BatchNorm(Layer):
    """Normalises each channel: by the batch in training, and by `mean` and `var` in evaluation.

    Each training batch that is not empty has the weight `momentum` in those running averages.

    >>> model = lower(layers.BatchNorm(1), "numpy")
    >>> model([[0], [2]], training=True).round(3), model.mean
    (array([[-1.], [ 1.]]), array([0.1]))
    """

    n: int = static()
    eps: float = static(default=1e-5)
    momentum: float = static(default=0.1)
    scale: Trainable = trainable("n", default=init.ones)
    shift: Trainable = trainable("n", default=init.zeros)
    mean: Buffer = buffer("n", default=init.zeros)
    var: Buffer = buffer("n", default=init.ones)

    def __post_init__(self) -> None:
        check_share("momentum", self.momentum)

    @shaped("... n")
    def forward(self, x: Tensor) -> Tensor:
        fields = self.mean, self.var, self.scale, self.shift
        if not self.training:
            return ops.standardize(x, *fields, eps=self.eps)
        y, mean, var = ops.batch_norm(x, *fields, momentum=self.momentum, eps=self.eps)
        self.mean.assign(mean)
        self.var.assign(var)
        return y
