"""A U-Net (Ronneberger et al., 2015), with batch norms and bilinear upsampling."""

from itertools import pairwise

from isolayer import Layer, Tensor, child, ops, shaped
from isolayer.layers import BatchNorm, Conv, Sequential


def block(n_in: int, n_out: int) -> Layer:
    first, second = (Conv(n, n_out, 3, padding=1, bias=None) for n in (n_in, n_out))
    return Sequential([first, BatchNorm(n_out), ops.relu, second, BatchNorm(n_out), ops.relu])


class UNet(Layer):
    n_in: int
    n_out: int
    widths: tuple[int, ...]

    @child
    def down(self) -> list[Layer]:
        return [block(a, b) for a, b in pairwise((self.n_in, *self.widths))]

    @child
    def up(self) -> list[Layer]:
        return [block(a + b, b) for a, b in pairwise(self.widths[::-1])]

    @child
    def head(self) -> Layer:
        return Conv(self.widths[0], self.n_out, 1)

    @shaped("batch height width n_in")
    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(ops.max_pool(skips[-1], 2)))
        x = skips.pop()
        for up, skip in zip(self.up, reversed(skips), strict=True):
            x = ops.resize(x, (2 * x.shape[1], 2 * x.shape[2]))
            x = ops.pad(x, {axis: (0, skip.shape[axis] - x.shape[axis]) for axis in (1, 2)})
            x = up(ops.concat([skip, x], -1))
        return self.head(x)


unet = UNet(3, 2, (4, 6))
