"""Models of a real size, for `isolayer check`."""

from isolayer import Layer, Tensor, ops, shaped, static
from isolayer.layers import BatchNorm, Conv, Dense, Flatten, MaxPool, Residual, Sequential


class Classifier(Layer):
    body: Layer
    sizes: tuple[int | str, ...] = static(default=("height", "width"))

    @shaped("batch sizes 3")
    def forward(self, x: Tensor) -> Tensor:
        return self.body(x)


def _normed(n_in: int, n_out: int, size: int, stride: int = 1) -> Layer:
    conv = Conv(n_in, n_out, size, stride, padding=size // 2, bias=None)
    return Sequential([conv, BatchNorm(n_out)])


def _block(n_in: int, n_out: int) -> Layer:
    stride = n_out // n_in
    body = Sequential([_normed(n_in, n_out, 3, stride), ops.relu, _normed(n_out, n_out, 3)])
    shortcut = _normed(n_in, n_out, 1, stride) if stride > 1 else None
    return Sequential([Residual(body, shortcut), ops.relu])


def _resnet18() -> Layer:
    """As in torchvision, with 11.7 million weights."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [_normed(3, 64, 7, 2), ops.relu, MaxPool(3, stride=2, padding=1)]
    head = [lambda x: ops.mean(x, (1, 2)), Dense(512, 1000)]
    return Sequential([*stem, *map(_block, widths, widths[1:]), *head])


def _cnn() -> Layer:
    """For images of 32 x 32, with 5.3 million weights."""
    layers: list[Layer] = []
    for n_in, n in ((3, 64), (64, 128), (128, 256)):
        layers += [Conv(m, n, 3, padding="same", activation="relu") for m in (n_in, n)]
        layers += [MaxPool(2)]
    return Sequential([*layers, Flatten(), Dense(4096, 1024, "relu"), Dense(1024, 10)])


resnet = Classifier(_resnet18())
resnet_224 = Classifier(_resnet18(), (224, 224))
cnn = Classifier(_cnn(), (32, 32))
